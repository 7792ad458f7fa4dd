"""Capabilities that engines do not report, and that the sidecar tests when it discovers one."""

import asyncio
import contextlib

from data_plane.contract.failure import Failure
from data_plane.contract.resume_capability import REGENERATE_ONLY
from data_plane.sidecar.engines.dialect import Dialect
from data_plane.sidecar.parts.discovery import Discovery, local_name
from data_plane.sidecar.parts.markups import PLAIN
from data_plane.sidecar.resume.support import support_of
from tokenplane.v1.profile_pb2 import REACH_BETWEEN_CALLS, REACH_REASONING, REACH_TEXT, Model


async def probe_capabilities(dialect: Dialect) -> bool:
    """Probe the model's markup, and return whether the engine may store responses."""
    seconds = dialect.upstream.settings.probe_timeout
    first, *others = _base_models(dialect.discovery)
    # Probing would load a cold model. It is probed when one of its answers is interrupted.
    if dialect.continuation.capability == REACH_REASONING and not (others or first.cold):
        with contextlib.suppress(Failure, TimeoutError):
            await asyncio.wait_for(support_of(dialect, local_name(first)), seconds)
    try:
        return await asyncio.wait_for(
            dialect.discovery.stores_responses(local_name(first)), seconds
        )
    except (Failure, TimeoutError):
        return True


def describe_resume_capability(dialect: Dialect, works_alone: bool) -> tuple[int, str]:
    """The engine's resume capability, and an explanation of it for operators."""
    if not dialect.continuation.capability:
        return REGENERATE_ONLY, f"nothing: no way to continue an answer is known for {dialect.name}"
    if dialect.tokenizer.needs_generation and not works_alone:
        return REGENERATE_ONLY, "nothing: a prefill or decode engine cannot tokenize a prompt alone"
    if dialect.continuation.capability == REACH_TEXT:
        return REACH_TEXT, "text without tools or images: the engine accepts only token ids"
    first, *others = _base_models(dialect.discovery)
    if others or (support := dialect.continuation.support.get(local_name(first))) is None:
        return (
            REACH_REASONING,
            "what each model's markup allows, checked when an answer is interrupted",
        )
    if support.markup is None:
        return REACH_TEXT, f"completions but no chats: {support.reason}"
    parts = ["text", "JSON", *(["reasoning"] if support.markup.reasoning[0] else ())]
    what = ", ".join(parts) + (" and tool calls" if support.tools else ", but not tool calls")
    capability = REACH_TEXT if support.markup is PLAIN else REACH_REASONING
    return REACH_BETWEEN_CALLS if support.between_calls else capability, f"{what}: {support.reason}"


def _base_models(discovery: Discovery) -> list[Model]:
    return [each for each in discovery.models if not each.parent] or discovery.models
