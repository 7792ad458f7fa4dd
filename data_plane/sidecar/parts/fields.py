"""Classifies request fields by how they affect the continuation of an interrupted answer.

An answer is continued by sending an engine the prompt followed by the answer so far. Whether that
produces what the first engine would have produced depends on the request's other fields:

- A **safe** field applies to each token independently, or treats prompt and answer alike.
- A **handled** field must be rewritten or compensated for, and the sidecar does that.
- An **unsafe** field creates engine state that a longer prompt does not restore.

An unclassified field counts as unsafe if the engine reads it, and as safe if the engine ignores it.
Each engine's classes are in its `formats.py`. The tests against the real vLLM, SGLang and llama.cpp
fail if the engine has an unclassified field.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from data_plane.codec.jsontext import Object

#: For each unsafe field, the values that disable it, besides null, "" and [].
Unsafe = Mapping[str, tuple[object, ...]]


@dataclass(frozen=True)
class FieldClasses:
    safe: frozenset[str]
    handled: frozenset[str]
    unsafe: Unsafe

    def __contains__(self, field: str) -> bool:
        return field in self.safe or field in self.handled or field in self.unsafe

    def unsafe_in(self, body: Object) -> str:
        """The first unsafe field that a request enables, or ""."""
        unsafe = self.unsafe
        return next((key for key in body if key in unsafe and is_on(body[key], unsafe[key])), "")

    def extended(self, safe: str, handled: str, unsafe: Unsafe) -> "FieldClasses":
        """A copy with these fields added or reclassified. Names are separated by whitespace."""
        named = {*safe.split(), *handled.split(), *unsafe}
        return FieldClasses(
            self.safe - named | set(safe.split()),
            self.handled - named | set(handled.split()),
            {key: off for key, off in self.unsafe.items() if key not in named} | dict(unsafe),
        )


def is_on(value: object, off: tuple[object, ...]) -> bool:
    # In Python 0 == False, but a budget of 0 is different from a disabled budget.
    return not any(
        value == each and isinstance(value, bool) == isinstance(each, bool)
        for each in (None, "", [], *off)
    )


def unless_false(names: str) -> dict[str, tuple[object, ...]]:
    """Unsafe fields that are enabled by any value except false."""
    return dict.fromkeys(names.split(), (False,))


def fields_in(openapi: Object, path: str) -> Object | None:
    """The fields of a route's request body with their defaults, or None if there is no schema."""
    try:
        schema = openapi["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        schema = schema["schema"]
        if "$ref" in schema:
            schema = openapi["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        return {name: field.get("default") for name, field in schema["properties"].items()}
    except (AttributeError, LookupError, TypeError):
        return None


OPENAI_FIELDS = FieldClasses(frozenset(), frozenset(), {}).extended(
    safe="""
        temperature top_p top_k min_p logit_bias stop_token_ids user parallel_tool_calls cache_salt
        priority store metadata service_tier prompt_cache_key prompt_cache_retention
        safety_identifier
    """,
    handled="""
        model messages prompt tools functions n seed stop stream stream_options logprobs
        top_logprobs max_tokens max_completion_tokens min_tokens ignore_eos truncate_prompt_tokens
        reasoning_effort chat_template_kwargs add_generation_prompt continue_final_message
        return_token_ids response_format tool_choice
    """,
    unsafe=unless_false("echo suffix")
    | {
        "function_call": ("auto", "none"),
        # Penalties count only generated tokens, and the earlier ones are now part of the prompt.
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
    },
)
