"""Asking an engine or a facade with the `openai` SDK."""

import json
import re
from dataclasses import dataclass, field

import aiohttp
import openai

from tests.engines.servers.models import MODEL

# These differ between any two answers, or with what the engine has cached.
_FLEETING = ("id", "created", "prompt_tokens_details", "timings")
_LOGPROB_DIGITS = 2


@dataclass
class Outcome:
    """All that a client has of a request."""

    #: The stream's chunks, or the one reply, with all their fields.
    chunks: list = field(default_factory=list)
    #: The HTTP status and body of a refusal, or the message of an error event.
    error: object = None

    @property
    def choices(self):
        """What each choice says, however the chunks divide it."""
        said = {}
        for choice in (each for chunk in self.chunks for each in chunk["choices"]):
            own = said.setdefault(choice["index"], {})
            message = choice.get("delta") or choice.get("message") or {}
            calls = [call["function"] for call in message.get("tool_calls") or ()]
            logprobs = choice.get("logprobs") or {}
            tokens = logprobs.get("tokens") or [x["token"] for x in logprobs.get("content") or ()]
            for part, news in {
                "text": message.get("content") or choice.get("text"),
                "reasoning": message.get("reasoning") or message.get("reasoning_content"),
                "calls": "".join(f"{x.get('name') or ''}{x.get('arguments') or ''}" for x in calls),
                "logprobs": "".join(f"{token}|" for token in tokens),
                "finish": choice.get("finish_reason"),
            }.items():
                if news:
                    own[part] = own.get(part, "") + news
        return [said[index] for index in sorted(said)]

    @property
    def text(self):
        return self.choices[0].get("text", "") if self.choices else ""

    @property
    def usage(self):
        counts = [chunk["usage"] for chunk in self.chunks if chunk.get("usage")]
        return [(x["prompt_tokens"], x["completion_tokens"], x["total_tokens"]) for x in counts]

    @property
    def answer(self):
        return self.choices, self.usage, self.error

    @property
    def verbatim(self):
        """The chunks without what is fleeting. Those of several choices may come in any order."""
        chunks = [_steady(chunk) for chunk in self.chunks]
        return sorted(chunks, key=lambda chunk: [x["index"] for x in chunk["choices"]]), self.error


async def ask(server, body, on_chunk=None, headers=None):
    """`server` is a rig or an engine. Sampling is greedy unless the body says otherwise."""
    body, outcome = {"model": MODEL, "temperature": 0} | body, Outcome()
    named = {key: body.pop(key) for key in ("model", "messages", "prompt", "stream") if key in body}
    async with openai.AsyncOpenAI(
        base_url=f"{server.url}/v1", api_key="-", max_retries=0
    ) as client:
        api = client.chat.completions if "messages" in named else client.completions
        try:
            reply = await api.create(**named, extra_body=body, extra_headers=headers)
            if not named.get("stream"):
                outcome.chunks.append(reply.to_dict(warnings=False))
                return outcome
            async for chunk in reply:
                outcome.chunks.append(chunk.to_dict(warnings=False))
                if on_chunk:
                    await on_chunk(outcome)
        except openai.APIStatusError as refusal:
            outcome.error = refusal.status_code, refusal.body
        except openai.APIError as event:
            outcome.error = event.message
    return outcome


async def assert_same_chunks(rig, engine, body):
    """An engine whose frontend is late joins tokens in one chunk, so there are three tries."""
    for _ in range(3):
        direct, routed = await ask(engine, body), await ask(rig, body)
        assert direct.choices and not direct.error
        assert routed.answer == direct.answer
        if routed.verbatim == direct.verbatim:
            break
    assert routed.verbatim == direct.verbatim, f"\n{routed.verbatim}\n{direct.verbatim}"


async def call(server, path, body=None, key=""):
    """GET a route, or POST a body to it. Gives the JSON, or the text if it is none."""
    method, headers = "GET" if body is None else "POST", {"authorization": f"Bearer {key}"}
    async with aiohttp.request(method, server.url + path, json=body, headers=headers) as reply:
        text = await reply.text()
    assert reply.status == 200, text
    return json.loads(text) if "json" in reply.content_type else text


async def metric(server, name, label=None):
    """The sum of a metric's series, or with a `label` its value for each value of that."""
    series = re.findall(rf"^{name}(\{{.*\}}) (\S+)$", await call(server, "/metrics"), re.MULTILINE)
    if label is None:
        return sum(float(value) for _, value in series)
    return {re.search(rf'\b{label}="(.*?)"', labels)[1]: float(value) for labels, value in series}


def _steady(value):
    if isinstance(value, dict):
        return {k: "*" if k in _FLEETING and v else _steady(v) for k, v in value.items()}
    if isinstance(value, list):
        return [_steady(item) for item in value]
    return _Near(value) if isinstance(value, float) else value


class _Near(float):
    """A logprob's last digits depend on how much of the prompt was cached."""

    __hash__ = None

    def __eq__(self, other):
        return isinstance(other, float) and abs(self - other) < 10**-_LOGPROB_DIGITS
