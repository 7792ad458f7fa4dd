"""How far into an answer an engine can take over, and how far an answer has come."""

from tokenplane.v1.profile_pb2 import (
    REACH_REASONING,
    REACH_TEXT,
    REACH_UNSPECIFIED,
    Abilities,
)
from tokenplane.v1.request_pb2 import Progress, Resume

#: The reach of an engine that can only answer afresh.
NO_REACH = REACH_UNSPECIFIED


def reach_of(abilities: Abilities) -> int:
    return max(abilities.reach, REACH_TEXT) if abilities.resumes else NO_REACH


def reach_needed(resume: Resume) -> int:
    """Any engine can write the tool calls of an open choice again, so they ask for no reach."""
    is_parsed = any(
        each.reasoning or (each.tool_calls_json and each.finish_reason) for each in resume.choices
    )
    return REACH_REASONING if is_parsed else REACH_TEXT


def has_begun(progress: Progress) -> bool:
    parts = progress.text, progress.reasoning, progress.tool_calls_json, progress.token_ids
    return any(parts) or bool(progress.finish_reason)
