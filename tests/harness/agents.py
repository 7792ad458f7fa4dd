"""Asking over each of the agents' three APIs with its official SDK, which checks every event."""

import json
from typing import NamedTuple

import anthropic
import openai

APIS = ("chat", "responses", "messages")
ERRORS = (openai.APIError, anthropic.APIError)
# These differ between any two answers, or with what the engine has cached.
_FLEETING = {"id", "call_id", "created", "created_at", "completed_at", "system_fingerprint"}
_FLEETING |= {"prompt_tokens_details", "input_tokens_details", "timings"}


class Answer(NamedTuple):
    """What an answer says, whatever its API, and the SDK's final object."""

    reasoning: str
    text: str
    calls: list
    final: dict

    @property
    def said(self):
        return self.reasoning.strip(), self.text.strip(), self.calls


class Agents:
    def __init__(self, url, key="key", model="default"):
        options = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, **options)
        self.model = model

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.openai.close()
        await self.anthropic.close()

    async def ask(self, api, prompt, tools=(), force=False, schema=None, headers=None, **extra):
        """Stream an answer. `tools` are in chat's form. It is greedy unless `extra` says."""
        shared = {"model": self.model, "extra_headers": headers}
        shared["extra_body"] = {"temperature": 0} | extra
        functions = [tool["function"] for tool in tools]
        return await getattr(self, f"_{api}")(prompt, functions, force, schema, shared)

    async def _chat(self, prompt, functions, force, schema, asked):
        asked["extra_body"] |= _given(
            tools=[{"type": "function", "function": each} for each in functions],
            tool_choice=force and "required",
            response_format=schema
            and {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}},
        )
        messages, options = [{"role": "user", "content": prompt}], {"include_usage": True}
        async with self.openai.chat.completions.stream(
            messages=messages, stream_options=options, **asked
        ) as stream:
            final = await stream.get_final_completion()
        [choice], usage = final.choices, final.usage
        message = choice.message.to_dict()
        reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
        made = choice.message.tool_calls or ()
        assert len({call.id for call in made}) == len(made)
        calls = [(x.function.name, json.loads(x.function.arguments)) for x in made]
        counts = usage.prompt_tokens, usage.completion_tokens, _steady(usage.to_dict())
        whole = {"message": _steady(message), "finish": choice.finish_reason, "usage": counts}
        return Answer(reasoning, choice.message.content or "", calls, whole)

    async def _responses(self, prompt, functions, force, schema, asked):
        asked["extra_body"] |= _given(
            tools=[{"type": "function"} | each for each in functions],
            tool_choice=force and "required",
            text=schema and {"format": {"type": "json_schema", "name": "it", "schema": schema}},
        )
        async with self.openai.responses.stream(input=prompt, **asked) as stream:
            numbers = [event.sequence_number async for event in stream]
            final = await stream.get_final_response()
        assert numbers == list(range(len(numbers)))
        reasoning = "".join(x.content[0].text for x in final.output if x.type == "reasoning")
        made = [item for item in final.output if item.type == "function_call"]
        calls = [(call.name, json.loads(call.arguments)) for call in made]
        return Answer(reasoning, final.output_text, calls, _steady(final.to_dict(warnings=False)))

    async def _messages(self, prompt, functions, force, schema, asked):
        asked["extra_body"] |= _given(
            tools=[{"name": x["name"], "input_schema": x["parameters"]} for x in functions],
            tool_choice=force and {"type": "any"},
            output_config=schema and {"format": {"type": "json_schema", "schema": schema}},
        )
        messages = [{"role": "user", "content": prompt}]
        async with self.anthropic.messages.stream(
            messages=messages, max_tokens=200, **asked
        ) as stream:
            final = await stream.get_final_message()
        whole = _steady(final.to_dict(warnings=False))
        whole["usage"]["input_tokens"] += whole["usage"].pop("cache_read_input_tokens")
        reasoning = "".join(x.thinking for x in final.content if x.type == "thinking")
        text = "".join(x.text for x in final.content if x.type == "text")
        calls = [(x.name, x.input) for x in final.content if x.type == "tool_use"]
        return Answer(reasoning, text, calls, whole)


def _given(**fields):
    return {key: value for key, value in fields.items() if value}


def _steady(value):
    if isinstance(value, dict):
        return {k: _steady(v) for k, v in value.items() if k not in _FLEETING and v is not None}
    return [_steady(item) for item in value] if isinstance(value, list) else value
