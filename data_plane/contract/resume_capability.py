"""Resume capability: where in an answer an engine can resume, and what an answer requires.

The protos call this `Reach`. Its levels are ordered: in text, in reasoning, between tool calls, and
inside a tool call.
"""

from tokenplane.v1.profile_pb2 import (
    REACH_REASONING,
    REACH_TEXT,
    REACH_UNSPECIFIED,
    Abilities,
)
from tokenplane.v1.request_pb2 import Progress, Resume

# The resume capability of an engine that can only regenerate an answer from the start.
REGENERATE_ONLY = REACH_UNSPECIFIED


def resume_capability_of(abilities: Abilities) -> int:
    return max(abilities.reach, REACH_TEXT) if abilities.resumes else REGENERATE_ONLY


def resume_capability_needed(resume: Resume) -> int:
    """Return the resume capability that an interrupted answer requires.

    Tool calls in an unfinished choice do not raise it, because any engine can regenerate them.
    """
    needs_parsers = any(
        each.reasoning or (each.tool_calls_json and each.finish_reason) for each in resume.choices
    )
    return REACH_REASONING if needs_parsers else REACH_TEXT


def has_begun(progress: Progress) -> bool:
    """Whether the client has received any part of this choice."""
    parts = progress.text, progress.reasoning, progress.tool_calls_json, progress.token_ids
    return any(parts) or bool(progress.finish_reason)
