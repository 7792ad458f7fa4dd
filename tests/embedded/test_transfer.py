"""KV moves between two engines over real sockets. A tiny model has 512 bytes of it a token."""

import asyncio

import pytest
import trustme

from data_plane.access.settings import AccessSettings
from data_plane.contract.failure import StartupError
from data_plane.embedded import transfer
from data_plane.embedded.llama import Llama
from tests.harness.driver import resume_after
from tests.harness.model import tiny_model
from tests.harness.waiting import until
from tokenplane.v1.engine_pb2 import Leg
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_PREFILL

TCP = "127.0.0.1:0"
BODY = {"prompt": "a long prompt " * 20, "seed": 4}


async def prefill_leg(prefill, **body):
    """Run a prefill leg, and give the decode leg that follows it."""
    reply = await prefill.ask(leg=Leg(role=ROLE_PREFILL), **body)
    assert not reply.deltas
    partner, ending = prefill.described.transfers[0].contact, reply.ending
    return Leg(role=ROLE_DECODE, partner=partner, ticket=ending.ticket, prefill_usage=ending.usage)


async def split(prefill, decode, **body):
    return await decode.ask(leg=await prefill_leg(prefill, **body), **body)


def holds_nothing(driver):
    return not driver.engine.kv_server.held and driver.engine.worker.pool.used == 0


@pytest.mark.parametrize("address", ["", TCP])
async def test_a_split_answer_is_that_of_one_engine(embedded, tiny, address, monkeypatch):
    monkeypatch.setattr(transfer, "_CHUNK_BYTES", 10_000)
    prefill, decode = await embedded("prefill", kv_address=address), await embedded("decode")
    assert prefill.described.transfers[0].method in [t.method for t in decode.described.transfers]
    for body, moved in [
        (BODY, 279),
        (BODY | {"temperature": 0}, 279),
        ({"prompt": ["one", "three", "one", "x"], "n": 3, "seed": 1}, 6),
    ]:
        whole, reply = await tiny.ask(**body), await split(prefill, decode, **body)
        assert resume_after(reply.deltas) == resume_after(whole.deltas)
        assert reply.ending.usage.total_tokens == whole.ending.usage.total_tokens
        assert (reply.ending.kv_bytes, reply.ending.kv_failed) == (moved * 512, False)
        assert holds_nothing(prefill)


async def test_decode_does_not_compute_the_prompt_again(embedded, monkeypatch):
    prefill, decode = await embedded("prefill"), await embedded("decode")
    leg, computed, forward = await prefill_leg(prefill, **BODY, n=3), [], Llama.forward

    def counted(llama, spans):
        computed.extend(token for span in spans for token in span.tokens)
        return forward(llama, spans)

    monkeypatch.setattr(Llama, "forward", counted)
    reply = await decode.ask(leg=leg, **BODY, n=3)
    assert len(computed) == reply.ending.usage.completion_tokens


async def test_cached_tokens_are_those_of_the_prefill_engine(embedded):
    prefill, decode = await embedded("prefill"), await embedded("decode")
    replies = [await split(prefill, decode, **BODY) for _ in range(2)]
    assert [reply.ending.usage.cached_tokens for reply in replies] == [0, 279]


async def test_a_split_answer_resumes_on_a_new_pair(embedded, tiny):
    prefill, decode = await embedded("prefill"), await embedded("decode")
    whole = await tiny.ask(**BODY, n=2)
    before = whole.deltas[:7]
    rest = await split(prefill, decode, **BODY, n=2, resume=resume_after(before))
    assert resume_after(before + rest.deltas) == resume_after(whole.deltas)
    assert not rest.ending.kv_failed


@pytest.mark.parametrize("fault", ["used", "released", "dead", "silent", "other prompt"])
async def test_decode_computes_the_prompt_if_the_transfer_fails(embedded, tiny, fault, monkeypatch):
    prefill, decode = await embedded("prefill"), await embedded("decode")
    leg = await prefill_leg(prefill, **({"prompt": "other"} if fault == "other prompt" else BODY))
    async with await asyncio.start_server(lambda *link: links.append(link), "127.0.0.1") as mute:
        links = []
        if fault == "used":
            assert not (await decode.ask(leg=leg, **BODY)).ending.kv_failed
        elif fault == "released":
            assert await prefill.engine.release(leg.ticket, False) and holds_nothing(prefill)
        elif fault == "dead":
            await prefill.engine.kv_server.stop()
        elif fault == "silent":
            monkeypatch.setattr(transfer, "_IDLE_SECONDS", 0.1)
            leg.partner = f"127.0.0.1:{mute.sockets[0].getsockname()[1]}"
        reply = await decode.ask(leg=leg, **BODY)
        for _, writer in links:
            writer.close()
    assert (reply.ending.kv_failed, reply.ending.kv_bytes) == (True, 0)
    assert reply.deltas == (await tiny.ask(**BODY)).deltas
    assert decode.engine.worker.pool.used == 0


async def test_kv_of_other_weights_is_not_taken(embedded, tmp_path):
    prefill = await embedded("prefill", model=str(tiny_model(tmp_path / "other", seed=1)))
    reply = await split(prefill, await embedded("decode"), **BODY)
    assert (reply.ending.kv_failed, reply.ending.kv_bytes) == (True, 0)
    assert holds_nothing(prefill)


async def test_prompts_past_the_memory_do_not_hang(embedded, tiny):
    prefill = await embedded("prefill", kv_memory_mb=1)
    body = {"prompt": [letter * 900 for letter in "abc"]}
    reply = await split(prefill, await embedded("decode", kv_memory_mb=1), **body)
    assert resume_after(reply.deltas) == resume_after((await tiny.ask(**body)).deltas)
    assert reply.ending.kv_failed and holds_nothing(prefill)


async def test_held_kv_is_not_evicted(embedded):
    prefill, decode = await embedded("prefill", kv_memory_mb=1), await embedded("decode")
    legs = [await prefill_leg(prefill, prompt=letter * 900) for letter in "ab"]
    third = prefill.ask("c" * 900, leg=Leg(role=ROLE_PREFILL))
    await until(lambda: prefill.loads[-1].waiting)
    assert not (await decode.ask("a" * 900, leg=legs[0])).ending.kv_failed
    assert (await third).ending.ticket


async def test_a_cancelled_prefill_leg_holds_nothing(embedded):
    prefill = await embedded("prefill", prefill_chunk=1)
    reply = prefill.ask(["a", "b" * 1000], leg=Leg(role=ROLE_PREFILL))
    while len(prefill.loads) < 2:
        await asyncio.sleep(0)
    await reply.cancel()
    assert holds_nothing(prefill)


async def test_kv_goes_only_to_an_engine_with_the_secret(embedded):
    access = AccessSettings(engine_secret="right")
    prefill = await embedded("prefill", access, kv_address=TCP)
    leg = await prefill_leg(prefill, **BODY)
    for secret in ("", "wrong", "right"):
        decode = await embedded("decode", AccessSettings(engine_secret=secret))
        assert (await decode.ask(leg=leg, **BODY)).ending.kv_failed == (secret != "right")


async def test_kv_moves_over_mutual_tls(embedded, tmp_path):
    authority, ca, pem = trustme.CA(), str(tmp_path / "ca.pem"), str(tmp_path / "engine.pem")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    mutual = AccessSettings(tls_cert=pem, tls_key=pem, tls_ca=ca, tls_client_ca=ca)
    leg = await prefill_leg(await embedded("prefill", mutual, kv_address=TCP), **BODY)
    for access in (AccessSettings(), AccessSettings(tls_ca=ca), mutual):
        decode = await embedded("decode", access)
        assert (await decode.ask(leg=leg, **BODY)).ending.kv_failed == (access is not mutual)


async def test_it_does_not_listen_beyond_loopback_without_a_secret(embedded, monkeypatch):
    monkeypatch.setattr(transfer.channels, "listen", lambda *_: pytest.fail("it listened"))
    with pytest.raises(StartupError, match="--engine-secret"):
        await embedded("prefill", kv_address="0.0.0.0:0")
