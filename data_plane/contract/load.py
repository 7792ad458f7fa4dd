"""Reads an engine's progress from its load reports."""

from tokenplane.v1.profile_pb2 import Load


def has_advanced(before: Load, after: Load) -> bool:
    """Whether the engine has computed something between two reports.

    vLLM counts a prompt's tokens only at its first output token, but its KV usage grows with each
    chunk of the prefill.
    """
    if after.computed_tokens > before.computed_tokens > 0:
        return True
    ranks = zip(before.ranks or [before], after.ranks or [after], strict=False)
    return any(old.HasField("kv_usage") and new.kv_usage > old.kv_usage for old, new in ranks)
