"""The page at /docs, and its examples."""

import json
import re

import aiohttp
from playwright.async_api import expect

from tests.app.rig import HttpEngine, Router
from tests.dashboard.browser import opened
from tests.facade.engines import Obedient, Scripted
from tokenplane.v1.output_pb2 import Output

# These change which engines serve, or make the router require keys, so they come last, in order.
LAST = ["clear_load", "update_model", "upstreams:add", "upstreams:remove", "register", "/keys"]
CREATE_KEY, CREATE_BATCH = ("post", "/api/v1/keys"), ("post", "/v1/batches")


class Willing(Obedient):
    async def watch(self, report):
        self.report = report

    async def load_adapter(self, name, source):
        self.profile["models"].append({"name": name, "parent": "m"})
        self.report.profile(await self.describe())

    async def unload_adapter(self, name):
        self.profile["models"].pop()
        self.report.profile(await self.describe())


async def answer(attempt):
    attempt.output(Output(choices=[{"text": "Paris"}]))
    attempt.usage(3, 1)


async def test_the_page_needs_no_other_host_and_sends_its_example(fleet):
    await fleet.add(Scripted(answer))
    async with opened(fleet.url, "/docs") as page:
        operation = page.locator("#operations-InferenceService-InferenceService_Chat")
        await operation.locator(".opblock-summary-control").click()
        await operation.get_by_role("button", name="Try it out").click()
        await operation.get_by_role("button", name="Execute").click()
        await expect(operation.locator(".live-responses-table")).to_contain_text('"Paris"')


def examples(document):
    """The verb, path and body of each operation that the page fills in whole."""
    for path, operations in document["paths"].items():
        for verb, operation in operations.items():
            values = {x["name"]: x.get("example") for x in operation.get("parameters", [])}
            content = operation.get("requestBody", {}).get("content", {"application/json": {}})
            # The others take a file, or the id of something that the reader has made.
            if (verb, path) == CREATE_BATCH:
                continue
            if "application/json" in content and all(map(values.get, re.findall(r"{(\w+)}", path))):
                body = content["application/json"]
                yield verb, path.format_map(values), body["example"] if body else None


async def test_every_example_is_answered(processes):
    router, upstream = Router(processes), HttpEngine()
    await upstream.start()
    await router.start("serve", "--allow-register", "127.0.0.1/32")
    try:
        await router.add("engine-0", Willing(answer, models=[{"name": "m"}]))
        tried = sorted(
            examples((await router.http("/openapi.json")).json),
            key=lambda x: ([word in x[1] for word in reversed(LAST)], x[:2] == CREATE_KEY),
        )
        refused = {}
        async with aiohttp.ClientSession(f"http://127.0.0.1:{router.port}") as http:
            for verb, path, body in tried:
                body = json.loads(re.sub("8001|8188", str(upstream.port), json.dumps(body)))
                async with http.request(verb, path, json=body) as reply:
                    if reply.status != 200:
                        refused[path] = reply.status, await reply.text()
    finally:
        await router.close()
        await upstream.runner.cleanup()
    assert len(tried) > 60
    assert refused == {}
