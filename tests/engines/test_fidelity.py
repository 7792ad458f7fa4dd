"""A client gets the same through Tokenplane as from the engine itself."""

import pytest

from data_plane.sidecar.engines.catalog import SPECS
from data_plane.sidecar.parts.fields import fields_in
from data_plane.sidecar.upstream.request import PATH_OF
from tests.engines import table
from tests.engines.client import ask, assert_same_chunks, call
from tests.engines.servers.models import MODEL, embedding_model
from tests.engines.servers.server import ready
from tests.engines.servers.vllm import vllm


@pytest.mark.parametrize(
    ("engine", "row"), table.cases(vllm=table.VLLM, sglang=table.SGLANG), indirect=["engine"]
)
async def test_the_chunks_and_the_usage_are_the_engines(rig, engine, row):
    await rig.attach(engine)
    unary = {key: value for key, value in row.items() if key != "stream_options"}
    for body in (row | {"stream": True}, unary):
        await assert_same_chunks(rig, engine, body)
        assert rig.endings[-1].usage.completion_tokens > 0


@pytest.mark.parametrize(
    ("engine", "body"),
    table.cases(vllm=table.VLLM_REFUSED, sglang=table.SGLANG_REFUSED),
    indirect=["engine"],
)
async def test_the_errors_are_the_engines_and_it_is_not_blamed(rig, engine, body):
    await rig.attach(engine)
    for stream in (False, True, False, True):
        direct = await ask(engine, body | {"stream": stream})
        assert direct.error
        assert (await ask(rig, body | {"stream": stream})).error == direct.error
    assert rig.seen_as(engine).state == "ready"


@pytest.mark.parametrize("engine", ["vllm", "sglang"], indirect=True)
async def test_what_the_facade_refuses_the_engine_refuses_too(rig, engine):
    await rig.attach(engine)
    for body in table.MALFORMED:
        assert (await ask(rig, body)).error[0] == (await ask(engine, body)).error[0] == 400


@pytest.mark.parametrize("kind", ["chat", "completion"])
@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_every_field_of_the_engines_schema_has_a_class(request, dialect, kind):
    engine = request.getfixturevalue(dialect)
    fields = fields_in(await call(engine, "/openapi.json"), PATH_OF[kind])
    assert "temperature" in fields
    assert [name for name in fields if name not in SPECS[dialect].requests.fields] == []


async def test_vllms_embeddings_come_in_every_encoding(rig, processes):
    flags = ("--runner", "pooling", "--max-model-len", 256)
    engine = await rig.attach(ready(vllm(processes, *flags, model=embedding_model())))
    for encoding in ("float", "base64", "bytes", "bytes_only"):
        body = {"model": MODEL, "input": ["a"] * 2, "encoding_format": encoding}
        direct = await rig.ask("/v1/embeddings", engine=engine, **body)
        routed = await rig.ask("/v1/embeddings", **body)
        assert (routed.status, routed.headers["content-type"]) == (
            200,
            direct.headers["content-type"],
        )
        if "bytes" in encoding:
            assert len(routed.raw) == len(direct.raw) == 2 * 384 * 4
            assert ("metadata" in routed.headers) == (encoding == "bytes")
        else:
            assert routed.json["usage"] == direct.json["usage"]
            assert len(routed.json["data"][1]["embedding"]) == len(
                direct.json["data"][1]["embedding"]
            )
    await engine.host.engine.check()
