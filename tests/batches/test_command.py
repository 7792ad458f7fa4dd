"""`tokenplane batch run`, against a control plane in the test's own process."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from tests.batches.rig import jsonl, text_of
from tokenplane.cli import batch as command
from tokenplane.config.settings import BatchRunSettings, ClientSettings


@pytest.mark.parametrize("are_results_gone", [False, True])
async def test_an_ended_batch_runs_again_only_if_its_results_are_gone(
    start, tmp_path, monkeypatch, are_results_gone
):
    user = await (fleet := await start()).user()
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(jsonl(["one"]))
    settings = {
        BatchRunSettings: BatchRunSettings(str(source), str(output)),
        ClientSettings: ClientSettings(url=fleet.url),
    }
    config = SimpleNamespace(get=settings.get)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(command, "_save", lambda *_: 1 / 0)
        await asyncio.to_thread(command.run, config)
    if are_results_gone:
        (batch,) = (await user.sdk.batches.list()).data
        await user.sdk.files.delete(batch.output_file_id)

    await asyncio.to_thread(command.run, config)
    assert text_of(json.loads(output.read_bytes())) == "one"
    assert len((await user.sdk.batches.list()).data) == 1 + are_results_gone
