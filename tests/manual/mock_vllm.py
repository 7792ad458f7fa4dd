"""The `vllm serve` of the guides' tests. tests/engines checks their flags against the real one."""

import argparse
import asyncio
import os

from tests.sidecar.mocks.vllm import VllmMock


async def serve(flags):
    mock = VllmMock(
        models=[flags.served_model_name or flags.model],
        context=flags.max_model_len,
        dev_mode=os.environ.get("VLLM_SERVER_DEV_MODE") == "1",
    )
    mock.port = flags.port
    await mock.start()
    print("Application startup complete.", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--served-model-name")
    parser.add_argument("--max-model-len", type=int, default=32_768)
    asyncio.run(serve(parser.parse_known_args()[0]))
