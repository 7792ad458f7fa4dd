"""`tokenplane batch run` and `tokenplane batch cancel`.

`run` notes its batch's id in the state folder, under a hash of the router, the input's content and
the output's path. The same command therefore reattaches, until the results have been saved.
"""

import contextlib
import hashlib
import sys
import time
from io import BufferedReader
from pathlib import Path

import msgspec

from data_plane.contract.batches import MAX_FILE_BYTES, file_too_large
from data_plane.contract.failure import StartupError
from data_plane.runtime.options import UsageError
from data_plane.runtime.state_folder import state_folder
from data_plane.runtime.terminal import printable
from tokenplane.cli.batch_client import Batch, BatchClient, NotFound, Unreachable
from tokenplane.cli.batch_progress import BatchProgress
from tokenplane.cli.connect import router_url
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import BatchCancelSettings, BatchRunSettings, ClientSettings

_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.1, 1.0
_DEFAULT_ENDPOINT = "/v1/chat/completions"


class _Target(msgspec.Struct):
    url: str


def run(config: Configuration) -> None:
    options, client = config.get(BatchRunSettings), _client(config)
    source, output = Path(options.input), Path(options.output)
    try:
        with source.open("rb") as file:
            if not file.seekable():
                raise UsageError(f"{source} must be a regular file")
            if output.exists() and output.samefile(source):
                raise UsageError("the output would overwrite the input; choose another -o")
            output.open("ab").close()  # Fail now, and not after the work is done.
            note = _note_of(client.url, file, output)
            batch = _reattach(client, note) or _submit(client, file, options, note)
        batch = _follow(client, batch)
        _save(client, batch, output)
        note.unlink(missing_ok=True)
    except OSError as problem:
        raise StartupError(f"{problem.filename or output}: {problem.strerror}") from None
    with contextlib.suppress(StartupError):  # Otherwise the files expire.
        for id in batch.input_file_id, *batch.result_file_ids:
            client.delete(id)
    _report(batch, output)


def cancel(config: Configuration) -> None:
    batch = _client(config).cancel(config.get(BatchCancelSettings).batch_id)
    print(printable(f"{batch.id} is {batch.status}"))


def _client(config: Configuration) -> BatchClient:
    settings = config.get(ClientSettings)
    return BatchClient(router_url(settings.url), settings.client_key)


def _note_of(url: str, file: BufferedReader, output: Path) -> Path:
    digest = hashlib.file_digest(file, "sha256")
    digest.update(b"\0%b\0%b" % (url.encode(), bytes(output.absolute())))
    (folder := state_folder("") / "batches").parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(exist_ok=True)
    return folder / digest.hexdigest()


def _reattach(client: BatchClient, note: Path) -> Batch | None:
    if not (note.exists() and (id := note.read_text())):
        return None
    try:
        batch = client.get(id)
        for file_id in batch.result_file_ids:  # A batch is kept longer than its files.
            client.check_exists(file_id)
    except NotFound:
        _say(f"The router no longer has {id} or its results; starting again.")
        return None
    _say(f"Reattached to {id}.")
    return batch


def _submit(
    client: BatchClient, file: BufferedReader, options: BatchRunSettings, note: Path
) -> Batch:
    if (size := file.seek(0, 2)) > MAX_FILE_BYTES:
        raise StartupError(file_too_large().message)
    endpoint = _endpoint_of(file)
    file.seek(0)
    file_id = client.upload(Path(options.input).name, file, size)
    try:
        batch = client.create(file_id, endpoint, options.completion_window)
    except StartupError:
        with contextlib.suppress(StartupError):
            client.delete(file_id)
        raise
    note.write_text(batch.id)
    _say(f"Created {batch.id}.")
    return batch


def _endpoint_of(file: BufferedReader) -> str:
    """The url of the first line that has one. The router reports the invalid lines."""
    file.seek(0)
    for line in file:
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            return msgspec.json.decode(line.decode("utf-8-sig"), type=_Target).url
    return _DEFAULT_ENDPOINT


def _follow(client: BatchClient, batch: Batch) -> Batch:
    """Poll until the batch has ended, also across a restart of the router."""
    pause = _FIRST_POLL_SECONDS
    try:
        with BatchProgress() as progress:
            progress.show(batch)
            while not batch.has_ended:
                time.sleep(pause)
                pause = min(2 * pause, _POLL_SECONDS)
                try:
                    progress.show(batch := client.get(batch.id))
                except Unreachable as problem:
                    progress.show(batch, str(problem))
    except KeyboardInterrupt:
        _say("The batch goes on. Run the same command to reattach, or stop it with:")
        _say(f"tokenplane batch cancel {batch.id} --url {client.url}")
        raise
    return batch


def _save(client: BatchClient, batch: Batch, output: Path) -> None:
    if ids := batch.result_file_ids:
        with output.open("wb") as into:
            for id in ids:
                client.download(id, into)


def _report(batch: Batch, output: Path) -> None:
    for error in batch.errors.data if batch.errors else ():
        _say(error.message)
    counts = batch.request_counts
    if not batch.ended_lines:
        raise StartupError(f"the batch ended as {batch.status}, and no request ran")
    saved = f"{counts.completed:,} results and {counts.failed:,} errors are in {output}"
    if batch.status != "completed" or counts.failed:
        raise StartupError(f"the batch ended as {batch.status}; {saved}")
    _say(f"{saved}.")


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
