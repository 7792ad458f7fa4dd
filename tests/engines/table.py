"""The requests that each engine is asked: directly, through Tokenplane, and with breaks."""

import pytest

from tests.engines.servers.vllm import say

USAGE = {"stream_options": {"include_usage": True}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "parameters": {
                "type": "object",
                "properties": {"city": {"enum": ["Oslo", "Rome"]}},
                "required": ["city"],
            },
        },
    }
]
SCHEMA = {"name": "place", "schema": TOOLS[0]["function"]["parameters"]}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def user(text):
    return [{"role": "user", "content": text}]


CHAT = {"messages": user("Count from one to ten."), "max_tokens": 8}
COUNTING = {"prompt": "1, 2, 3,", "max_tokens": 10}
CAPITAL = {"prompt": "The capital of France is", "max_tokens": 8}
#: For llama.cpp and Ollama.
SMALL = [
    CHAT,
    CHAT | {"stream": True},
    CHAT | USAGE | {"stream": True, "temperature": 0.9, "seed": 3},
    CAPITAL | {"stop": ["."]},
    CAPITAL | {"stream": True},
    CAPITAL | USAGE | {"stream": True},
]
AGENTS_TURN = [
    {"role": "system", "content": "You answer briefly."},
    {"role": "user", "content": [{"type": "text", "text": "How warm is Oslo?"}]},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
        ],
    },
    {"role": "tool", "tool_call_id": "c1", "content": "It is 3 degrees in Oslo."},
]


BOTH = {
    "chat": (CHAT),
    "chat with usage": (CHAT | USAGE | {"min_tokens": 6}),
    "newer limit": ({"messages": CHAT["messages"], "max_completion_tokens": 7} | USAGE),
    "ends with the assistant": (
        {"messages": [*user("Hi"), {"role": "assistant", "content": "Say a colour."}]}
        | {"max_tokens": 8}
        | USAGE
    ),
    "agent's turn": ({"messages": AGENTS_TURN, "tools": TOOLS, "max_tokens": 8} | USAGE),
    "logprobs": (CHAT | {"logprobs": True, "top_logprobs": 2}),
    "ignored field": (CHAT | {"store": False, "invented": [1]}),
    "completion": (COUNTING),
    "stop string": (COUNTING | USAGE | {"stop": ["5, 6"]}),
    "two prompts of ids": ({"prompt": [[33, 28, 216], [504, 3575]], "max_tokens": 5} | USAGE),
    "echo": (COUNTING | {"logprobs": 1, "max_tokens": 5, "echo": True}),
    "penalty": (COUNTING | {"frequency_penalty": 1.5}),
    "schema": (
        CHAT | {"max_tokens": 14, "response_format": {"type": "json_schema", "json_schema": SCHEMA}}
    ),
    "forced call": (CHAT | {"tools": TOOLS, "tool_choice": "required", "max_tokens": 30}),
}
VLLM = BOTH | {
    "characters of several tokens": ({"messages": user(say("é😀 or 🎉, then"))} | USAGE),
    "seeded samples": (CHAT | USAGE | {"n": 2, "temperature": 0.8, "seed": 7, "max_tokens": 6}),
    "own token ids": (COUNTING | {"return_token_ids": True, "max_tokens": 6}),
    "tool call": ({"messages": user(say(f"Let me see.{CALL}")), "tools": TOOLS} | USAGE),
    "reasoning": ({"messages": user(say("<think>Hm, so</think>It is 4."))} | THINKING),
    "empty reasoning": ({"messages": user(say("<think></think>It is 4."))} | THINKING),
    "hidden reasoning": (
        {
            "messages": user(say("<think>Hm, so</think>It is 4, I think.")),
            "include_reasoning": False,
        }
        | THINKING
        | USAGE
    ),
    "beams": (CHAT | {"use_beam_search": True, "n": 2, "max_tokens": 4}),
}
SGLANG = BOTH | {
    "prefilled": (
        {"messages": [*user("Count."), {"role": "assistant", "content": "One, two,"}]}
        | {"continue_final_message": True, "max_tokens": 8}
        | USAGE
    ),
    "stop pattern": (COUNTING | {"max_tokens": 20, "stop_regex": "4.*8"}),
}
REFUSED = {
    "too long": {"prompt": "a b " * 900},
    "bad temperature": CHAT | {"temperature": -0.5},
}
#: The facade refuses these itself, in its own words.
MALFORMED = [{"messages": []}, CHAT | {"ignore_eos": "perhaps"}]
VLLM_REFUSED = REFUSED | {"greedy samples": CHAT | {"n": 2}}
SGLANG_REFUSED = REFUSED | {"broken pattern": CHAT | {"stop_regex": "("}}


def cases(**tables):
    """Parameters for a test: each engine's fixture with each row of its table."""
    return [
        pytest.param(engine, row, id=f"{engine}, {name}")
        for engine, table in tables.items()
        for name, row in table.items()
    ]
