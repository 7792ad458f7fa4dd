"""The lines of `tokenplane status` that say what each engine can continue after a break."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.text import Text

from data_plane.contract.reach import NO_REACH, resume_capability_of
from tokenplane.cli.tables import cell, natural
from tokenplane.v1 import profile_pb2 as profile
from tokenplane.v1.admin_pb2 import EngineStatus

# For an engine that gives no description of its own.
_DECLARED: dict[int, str] = {
    NO_REACH: "nothing: the engine does not declare it",
    profile.REACH_TEXT: "text: the engine declares it",
    profile.REACH_REASONING: "text and reasoning: the engine declares it",
    profile.REACH_BETWEEN_CALLS: "text, reasoning and tool calls: the engine declares it",
    profile.REACH_INSIDE_CALLS: "any answer, also inside a tool call: the engine declares it",
}


def continuations(engines: Sequence[EngineStatus]) -> Iterator[Text]:
    """One line for each group of engines that can continue the same."""
    groups = defaultdict[str, list[str]](list)
    for engine in sorted(engines, key=lambda each: natural(each.profile.name)):
        abilities = engine.profile.abilities
        reach = min(resume_capability_of(abilities), profile.REACH_INSIDE_CALLS)
        groups[abilities.reach_reason or _DECLARED[reach]].append(engine.profile.name)
    for what, names in groups.items():
        yield cell(f"{', '.join(names)} can continue {what}")
