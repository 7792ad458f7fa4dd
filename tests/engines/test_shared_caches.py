"""On real engines without `cache_salt`, a reply's counts are the same for a hit and for a miss."""

import secrets

import pytest

from tests.engines.servers.llamacpp import llama_server
from tests.engines.servers.ollama import ollama
from tests.engines.servers.server import ready
from tests.sidecar.rig import CHAT, COMPLETIONS, WITH_USAGE


@pytest.fixture(scope="module", params=["llamacpp", "ollama"])
def server(request, shared):
    return ollama(shared) if request.param == "ollama" else ready(llama_server(shared))


def counts_in(value):
    """All the integers about the prompt, at any depth, with their names."""
    if isinstance(value, list):
        return {count for each in value for count in counts_in(each)}
    found = set()
    for key, each in value.items() if isinstance(value, dict) else ():
        is_of_prompt = any(word in key for word in ("cache", "prompt", "input"))
        found |= {(key, each)} if is_of_prompt and type(each) in (int, float) else counts_in(each)
    return found


@pytest.mark.parametrize("agent_apis", ["translate", "relay"])
async def test_a_team_cannot_tell_that_another_has_sent_its_prompt(start_rig, server, agent_apis):
    rig = await start_rig(api_key=("ann", "eve"), facade={"agent_apis": agent_apis})
    await rig.attach(server)
    for stream in False, True:
        for path, field, options in (
            (CHAT, "messages", {"max_tokens": 1} | (WITH_USAGE if stream else {})),
            (COMPLETIONS, "prompt", {"max_tokens": 1} | (WITH_USAGE if stream else {})),
            ("/v1/messages", "messages", {"max_tokens": 1, "stream": stream}),
            ("/v1/responses", "input", {"max_output_tokens": 1, "stream": stream}),
        ):
            text = f"{secrets.token_hex(4)} " + "Our plan is to sell umbrellas in Bergen. " * 8
            prompt = [{"role": "user", "content": text}] if field == "messages" else text
            miss, hit = [
                await rig.ask(
                    path, headers={"x-api-key": key}, model="default", **{field: prompt}, **options
                )
                for key in ("ann", "eve")
            ]
            assert (miss.status, hit.status) == (200, 200), hit.raw
            assert counts_in(miss.chunks) == counts_in(hit.chunks) != set(), (path, stream)
    if rig.seen_as(server).profile.kind == "llamacpp":  # Ollama does not report its hits.
        assert any(ending.usage.cached_tokens > 50 for ending in rig.endings)
