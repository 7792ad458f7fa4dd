"""The model markups in which an answer can be continued.

A markup is the set of markers that a model family writes around its reasoning and tool calls. An
engine's parser removes them, and not every parser can start in mid-answer. A markup is listed here
only if `tests/engines/test_families.py` cuts its answers at every event on the real engines. Any
other answer is regenerated. To add a family, add it to that test and give it a row here.
"""

from typing import NamedTuple

#: The name of the tool in the conversation that is rendered to recognise a chat template.
PROBE_TOOL = "probe"


class Markup(NamedTuple):
    name: str
    #: Strings that all appear when the chat template renders a call of PROBE_TOOL.
    signature: tuple[str, ...] = ()
    #: What the model usually writes before and after its reasoning. Empty if that is not tested.
    reasoning: tuple[str, str] = ("", "")
    #: The marker that begins each tool call. Empty if tool calls are not tested.
    call: str = ""
    #: The marker that begins the whole list of calls, if there is one.
    call_list: str = ""


class Support(NamedTuple):
    """Which of one model's chats one engine can continue."""

    #: None if every interrupted chat must be regenerated.
    markup: Markup | None
    #: An explanation for operators.
    reason: str
    #: Whether chats that offer tools can be continued, and whether also between two tool calls.
    tools: bool = False
    between_calls: bool = False


_THINK = ("<think>\n", "\n</think>\n\n")

#: The template writes an answer as bare text, so text alone can be continued.
PLAIN = Markup("plain text")
QWEN3 = Markup("Qwen3", (f'<tool_call>\n{{"name": "{PROBE_TOOL}"',), _THINK, "<tool_call>")
QWEN_XML = Markup(
    "Qwen3.5 and Qwen3-Coder", (f"<tool_call>\n<function={PROBE_TOOL}>",), _THINK, "<tool_call>"
)
GLM = Markup("GLM", (f"<tool_call>{PROBE_TOOL}", "<arg_key>"), _THINK, "<tool_call>")
# DeepSeek's markers have full-width bars (U+FF5C), and U+2581 between their words.
DEEPSEEK_V31 = Markup(
    "DeepSeek V3.1",
    (f"begin\uff5c>{PROBE_TOOL}<\uff5ctool\u2581sep\uff5c>",),
    ("<think>", "</think>"),
    "<\uff5ctool\u2581call\u2581begin\uff5c>",
    "<\uff5ctool\u2581calls\u2581begin\uff5c>",
)
DEEPSEEK_R1 = Markup("DeepSeek R1", ("<\uff5cAssistant\uff5c>",), _THINK)
KIMI_K2 = Markup(
    "Kimi K2",
    ("<|im_assistant|>assistant<|im_middle|>",),
    ("<think>", "</think>"),
    "<|tool_call_begin|>",
    "<|tool_calls_section_begin|>",
)
MINIMAX_M2 = Markup(
    "MiniMax M2", ("<minimax:tool_call>",), _THINK, "<invoke name=", "<minimax:tool_call>"
)
LLAMA3 = Markup(
    "Llama 3", ("<|start_header_id|>", f'{{"name": "{PROBE_TOOL}", "parameters"'), call='{"name"'
)
MISTRAL = Markup("Mistral", (f"[TOOL_CALLS]{PROBE_TOOL}[ARGS]",), call="[TOOL_CALLS]")
GEMMA4 = Markup(
    "Gemma 4",
    (f"<|tool_call>call:{PROBE_TOOL}",),
    ("<|channel>thought\n", "<channel|>"),
    "<|tool_call>",
)
HARMONY = Markup(
    "gpt-oss",
    ("<|start|>assistant", "<|channel|>commentary", f"to=functions.{PROBE_TOOL}"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
    "to=functions.",
)

#: The first markup whose signature matches is the template's.
FAMILIES = (
    *(QWEN3, QWEN_XML, GLM, DEEPSEEK_V31, DEEPSEEK_R1, KIMI_K2),
    *(MINIMAX_M2, LLAMA3, MISTRAL, GEMMA4, HARMONY),
)
