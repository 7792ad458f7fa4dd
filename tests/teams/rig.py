"""Traffic that runs while a test changes the fleet, and a Valkey that a test can kill."""

import asyncio
import contextlib
import os

from tests.harness.processes import free_port, program
from tests.harness.waiting import until


class Traffic:
    """Clients that call `ask` again and again. The first call that raises fails the test."""

    def __init__(self, ask, clients=4):
        self._ask, self._clients = ask, clients
        self.answers = []
        self._is_over = False

    async def __aenter__(self):
        self._tasks = [asyncio.create_task(self._run()) for _ in range(self._clients)]
        await self.more()
        return self

    async def __aexit__(self, *_):
        self._is_over = True
        await asyncio.gather(*self._tasks)

    async def more(self, count=8):
        """Wait for so many answers to requests that are sent from now on, and give them."""
        first = len(self.answers) + self._clients
        await until(lambda: len(self.answers) >= first + count or self._failed())
        for task in self._failed():
            task.result()
        return self.answers[-count:]

    def _failed(self):
        return [task for task in self._tasks if task.done()]

    async def _run(self):
        while not self._is_over:
            self.answers.append(await self._ask())


class Valkey:
    """The store keeps nothing on disk, so it restarts empty."""

    def __init__(self, processes):
        self._processes, self.port = processes, free_port()
        self.url = f"redis://127.0.0.1:{self.port}"

    async def start(self):
        flags = ("--bind", "127.0.0.1", "--port", self.port, "--save", "")
        self.process = self._processes.start(
            program("valkey-server"), *flags, cwd=self._processes.folder
        )
        await self.process.says("Ready to accept connections")
        return self

    async def kill(self):
        self.process.kill()
        await self.process.exited()


def publish(path, text):
    """Change a file as Kubernetes changes a mounted one: by swapping a link."""
    target = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
    target.write_text(text)
    link = target.with_suffix(".link")
    with contextlib.suppress(FileNotFoundError):
        link.unlink()
    link.symlink_to(target)
    link.replace(path)
