"""One client's large requests take few threads, and stop when it leaves."""

import asyncio
import contextlib
import gc
import threading
import weakref

import pytest

from data_plane.apis.responses.items import InputReader
from data_plane.contract.failure import Failure
from data_plane.facade.incoming import unless_disconnected
from data_plane.runtime import large
from tests.facade.translating import chat_engine
from tests.facade.wire import post
from tests.harness.waiting import PATIENCE, until

PATH, ITEMS = "/v1/responses", 300


def large_body(kind="message"):
    return {"input": [{"type": kind, "role": "user", "content": "x" * 1000}] * ITEMS}


class Gate:
    """Blocks the translation of each item of the type "slow" until it is opened."""

    def __init__(self):
        self.opened, self.items = threading.Event(), []


@pytest.fixture
def gate(monkeypatch):
    gate, read_item = Gate(), InputReader._read_item

    def blocking(reader, item, kind):
        if kind == "slow":
            gate.items.append(item)
            gate.opened.wait(PATIENCE)
        read_item(reader, item, "message")

    monkeypatch.setattr(InputReader, "_read_item", blocking)
    yield gate
    gate.opened.set()


async def test_one_client_blocks_no_other_and_its_work_stops_when_it_leaves(
    start_site, gate, monkeypatch
):
    site = await start_site(api_key=("one", "other"))
    await chat_engine(site)
    refused = []
    monkeypatch.setattr(
        type(site.fleet.server.inference), "refused", lambda _, x: refused.append(x)
    )
    request = post(large_body("slow"), PATH, "authorization: Bearer one")
    clients = [await site.connect(request) for _ in range(large.THREADS + 2)]
    await until(lambda: len(gate.items) == large.THREADS_PER_LANE)

    async def status(key):
        headers = {"authorization": f"Bearer {key}"}
        return (await site.call("POST", PATH, json=large_body(), headers=headers))[0]

    assert await status("other") == 200
    assert await asyncio.to_thread(lambda: "a reload") == "a reload"
    for client in clients:
        client.close()
    await until(lambda: len(refused) == len(clients))
    gate.opened.set()
    assert await asyncio.gather(*(status("one") for _ in range(5))) == [200] * 5
    assert len(gate.items) == large.THREADS_PER_LANE


@pytest.mark.parametrize("client_leaves", [False, True])
async def test_an_interrupted_or_failed_parse_frees_its_body_without_a_collection(client_leaves):
    class Body:
        pass

    async def receive():
        await asyncio.sleep(0 if client_leaves else PATIENCE)
        return {"type": "http.disconnect"}

    async def parse():
        await asyncio.sleep(PATIENCE if client_leaves else 0)
        raise Failure.invalid("no")

    async def read(body):
        await unless_disconnected(receive, parse())

    reading = read(body := Body())
    reference = weakref.ref(body)
    del body
    gc.disable()
    try:
        with contextlib.suppress(Failure):
            await reading
        await until(lambda: reference() is None, timeout=5)
    finally:
        gc.enable()
