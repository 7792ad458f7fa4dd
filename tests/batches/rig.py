"""A control plane that runs batches in the test's own process, and helpers for OpenAI's SDK."""

import asyncio
import json

import openai

from data_plane.facade.settings import FacadeSettings
from data_plane.runtime.budget import Budget
from tests.harness.fleet import Fleet
from tests.harness.scripted import Scripted
from tests.harness.waiting import until
from tokenplane.app.batch_endpoints import EndpointLoader

CHAT = "/v1/chat/completions"
FINAL = ("completed", "failed", "expired", "cancelled")


class BatchFleet(Fleet):
    def __init__(self, **settings):
        super().__init__(**settings)
        self._server_options["endpoints"] = EndpointLoader(
            self.access, FacadeSettings(), self.process, Budget(self.process)
        )

    async def user(self, key="key", transport="direct"):
        if not hasattr(self, "url"):
            self.url = await self.facade(transport)
        user = User(self.url, key)
        self._stack.push_async_callback(user.sdk.close)
        return user

    @property
    def table(self):
        return self.server.store.table("batches", is_private=True)


class Echo(Scripted):
    """Answers a chat with its last message. One that begins with "held" waits for `released`."""

    def __init__(self, model="m", **profile):
        super().__init__(self._echo, model, **profile)
        self.released = asyncio.Event()
        self.prompts = []

    async def _echo(self, attempt):
        self.prompts.append(text := attempt.request.chat.messages[-1].content)
        if text.startswith("held"):
            await self.released.wait()
        await attempt.send(text, 1)
        attempt.usage(3, 1)


def line(custom_id, url=CHAT, **body):
    if url == CHAT:
        body = {"model": "m", "messages": [{"role": "user", "content": custom_id}]} | body
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def jsonl(lines):
    return "".join(json.dumps(line(x) if type(x) is str else x) + "\n" for x in lines).encode()


def names(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


def text_of(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


async def greedy_batch(fleet, model, *, preempt):
    """Run two stories through the Batches API, and interrupt each once. Gives texts and usage."""
    user, interrupted = await fleet.user(), set()
    topics = {x: [{"role": "user", "content": f"Write a long story about {x}."}] for x in "AB"}
    greedy = {"model": model, "temperature": 0, "max_tokens": 16}
    lines = [line(name, messages=messages, **greedy) for name, messages in topics.items()]
    batch = asyncio.create_task(user.run(lines))
    while preempt and not batch.done():
        if jobs := {x for x in fleet.plane.jobs if x.running and x.deltas > 3} - interrupted:
            interrupted |= jobs
            await user.sdk.chat.completions.create(model=model, messages=topics["A"], max_tokens=1)
        await asyncio.sleep(0.005)
    _, outputs, errors = await batch
    assert not errors and bool(fleet.plane.totals.preemptions) == preempt
    return {
        name: (text_of(result), result["response"]["body"]["usage"]["total_tokens"])
        for name, result in outputs.items()
    }


class User:
    def __init__(self, url, key="key"):
        self.sdk = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)

    async def upload(self, content, **options):
        return await self.sdk.files.create(file=("in.jsonl", content), purpose="batch", **options)

    async def submit(self, lines, endpoint=CHAT, completion_window="24h", **options):
        file = await self.upload(lines if type(lines) is bytes else jsonl(lines))
        return await self.sdk.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window=completion_window, **options
        )

    async def until(self, batch, condition):
        async def check():
            latest = await self.sdk.batches.retrieve(batch.id)
            if condition(latest):
                return latest
            assert latest.status not in FINAL, latest
            return await asyncio.sleep(0.03)

        return await until(check)

    async def has_completed(self, batch, count):
        return await self.until(batch, lambda x: x.request_counts.completed >= count)

    async def waits_for(self, batch, text):
        return await self.until(batch, lambda x: text in (x.waiting_for or ""))

    async def ended(self, batch):
        """The final batch, and its outputs and errors by custom_id. No id may appear twice."""
        batch = await self.until(batch, lambda x: x.status in FINAL)
        openai.types.Batch.model_validate(batch.to_dict())
        outputs, errors = (
            await self._read(batch.output_file_id),
            await self._read(batch.error_file_id),
        )
        counts, ids = batch.request_counts, [each["custom_id"] for each in outputs + errors]
        assert (len(outputs), len(errors)) == (counts.completed, counts.failed)
        assert len(ids) == len(set(ids)) == counts.total
        return batch, *({x["custom_id"]: x for x in results} for results in (outputs, errors))

    async def run(self, lines, **options):
        return await self.ended(await self.submit(lines, **options))

    async def _read(self, file_id):
        content = (await self.sdk.files.content(file_id)).content if file_id else b""
        return [json.loads(text) for text in content.splitlines()]
