"""The `openai` SDK against the real model, through real processes."""

import json
import re
from pathlib import Path

import aiohttp
import openai
import pytest

from tests.harness.model import MODEL, model_folder, tiny_model
from tests.harness.processes import free_port
from tests.harness.waiting import until

FIRST = json.loads(Path(__file__).with_name("reference.json").read_text())["real"][0]
CAPITAL = {"messages": [{"role": "user", "content": FIRST["prompt"]}], "max_tokens": 24}
STORY = {"messages": [{"role": "user", "content": "Tell me a long story."}], "seed": 7}
KV_BYTES_PER_TOKEN = 46_080


class Router:
    def __init__(self, processes, command, *flags):
        model_folder()
        port, grpc_port = free_port(), free_port()
        self.url, self.address = f"http://127.0.0.1:{port}", f"127.0.0.1:{grpc_port}"
        self.process = processes.tokenplane(
            command, "--port", port, "--grpc-port", grpc_port, *flags
        )
        self._sign = "is ready at" if command == "up" else "is listening on"
        self.client = openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    async def __aenter__(self):
        await self.process.says(f"{self._sign} {self.url}", timeout=180)
        return self

    async def __aexit__(self, *_):
        await self.client.close()

    async def chat(self, **body):
        return await self.client.chat.completions.create(model="default", **body)

    async def get(self, path):
        async with aiohttp.request("GET", self.url + path) as reply:
            return await reply.text()

    async def metric(self, name):
        samples = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", await self.get("/metrics"), re.M)
        return sum(map(float, samples))

    async def has_engines(self, count):
        return json.loads(await self.get("/registered_number"))["mixed"] == count


def texts(completion):
    return [choice.message.content for choice in completion.choices]


def streamed_text(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(choice.delta.content or "" for choice in choices)


async def test_the_openai_sdk_gets_the_real_models_answer_from_up(processes):
    async with Router(processes, "up", "--threads", 1) as router:
        assert [model.id async for model in router.client.models.list()] == [MODEL]

        options = {"stream": True, "stream_options": {"include_usage": True}}
        chunks = [chunk async for chunk in await router.chat(**CAPITAL, temperature=0, **options)]
        assert streamed_text(chunks) == FIRST["text"]
        assert chunks[-2].choices[0].finish_reason == "stop"
        assert chunks[-1].usage.prompt_tokens == FIRST["prompt_tokens"]
        assert chunks[-1].usage.completion_tokens == FIRST["completion_tokens"]

        plain = await router.chat(**CAPITAL, temperature=0, logprobs=True, top_logprobs=2)
        assert texts(plain) == [FIRST["text"]]
        assert plain.usage.prompt_tokens_details.cached_tokens == FIRST["prompt_tokens"] - 1
        entries = plain.choices[0].logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in entries[:-1]).decode() == FIRST["text"]
        assert all(entry.token == entry.top_logprobs[0].token for entry in entries)

        completion = await router.client.completions.create(
            model=MODEL, prompt="The capital of France is", temperature=0, stop=".", logprobs=1
        )
        assert completion.choices[0].text == completion.choices[0].logprobs.tokens[0] == " Paris"

        for body, name in [
            ({"messages": [{"role": "user", "content": "word " * 9000}]}, "messages"),
            (CAPITAL | {"response_format": {"type": "json_schema"}}, "response_format"),
        ]:
            with pytest.raises(openai.BadRequestError) as refused:
                await router.chat(**body, stream=True)
            assert refused.value.param == name


@pytest.mark.parametrize("kv_address", [(), ("--kv-address", "127.0.0.1:0")], ids=["unix", "tcp"])
async def test_a_split_fleet_gives_the_answer_of_one_engine(processes, embedded, kv_address):
    seeded = STORY | {"max_tokens": 16, "n": 2}
    async with Router(processes, "up", "--prefill", 1, "--decode", 1, *kv_address) as router:
        greedy, sampled = await router.chat(**CAPITAL, temperature=0), await router.chat(**seeded)
        moved = greedy.usage.prompt_tokens - 1 + sampled.usage.prompt_tokens - 1
        counted = await router.metric("tokenplane_kv_transfer_bytes_total")
        assert counted == moved * KV_BYTES_PER_TOKEN
        assert await router.metric("tokenplane_kv_transfer_failures_total") == 0
    alone = await (await embedded(model=MODEL)).ask(**seeded)
    assert texts(greedy) == [FIRST["text"]]
    assert texts(sampled) == [alone.text(0), alone.text(1)]
    assert sampled.usage.total_tokens == alone.ending.usage.total_tokens


async def test_a_failed_transfer_is_counted_and_costs_no_answer(processes, tmp_path):
    async with Router(processes, "serve") as router:
        for seed, role in enumerate(("prefill", "decode")):
            model = tiny_model(tmp_path / role, seed)
            flags = ("--role", role, "--model", model, "--served-model-name", "tiny")
            flags += ("--weights-version", "wrongly-declared-equal")
            processes.tokenplane("engine", "--control-plane", router.address, *flags)

        async def paired():
            counts = json.loads(await router.get("/registered_number"))
            return counts["prefill"] and counts["decode"]

        await until(paired)
        assert (await router.chat(**CAPITAL)).usage.completion_tokens
        assert await router.metric("tokenplane_kv_transfer_failures_total") == 1


async def test_a_rollout_gives_every_engine_the_new_weights(processes, embedded, tmp_path):
    old, new = tiny_model(tmp_path / "old"), tiny_model(tmp_path / "new", seed=1)
    expected = await (await embedded(model=str(new))).ask(**CAPITAL, seed=1)
    async with Router(processes, "up", "--engines", 2, "--model", old) as router:
        assert texts(await router.chat(**CAPITAL, seed=1)) != [expected.text()]
        flags = ("--control-plane", router.address, "--source", new, "--weights-version", "2")
        assert await processes.tokenplane("rollout", *flags).exited() == 0
        for _ in range(4):
            assert texts(await router.chat(**CAPITAL, seed=1)) == [expected.text()]


async def start_engines(processes, router):
    flags = ("--control-plane", router.address, "--threads", 1)
    engines = {name: processes.tokenplane("engine", "--name", name, *flags) for name in "ab"}
    await until(lambda: router.has_engines(2), timeout=180)
    return engines


async def read_through_a_kill(stream, engines, chunks):
    async for chunk in stream:
        chunks.append(chunk)
        if len(chunks) == 6:
            engines[stream.response.headers["x-tokenplane-engine"]].kill()


async def test_an_answer_survives_kill_9_of_its_engine(processes):
    body = STORY | {"max_tokens": 48, "n": 2, "extra_body": {"min_tokens": 48}}
    async with Router(processes, "serve") as router:
        engines, chunks = await start_engines(processes, router), []
        undisturbed = await router.chat(**body)
        stream = await router.chat(**body, stream=True, stream_options={"include_usage": True})
        await read_through_a_kill(stream, engines, chunks)
        assert await router.metric("tokenplane_resumptions_total") == 1
    assert [streamed_text(chunks, index) for index in range(2)] == texts(undisturbed)
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[-1].usage.total_tokens == undisturbed.usage.total_tokens


async def test_kill_9_fails_visibly_with_resumption_off(processes):
    async with Router(processes, "serve", "--no-resume") as router:
        engines, chunks = await start_engines(processes, router), []
        stream = await router.chat(**STORY, stream=True, extra_body={"min_tokens": 500})
        with pytest.raises(openai.APIError, match="engine"):
            await read_through_a_kill(stream, engines, chunks)
    assert not any(choice.finish_reason for chunk in chunks for choice in chunk.choices)
