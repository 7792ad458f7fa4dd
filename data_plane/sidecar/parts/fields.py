"""The three classes of request fields.

An answer is continued by giving an engine the prompt with the answer so far. Whether that leads to
the answer that the first engine would have given depends on the request's other fields:

- A **safe** field acts on each token alone, or on prompt and answer alike.
- A **handled** field needs the sidecar to rewrite it or to make up for it, and the sidecar does.
- An **unsafe** field gives the engine a state that a longer prompt does not bring back.

A field without a class is taken for unsafe if the engine knows it, and for safe if it ignores it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from data_plane.codec.jsontext import Object

#: For each unsafe field, the values that turn it off. Null, "" and [] always do.
Unsafe = Mapping[str, tuple[object, ...]]


@dataclass(frozen=True)
class FieldClasses:
    safe: frozenset[str]
    handled: frozenset[str]
    unsafe: Unsafe

    def __contains__(self, field: str) -> bool:
        return field in self.safe or field in self.handled or field in self.unsafe

    def unsafe_in(self, body: Object) -> str:
        """The first unsafe field that a request turns on, or ""."""
        unsafe = self.unsafe
        return next((key for key in body if key in unsafe and is_on(body[key], unsafe[key])), "")

    def extended(self, safe: str, handled: str, unsafe: Unsafe) -> "FieldClasses":
        """These classes, with more fields or with other classes for some. Spaces divide names."""
        named = {*safe.split(), *handled.split(), *unsafe}
        return FieldClasses(
            self.safe - named | set(safe.split()),
            self.handled - named | set(handled.split()),
            {key: off for key, off in self.unsafe.items() if key not in named} | dict(unsafe),
        )


def is_on(value: object, off: tuple[object, ...]) -> bool:
    # In Python 0 equals False, but a budget of 0 is not a budget that is turned off.
    return not any(
        value == each and isinstance(value, bool) == isinstance(each, bool)
        for each in (None, "", [], *off)
    )


def unless_false(names: str) -> dict[str, tuple[object, ...]]:
    """Unsafe fields that any value but false turns on."""
    return dict.fromkeys(names.split(), (False,))


def fields_in(openapi: Object, path: str) -> Object | None:
    """The fields of a route's body with their defaults, or None if the document has none."""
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
        # They count the tokens of the answer, and those before the break are now in the prompt.
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
    },
)
