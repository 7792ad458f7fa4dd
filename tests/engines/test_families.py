"""For each model family, a stream that is cut after any event still gives the right answer.

The servers, template renderers and parsers are vLLM's and SGLang's own. `families/` has the
scripted token source. FAMILY_TEMPLATES=FOLDER uses the vendors' own chat templates instead of the
small ones here: save each as NAME.jinja, with a name from families/catalog.py.
"""

import asyncio
import functools
import itertools
import json
import re
from collections import Counter
from typing import NamedTuple

import pytest

from tests.engines.breaks import Breaks
from tests.engines.families.catalog import COLOURS, FAMILIES, arguments
from tests.engines.servers.frontends import Frontends
from tests.sidecar.rig import WITH_USAGE

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"name": "look", "description": "Looks a city up", "parameters": SCHEMA}
TOOLS = {"tools": [{"type": "function", "function": TOOL}]}
FORMAT = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
}
CALL = {"id": "abcdefghi", "type": "function", "function": TOOL | {"arguments": arguments("Rome")}}
EARLIER_TURN = [
    {"role": "assistant", "content": "", "reasoning_content": "Rome first.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "fine"},
]
#: Each run's script, request fields, further messages, temperature and tokens in a step.
RUNS = [
    ("text", {}, [], 0, 1),
    ("text", {}, [], 1, 3),
    ("text", TOOLS, EARLIER_TURN, 1, 1),
    ("calls", TOOLS, [], 0, 1),
    ("calls", TOOLS, [], 1, 3),
    ("bare", TOOLS, EARLIER_TURN, 0, 3),
    ("json", FORMAT, [], 1, 1),
    ("json", FORMAT, [], 0, 3),
    ("text", {"max_tokens": 17}, [], 0, 3),
]
#: Even in an unbroken stream, these tool parsers lose output that shares a step with a marker.
FRAGILE = {"vllm": ("deepseek_v31",), "sglang": ("qwen3", "glm46", "deepseek_v31")}
_PROSE = re.compile(r'"(reasoning|reasoning_content|content)": "[^"]')


class Answer(NamedTuple):
    reasoning: str
    text: str
    calls: list
    finish: list


def answer_of(reply):
    """Parsers differ in the whitespace that they leave at the ends of a part, even unbroken."""
    assert reply.error is None
    reasoning, text, calls, finish = "", "", {}, []
    for choice in (each for chunk in reply.chunks for each in chunk["choices"]):
        delta = choice["delta"]
        reasoning += delta.get("reasoning") or delta.get("reasoning_content") or ""
        text += delta.get("content") or ""
        finish += filter(None, [choice.get("finish_reason")])
        for piece in delta.get("tool_calls") or ():
            call = calls.setdefault(piece["index"], ["", ""])
            call[0] += piece["function"].get("name") or ""
            call[1] += piece["function"].get("arguments") or ""
    # A sampled answer is right if it keeps to one colour.
    colour = next((each for each in COLOURS if each in reasoning + text), COLOURS[0])
    reasoning, text = (part.strip().replace(colour, COLOURS[0]) for part in (reasoning, text))
    return Answer(reasoning, text, [(name, json.loads(x)) for name, x in calls.values()], finish)


def is_same(answer, whole):
    """Whitespace may be tokenized differently, so a token limit can fall one word off."""
    if whole.finish == ["length"]:
        shorter, longer = sorted((answer.text, whole.text), key=len)
        if longer.startswith(shorter) and len(longer) - len(shorter) <= len(" green"):
            answer = answer._replace(text=whole.text)
    return answer == whole


class Sweep:
    def __init__(self, rig, breaks, kind, name):
        self._rig, self._breaks, self._name = rig, breaks, name
        self._is_fragile = name in FRAGILE.get(kind, ())
        self._numbers, self._slots = itertools.count(), asyncio.Semaphore(3)
        #: How many cuts were continued, were regenerated, or fell before or after all output.
        self.outcomes = Counter()
        self.wrong, self.errors = [], []

    async def ask(self, body, *cuts):
        """The reply, and the request for each stream that it took."""
        self._breaks.by_request[id := f"r{next(self._numbers)}"] = list(cuts)
        async with self._slots:
            reply = await self._rig.ask(headers={"x-request-id": id}, **body)
        return reply, [body for _, body in self._breaks.streams[id]]

    def body(self, case, fields, messages, temperature, step):
        family = FAMILIES[self._name]
        step = f"{step}a" if self._is_fragile and case in ("calls", "bare") else step
        run = "_".join(map(str, (len(messages), temperature, *fields)))
        question = {"role": "user", "content": f"Q={case}/{step}/{run}"}
        body = {"model": self._name, "messages": [question, *messages], "temperature": temperature}
        return body | {"chat_template_kwargs": family.template_kwargs} | fields | WITH_USAGE

    async def cut_everywhere(self, body, *later_cuts):
        """Gives the answer of the engine itself, which every cut stream is compared with."""
        reply, requests = await self.ask(body)
        assert reply.status == 200, reply.raw
        [sent] = requests
        direct = await self._rig.ask(
            engine=self._breaks.server, headers={"connection": "close"}, **sent
        )
        whole = answer_of(direct)
        assert answer_of(reply) == whole and b"DERAILED" not in direct.raw
        chunks = list(map(json.dumps, direct.chunks))
        before_calls = itertools.takewhile(lambda chunk: '"tool_calls": [' not in chunk, chunks)
        with_prose = (n for n, chunk in enumerate(before_calls, 1) if _PROSE.search(chunk))
        first_prose = next(with_prose, len(chunks))

        async def cut(after):
            broken, requests = await self.ask(body, after, *later_cuts)
            # Whitespace may be tokenized differently. If only the usage was lost, SGLang shows no
            # token ids, and the markers of the calls are estimated.
            tolerance = 2 if len(requests) > 1 or "return_token_ids" in sent else 30
            where = f"{body['messages'][0]['content']}, cut after {after}"
            if broken.error:
                self.errors.append(f"{where}: {broken.error['message']}")
                self.outcomes["error"] += 1
                return
            if not is_same(answer_of(broken), whole):
                self.wrong.append(f"{where}: {answer_of(broken)} != {whole}")
            elif broken.counts[0] != direct.counts[0] or (
                not body["temperature"] and abs(broken.counts[1] - direct.counts[1]) > tolerance
            ):
                self.wrong.append(f"{where}: usage {broken.counts} != {direct.counts}")
            if len(requests) == 1 or after < first_prose:
                self.outcomes["nothing to continue"] += 1
            elif requests[-1] == requests[0]:
                self.outcomes["regenerated"] += 1
                print("regenerated:", where)
            else:
                self.outcomes["continued"] += 1

        await asyncio.gather(*map(cut, range(1, len(direct.chunks) + 1)))
        return whole


@pytest.fixture(scope="module")
def frontends(shared):
    return functools.cache(functools.partial(Frontends, shared))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_cut_after_any_event_gives_the_right_answer(frontends, start_rig, kind, name):
    family, rig = FAMILIES[name], await start_rig(breaker_failures=10_000)
    with frontends(kind).serve(name) as server:
        sweep = Sweep(rig, await Breaks.attach(rig, server, relays=3), kind, name)
        for case, fields, *rest in RUNS if family.markup else RUNS[:2]:
            # Without a reasoning parser, a real grammar would leave no room for the reasoning.
            if (case == "json" and "unparsed" in name) or ("tools" in fields and not family.call):
                continue
            whole = await sweep.cut_everywhere(sweep.body(case, fields, *rest))
            if case in ("calls", "bare"):
                assert whole.calls == [("look", {"city": city}) for city in family.cities]
        # The second engine dies too.
        twice = ("calls", TOOLS) if family.call else ("text", {})
        await sweep.cut_everywhere(sweep.body(*twice, [], 1, 3), 3)
    print(f"{kind} {name}: {dict(sweep.outcomes)}")
    # vLLM does not name its parsers, so an unknown one is found out only after the break. A
    # sampled answer then has no seed, and may end with an error.
    may_fail = (kind, name) == ("vllm", "made_up_parser")
    problems = sweep.wrong + ([] if may_fail else sweep.errors)
    assert not problems, "\n".join(problems)
    assert not sweep.outcomes["regenerated" if family.markup else "continued"]
    for engine in rig.fleet.plane.registry.engines.values() if family.markup else ():
        assert engine.profile.abilities.reach_reason.endswith(f"the {family.markup} markup")


@pytest.mark.parametrize(
    ("name", "case", "step"), [("llama3", "quote", 1), ("deepseek_v31", "bare", 3)]
)
async def test_vllm_delivers_no_call_that_a_continuation_invents_or_breaks(
    frontends, start_rig, name, case, step
):
    """One text quotes a call. The other answer's parser can lose the end of the arguments."""
    rig = await start_rig(breaker_failures=10_000)
    with frontends("vllm").serve(name) as server:
        sweep = Sweep(rig, await Breaks.attach(rig, server, relays=3), "", name)
        await sweep.cut_everywhere(sweep.body(case, TOOLS, [], 0, step))
    assert sweep.outcomes["continued"] and not sweep.wrong
