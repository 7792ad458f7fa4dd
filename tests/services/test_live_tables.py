"""`UpdateConfig` takes a list of tables as a flag writes it, and as `GetConfig` returns it."""

import json

import grpc
import pytest

from tests.harness.fleet import Fleet
from tokenplane.v1 import admin_pb2 as pb


async def test_routes_can_be_read_edited_and_written_back():
    async with Fleet() as fleet:

        async def update(text):
            await fleet.admin.UpdateConfig(pb.UpdateConfigRequest(settings={"route": text}))
            config = await fleet.admin.GetConfig(pb.GetConfigRequest())
            return json.loads(config.settings["route"])

        routes = await update('[{name = "chat", split = {old = 95, new = 5}}]')
        routes[0]["split"] = {"old": 50, "new": 50}
        assert await update(json.dumps(routes)) == routes
        for bad in ('[{"name": "chat", "novel": 1}]', '[{"name": "chat"', "[" * 5000, "7"):
            with pytest.raises(grpc.aio.AioRpcError, match="bad value: route"):
                await update(bad)
