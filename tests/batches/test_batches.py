"""Running batches, through OpenAI's SDK."""

import asyncio

import openai
import pytest

from control_plane.store.settings import SharingSettings
from data_plane.access.keys import Access
from data_plane.access.settings import AccessSettings, TeamSettings
from data_plane.contract.failure import Failure
from tests.batches.rig import CHAT, Echo, User, jsonl, line, names, text_of
from tests.harness.waiting import until
from tests.sidecar.mocks.vllm import VllmMock
from tokenplane.v1.admin_pb2 import GetFleetRequest
from tokenplane.v1.error_pb2 import REASON_INVALID_REQUEST
from tokenplane.v1.request_pb2 import PRIORITY_BACKGROUND


@pytest.mark.parametrize("transport", ["direct", "grpc"])
async def test_a_batch_answers_each_line_as_background_work(start, transport):
    fleet = await start()
    user = await fleet.user(transport=transport)
    ids = [*names("n", 100), "long" + "é" * 400]
    lines = [line(id, padding="x" * 2000) for id in ids]
    lines += [line("streamed", stream=True), line("empty", messages=7), line("typo", model="mm")]
    created = await user.submit(lines, metadata={"run": "7"})
    assert (created.status, created.expires_at - created.created_at) == ("validating", 86_400)

    batch, outputs, errors = await user.ended(created)
    assert {id: text_of(x) for id, x in outputs.items()} == {x: x for x in [*ids, "streamed"]}
    assert {id: x["response"]["status_code"] for id, x in errors.items()} == {
        "empty": 400,
        "typo": 404,
    }
    assert (batch.status, batch.metadata) == ("completed", {"run": "7"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert (batch.usage.input_tokens, batch.usage.output_tokens) == (306, 102)
    assert {x.request.priority for x in fleet.engine.attempts} == {PRIORITY_BACKGROUND}
    assert (await user.sdk.files.retrieve(batch.error_file_id)).purpose == "batch_output"
    with pytest.raises(openai.BadRequestError, match="has completed"):
        await user.sdk.batches.cancel(batch.id)


async def test_lines_can_target_all_four_apis_of_an_http_engine(router):
    mock = VllmMock(models=["m"])
    await mock.start()
    try:
        await router.start("serve", "--workers", 1, "--upstream", mock.url)
        await router.has_ready(1)
        user = User(f"http://127.0.0.1:{router.port}")
        async with user.sdk:
            for endpoint, body, kind in (
                (CHAT, {}, openai.types.chat.ChatCompletion),
                ("/v1/completions", {"prompt": "hi"}, openai.types.Completion),
                ("/v1/embeddings", {"input": ["a", "b"]}, openai.types.CreateEmbeddingResponse),
                ("/v1/responses", {"input": "hi"}, openai.types.responses.Response),
            ):
                lines = [line(id, endpoint, model="m", **body) for id in "ab"]
                batch, outputs, errors = await user.run(lines, endpoint=endpoint)
                assert not errors and batch.model == "m" and batch.usage.input_tokens
                kind.model_validate(outputs["a"]["response"]["body"])
    finally:
        await mock.stop()


async def test_an_invalid_batch_is_refused_or_fails_with_line_numbers(start):
    fleet = await start()
    user = await fleet.user()
    for options in (
        {"endpoint": "/v1/moderations"},
        {"completion_window": "8d"},
        {"completion_window": "soon"},
        {"metadata": {"key": "x" * 513}},
        {"output_expires_after": {"anchor": "created_at", "seconds": 1}},
    ):
        with pytest.raises(openai.BadRequestError, match=next(iter(options))):
            await user.submit(["one"], **options)
    batch, _, _ = await user.run(jsonl("ab") + b"{\n" + jsonl("a"))
    assert batch.status == "failed" and batch.failed_at and not fleet.engine.attempts
    assert [(x.line, x.code) for x in batch.errors.data] == [
        (3, "invalid_json_line"),
        (4, "duplicate_custom_id"),
    ]


async def test_an_engine_s_refusal_fails_only_its_line(start):
    fleet = await start()
    echo = fleet.engine.script

    async def picky(attempt):
        if attempt.request.chat.messages[-1].content == "bad":
            raise Failure(REASON_INVALID_REQUEST, "two\nlines")
        await echo(attempt)

    fleet.engine.script = picky
    _, outputs, errors = await (await fleet.user()).run(["good", "bad"])
    assert list(outputs) == ["good"]
    assert errors["bad"]["response"]["body"]["error"]["message"] == "two\nlines"


async def test_cancelling_keeps_the_results_and_frees_the_engine(start):
    fleet = await start()
    user = await fleet.user()
    batch = await user.submit([*names("quick", 3), *names("held", 300)])
    await user.has_completed(batch, 3)
    (status,) = (await fleet.admin.GetFleet(GetFleetRequest())).batches
    assert (status.batch.id, status.batch.counts.total) == (batch.id, 303) and status.in_flight
    await user.sdk.files.delete(batch.input_file_id)

    assert (await user.sdk.batches.cancel(batch.id)).status == "cancelling"
    batch, outputs, errors = await user.ended(batch)
    assert batch.status == "cancelled" and sorted(outputs) == names("quick", 3)
    assert {x["error"]["code"] for x in errors.values()} == {"batch_cancelled"}
    assert (await user.sdk.batches.cancel(batch.id)).status == "cancelled"
    await fleet.idle()
    await until(lambda: not fleet.server.batches.runner.runs)
    for id in batch.output_file_id, batch.error_file_id:
        await user.sdk.files.delete(id)
    assert await fleet.table.keys() == [f"batch/anonymous/{batch.id}"]


async def test_a_batch_expires_at_the_end_of_its_window(start):
    user = await (await start()).user()
    batch, outputs, errors = await user.run(names("held", 3), completion_window="1s")
    assert batch.status == "expired" and batch.expired_at >= batch.expires_at and not outputs
    assert all(x["error"]["code"] == "batch_expired" for x in errors.values())


async def test_lines_wait_for_a_model_without_engines_and_hold_up_no_other(start):
    fleet = await start()
    host = await fleet.add(away := Echo("other"), name="away")
    user = await fleet.user()
    batch = await user.submit([*(line(x, model="other") for x in names("held", 100)), "here"])
    await until(lambda: away.running)
    host.task.cancel()
    await user.has_completed(batch, 1)
    await user.waits_for(batch, "other")
    (back := Echo("other")).released.set()
    await fleet.add(back, name="back")
    _, outputs, errors = await user.ended(batch)
    assert len(outputs) == 101 and not errors


async def test_a_batch_keeps_to_its_team_s_limit_and_models_and_leaves_the_team_served(start):
    team = TeamSettings(name="t", max_concurrency=4, models=("m",))
    fleet = await start(api_key=("name=a,team=t,key=ka",), team=(team,))
    await fleet.add(forbidden := Echo("other"), name="other")
    user = await fleet.user("ka")
    batch = await user.submit([*names("held", 10), line("forbidden", model="other")])
    await until(lambda: fleet.engine.running == 4)
    await user.waits_for(batch, "max_concurrency")
    reply = await user.sdk.chat.completions.create(**line("interactive")["body"])
    assert reply.choices[0].message.content == "interactive"
    assert set(fleet.engine.prompts) == {*names("held", 4), "interactive"}

    fleet.engine.released.set()
    _, outputs, errors = await user.ended(batch)
    assert len(outputs) == 10 and errors["forbidden"]["response"]["status_code"] == 404
    assert not forbidden.attempts


async def test_a_batch_waits_for_a_spent_quota_and_stops_when_its_key_is_revoked(start):
    other = "name=b,team=t,key=secret-b"
    teams = (TeamSettings(name="t", tokens_per_day=10, max_concurrency=1),)
    fleet = await start(api_key=("name=a,team=t,key=secret-a", other), team=teams)
    a, b = await fleet.user("secret-a"), await fleet.user("secret-b")
    batch = await a.submit(names("n", 20))
    assert not (await a.waits_for(batch, "tokens_per_day")).request_counts.failed
    assert not [key async for key, value in fleet.table.items() if b"secret-a" in value]

    fleet.access.adopt(Access(AccessSettings(api_key=(other,), team=teams)))
    batch, outputs, errors = await b.ended(batch)
    assert (batch.status, batch.errors.data[0].code) == ("failed", "invalid_api_key")
    assert len(outputs) == 3 and {x["error"]["code"] for x in errors.values()} == {"batch_failed"}


async def test_a_batch_waits_while_its_team_s_storage_is_full(start):
    fleet = await start(team_files_mb=1)
    user = await fleet.user()
    filler = await user.upload(b"x" * 980_000)
    batch = await user.submit([*names("n", 200), *names("held", 100)])
    await user.waits_for(batch, "--team-files-mb")
    await user.sdk.files.delete(filler.id)
    fleet.engine.released.set()
    assert len((await user.ended(batch))[1]) == 300


async def test_a_stopping_replica_finishes_its_running_lines_and_hands_over(start, tmp_path):
    sharing = SharingSettings(f"sqlite:{tmp_path}/store")
    first = await start(sharing=sharing, timeout_graceful_shutdown=600)
    await first.add(limited := Echo("other"), name="limited", capacity=2)
    batch = await (await first.user()).submit([line(x, model="other") for x in names("held", 30)])
    await until(lambda: limited.running)
    stopping = asyncio.create_task(first.server.stop())
    await until(lambda: first.plane.stopping)
    limited.released.set()
    await stopping

    second = await start(sharing=sharing)
    user = await second.user()
    await user.waits_for(batch, "other")
    (successor := Echo("other")).released.set()
    await second.add(successor, name="successor")
    assert len((await user.ended(batch))[1]) == 30
    assert sorted(limited.prompts + successor.prompts) == sorted(names("held", 30))
