"""Kills an engine in mid-answer, and shows that the stream continues. `make demo` runs this.

It needs the extra `engine`, and downloads SmolLM2-135M-Instruct (270 MB) the first time.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.request import Request, urlopen

TOKENPLANE = (sys.executable, "-m", "tokenplane")
KILL_AT_TOKEN = 20
CHAT = {
    "messages": [{"role": "user", "content": "Write a story about a lighthouse."}],
    "stream": True,
    "temperature": 0,
    "max_tokens": 80,
}


def main(stack: ExitStack) -> None:
    folder = stack.enter_context(tempfile.TemporaryDirectory())

    def start(*arguments: str) -> subprocess.Popen[str]:
        command = [*TOKENPLANE, *arguments, "--state-dir", folder, "--log-level", "error"]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        return process

    print("Starting a router and two engines.\n", flush=True)
    router = start("serve", "--port", "0", "--grpc-port", "0")
    assert router.stdout is not None
    url, address = (router.stdout.readline().split()[-1] for _ in range(2))
    engines = {}
    for name in ("one", "two"):
        ready = Path(folder, f"{name}.ready")
        flags = ("--name", name, "--control-plane", address, "--ready-file", str(ready))
        engines[name] = start("engine", *flags)
        while not ready.exists():
            if engines[name].poll() is not None:
                sys.exit(f"The engine '{name}' did not start.")
            time.sleep(0.1)

    body, headers = json.dumps(CHAT).encode(), {"x-request-id": "story"}
    with urlopen(Request(f"{url}/v1/chat/completions", body, headers)) as reply:
        first = reply.headers["x-tokenplane-engine"]
        chunks = (json.loads(line[6:]) for line in reply if line.startswith(b"data: {"))
        for number, chunk in enumerate(chunks):
            print(chunk["choices"][0]["delta"].get("content") or "", end="", flush=True)
            if number == KILL_AT_TOKEN:
                engines[first].kill()
                print(f" [kill -9 of engine '{first}']", end="", flush=True)

    print("\n\n$ tokenplane request story", flush=True)
    subprocess.run([*TOKENPLANE, "request", "story", "--control-plane", address], check=True)


if __name__ == "__main__":
    with ExitStack() as started:
        main(started)
