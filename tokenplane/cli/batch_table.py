"""The table of running batches in `tokenplane status`."""

import datetime
from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from tokenplane.cli.tables import cell, table
from tokenplane.v1.batch_pb2 import BatchState, BatchStatus


def batch_table(batches: Sequence[BatchStatus]) -> Table:
    numeric = ("ENDED", "FAILED", "TOKENS/S", "LEFT")
    headings = ("BATCH", "TEAM", "MODEL", *numeric, "STATE")
    return table(headings, map(_row, batches), numeric, wrapped="STATE")


def _row(status: BatchStatus) -> list[Text]:
    batch, counts = status.batch, status.batch.counts
    state = BatchState.Name(batch.state).removeprefix("BATCH_STATE_").lower().replace("_", " ")
    left = datetime.timedelta(seconds=status.time_left.seconds)
    return [
        cell(batch.id),
        cell(status.team),
        cell(batch.model or "-"),
        cell(f"{counts.completed + counts.failed:,}/{counts.total:,}"),
        cell(f"{counts.failed:,}", "yellow" if counts.failed else ""),
        cell(f"{status.tokens_per_second:,.1f}"),
        cell(left if status.HasField("time_left") else "-"),
        cell(f"waiting: {batch.waiting_for}", "yellow") if batch.waiting_for else cell(state),
    ]
