"""One client's large requests take few threads, and stop when it leaves."""

import asyncio
import threading

import pytest

from data_plane.apis.responses.items import InputReader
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
