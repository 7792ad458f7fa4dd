"""The model families of the sweep: their markers, parsers, chat templates and scripted answers."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace

#: A sampled answer has one of these in its reasoning, and again in its text.
COLOURS = ("red", "blue", "green", "gold")
CITIES = ("Lyon", "Köln")
REASONING, TEXT, PREAMBLE = "Try COLOUR. Köln fits.", "The COLOUR one, by the sea.", "COLOUR: wait."
THINK = ("<think>", "</think>")


def arguments(city):
    return json.dumps({"city": city}, ensure_ascii=False)


@dataclass(frozen=True)
class Family:
    #: The reasoning parser and the tool parser of each engine.
    vllm: tuple[str, str]
    sglang: tuple[str, str]
    #: The markers that the maker's tokenizer has as special tokens, and as ordinary added tokens.
    special: str = "<|im_start|> <|im_end|>"
    added: str = "<think> </think> <tool_call> </tool_call>"
    eos: str = "<|im_end|>"
    #: What the template writes before and after a message.
    user: tuple[str, str] = ("<|im_start|>user\n", "<|im_end|>\n")
    assistant: tuple[str, str] = ("<|im_start|>assistant\n", "<|im_end|>\n")
    #: What the model writes before and after its reasoning, if it has any.
    thinking: tuple[str, str] | None = None
    #: Whether the generation prompt already opens the reasoning.
    opens_reasoning: bool = False
    #: Whether the template writes a message's reasoning.
    shows_reasoning: bool = True
    #: One call, from its name, its city and its number.
    call: Callable[[str, str, str], str] | None = None
    #: What stands between the text and the calls, before the calls, between them and after them.
    around_calls: tuple[str, str, str, str] = ("", "", "", "")
    cities: tuple[str, ...] = CITIES
    preamble: bool = True
    template_kwargs: dict = field(default_factory=dict)
    model_type: str = "llama"
    #: The markup that the sidecar should recognise. Empty if it must regenerate.
    markup: str = ""

    def scripts(self, case, colour):
        """The answers that the model may write. It prefers the first."""
        answer = {
            "text": TEXT,
            "json": json.dumps({"city": "COLOUR Köln"}, ensure_ascii=False),
            "quote": f"Write:{self._calls('')}" if self.call else "",
            "calls": self._calls(PREAMBLE if self.preamble else "") if self.call else "",
            "bare": self._calls("") if self.call else "",
        }[case]
        opening, closing = self.thinking or ("", "")
        reasoning = f"{'' if self.opens_reasoning else opening}{REASONING}{closing}"
        return [((reasoning if self.thinking else "") + answer).replace("COLOUR", colour)]

    def _calls(self, text):
        gap, before, between, after = self.around_calls
        calls = (self.call("look", city, str(n)) for n, city in enumerate(self.cities))
        return f"{text}{gap if text else ''}{before}{between.join(calls)}{after}"

    def template(self):
        """A small chat template in this family's markup."""
        opening, closing = self.thinking or ("", "")
        gap, before, between, after = self.around_calls
        call = self.call("@name@", "@value@", "@number@") if self.call else ""
        call = (
            _literal(call)
            .replace("@name@", '" ~ call.function.name ~ "')
            .replace("@value@", '" ~ (call.function.arguments.values() | join) ~ "')
            .replace("@number@", '" ~ loop.index0 ~ "')
        )
        user, assistant = map(_literal, self.user), map(_literal, self.assistant)
        user_open, user_close, assistant_open, assistant_close = *user, *assistant
        shows_reasoning = "true" if self.thinking and self.shows_reasoning else "false"
        return f"""
            {{%- if tools -%}}{{{{ {user_open} ~ (tools | tojson) ~ {user_close} }}}}{{%- endif -%}}
            {{%- for message in messages -%}}
              {{%- if message.role != "assistant" -%}}
                {{{{ {user_open} ~ message.content ~ {user_close} }}}}
              {{%- else -%}}
                {{{{ {assistant_open} }}}}
                {{%- if {shows_reasoning} and message.reasoning_content -%}}
                  {{{{ {_literal(opening)} ~ message.reasoning_content ~ {_literal(closing)} }}}}
                {{%- endif -%}}
                {{{{ message.content or "" }}}}
                {{%- for call in message.tool_calls or [] -%}}
                  {{{{ {_literal(gap)} if loop.first and message.content else "" }}}}
                  {{{{- {_literal(before)} if loop.first else {_literal(between)} -}}}}
                  {{{{ {call} ~ ({_literal(after)} if loop.last else "") }}}}
                {{%- endfor -%}}
                {{{{ {assistant_close} }}}}
              {{%- endif -%}}
            {{%- endfor -%}}
            {{%- if add_generation_prompt -%}}
              {{{{ {assistant_open} ~ {_literal(opening if self.opens_reasoning else "")} }}}}
            {{%- endif -%}}
        """.strip()


@dataclass(frozen=True)
class HarmonyFamily(Family):
    """gpt-oss writes its reasoning, its text and each call as a message of its own."""

    def scripts(self, case, colour):
        analysis = f"<|channel|>analysis<|message|>{REASONING}{_NEXT_MESSAGE}"
        call = "<|channel|>commentary to=functions.look <|constrain|>json<|message|>"
        call += f"{arguments(CITIES[1])}<|call|>"
        value = json.dumps({"city": "COLOUR Köln"}, ensure_ascii=False)
        answers = {
            "text": [f"<|channel|>final<|message|>{TEXT}"],
            "json": [f"<|channel|>final{x}<|message|>{value}" for x in (" <|constrain|>json", "")],
            "calls": [f"<|channel|>commentary<|message|>{PREAMBLE}{_NEXT_MESSAGE}{call}"],
            "bare": [call],
        }[case]
        return [(analysis + answer).replace("COLOUR", colour) for answer in answers]


def _literal(text):
    return json.dumps(text, ensure_ascii=False)


def _hermes(name, city, _):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments(city)}}}\n</tool_call>'


def _qwen_xml(name, city, _):
    parameter = f"<parameter=city>\n{city}\n</parameter>"
    return f"<tool_call>\n<function={name}>\n{parameter}\n</function>\n</tool_call>"


def _glm(separator):
    def call(name, city, _):
        parts = (f"<tool_call>{name}", "<arg_key>city</arg_key>", f"<arg_value>{city}</arg_value>")
        return separator.join((*parts, "</tool_call>"))

    return call


def _deepseek_tokens(text):
    """DeepSeek's markers have full-width bars, and a block character for each space."""
    return text.replace("|", "\uff5c").replace("_", "\u2581")


_NEXT_MESSAGE = "<|end|><|start|>assistant"
_QWEN_THINKING = ("<think>\n", "\n</think>\n\n")
_GLM = {
    "special": "[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
    "added": f"{Family.added} <arg_key> </arg_key> <arg_value> </arg_value>",
    "eos": "<|user|>",
    "user": ("<|user|>", ""),
    "assistant": ("<|assistant|>", ""),
    "markup": "GLM",
}
_DEEPSEEK = {
    "special": _deepseek_tokens("<|begin_of_sentence|> <|end_of_sentence|>"),
    "added": _deepseek_tokens(
        "<think> </think> <|User|> <|Assistant|> <|tool_calls_begin|> <|tool_calls_end|> "
        "<|tool_call_begin|> <|tool_call_end|> <|tool_sep|> <|tool_output_begin|> "
        "<|tool_output_end|>"
    ),
    "eos": _deepseek_tokens("<|end_of_sentence|>"),
    "user": (_deepseek_tokens("<|User|>"), ""),
    "assistant": (_deepseek_tokens("<|Assistant|>"), _deepseek_tokens("<|end_of_sentence|>")),
    "opens_reasoning": True,
}

FAMILIES = {
    "qwen3": Family(
        ("qwen3", "hermes"),
        ("qwen3", "qwen"),
        thinking=_QWEN_THINKING,
        call=_hermes,
        around_calls=("\n", "", "\n", ""),
        markup="Qwen3",
    ),
    "qwen35": Family(
        ("qwen3", "qwen3_coder"),
        ("qwen3", "qwen3_coder"),
        thinking=_QWEN_THINKING,
        opens_reasoning=True,
        call=_qwen_xml,
        around_calls=("\n\n", "", "\n", ""),
        markup="Qwen3.5 and Qwen3-Coder",
    ),
    "qwen3_coder": Family(
        ("", "qwen3_coder"),
        ("", "qwen3_coder"),
        call=_qwen_xml,
        around_calls=("\n\n", "", "\n", ""),
        markup="Qwen3.5 and Qwen3-Coder",
    ),
    "glm46": Family(
        ("glm45", "glm45"),
        ("glm45", "glm"),
        thinking=("\n<think>", "</think>\n"),
        call=_glm("\n"),
        around_calls=("\n", "", "\n", ""),
        **_GLM,
    ),
    "glm47": Family(
        ("glm45", "glm47"),
        ("glm45", "glm47"),
        thinking=THINK,
        opens_reasoning=True,
        call=_glm(""),
        **_GLM,
    ),
    "deepseek_r1": Family(
        ("deepseek_r1", ""),
        ("deepseek-r1", ""),
        thinking=_QWEN_THINKING,
        shows_reasoning=False,
        template_kwargs={"enable_thinking": True},
        markup="DeepSeek R1",
        **_DEEPSEEK,
    ),
    "deepseek_v31": Family(
        ("deepseek_v3", "deepseek_v31"),
        ("deepseek-v3", "deepseekv31"),
        thinking=THINK,
        shows_reasoning=False,
        call=lambda name, city, _: _deepseek_tokens("<|tool_call_begin|>{}<|tool_sep|>{}").format(
            name, arguments(city) + _deepseek_tokens("<|tool_call_end|>")
        ),
        around_calls=tuple(
            map(_deepseek_tokens, ("", "<|tool_calls_begin|>", "", "<|tool_calls_end|>"))
        ),
        template_kwargs={"thinking": True},
        markup="DeepSeek V3.1",
        **_DEEPSEEK,
    ),
    "kimi_k2": Family(
        ("kimi_k2", "kimi_k2"),
        ("kimi_k2", "kimi_k2"),
        special="<|im_system|> <|im_user|> <|im_assistant|> <|im_middle|> <|im_end|>",
        added="<think> </think> <|tool_calls_section_begin|> <|tool_calls_section_end|> "
        "<|tool_call_begin|> <|tool_call_end|> <|tool_call_argument_begin|>",
        user=("<|im_user|>user<|im_middle|>", "<|im_end|>"),
        assistant=("<|im_assistant|>assistant<|im_middle|>", "<|im_end|>"),
        thinking=THINK,
        call=lambda name, city, number: (
            f"<|tool_call_begin|>functions.{name}:{number}"
            f"<|tool_call_argument_begin|>{arguments(city)}<|tool_call_end|>"
        ),
        around_calls=("", "<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
        markup="Kimi K2",
    ),
    "minimax": Family(
        ("minimax_m2", "minimax_m2"),
        ("minimax", "minimax-m2"),
        special="]~!b[ ]~b] [e~[",
        added="<think> </think> <minimax:tool_call> </minimax:tool_call>",
        eos="[e~[",
        user=("]~b]user\n", "[e~[\n"),
        assistant=("]~b]ai\n", "[e~[\n"),
        thinking=_QWEN_THINKING,
        opens_reasoning=True,
        call=lambda name, city, _: (
            f'<invoke name="{name}">\n<parameter name="city">{city}</parameter>\n</invoke>\n'
        ),
        around_calls=("\n", "<minimax:tool_call>\n", "", "</minimax:tool_call>"),
        markup="MiniMax M2",
    ),
    "llama3": Family(
        ("", "llama3_json"),
        ("", "llama3"),
        special="<|begin_of_text|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> "
        "<|python_tag|>",
        added="",
        eos="<|eot_id|>",
        user=("<|start_header_id|>user<|end_header_id|>\n\n", "<|eot_id|>"),
        assistant=("<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"),
        call=lambda name, city, _: f'{{"name": "{name}", "parameters": {arguments(city)}}}',
        cities=CITIES[1:],
        preamble=False,
        markup="Llama 3",
    ),
    "mistral": Family(
        ("", "mistral"),
        ("mistral", "mistral"),
        special="<s> </s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] "
        "[/AVAILABLE_TOOLS] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]",
        added="",
        eos="</s>",
        user=("[INST]", "[/INST]"),
        assistant=("", "</s>"),
        call=lambda name, city, _: f"[TOOL_CALLS]{name}[ARGS]{arguments(city)}",
        markup="Mistral",
    ),
    "gemma4": Family(
        ("gemma4", "gemma4"),
        ("gemma4", "gemma4"),
        special="<bos> <|turn> <turn|> <|channel> <channel|> <|think|> <|tool> <tool|> "
        '<|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>',
        added="",
        eos="<turn|>",
        user=("<|turn>user\n", "<turn|>\n"),
        assistant=("<|turn>model\n", "<turn|>\n"),
        thinking=("<|channel>thought\n", "\n<channel|>"),
        shows_reasoning=False,
        call=lambda name, city, _: f'<|tool_call>call:{name}{{city:<|"|>{city}<|"|>}}<tool_call|>',
        template_kwargs={"enable_thinking": True},
        markup="Gemma 4",
    ),
    "gpt_oss": HarmonyFamily(
        ("openai_gptoss", "openai"),
        ("gpt-oss", "gpt-oss"),
        special="<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|return|> <|call|>",
        added="",
        eos="<|return|>",
        user=("<|start|>user<|message|>", "<|end|>"),
        assistant=("<|start|>assistant", "<|end|>"),
        thinking=("", ""),
        shows_reasoning=False,
        call=lambda name, city, _: (
            f" to=functions.{name}<|channel|>commentary json<|message|>{arguments(city)}<|call|>"
        ),
        cities=CITIES[1:],
        model_type="gpt_oss",
        markup="gpt-oss",
    ),
    # No model writes this markup. Its parsers are in `made_up.py`.
    "made_up": Family(
        ("made_up", ""),
        ("made_up", ""),
        added="<ponder> </ponder>",
        thinking=("<ponder>", "</ponder>"),
    ),
}
FAMILIES |= {
    "minimax_append_think": replace(
        FAMILIES["minimax"],
        vllm=("minimax_m2_append_think", "minimax_m2"),
        sglang=("minimax-append-think", "minimax-m2"),
    ),
    "deepseek_r1_unparsed": replace(FAMILIES["deepseek_r1"], vllm=("", ""), sglang=("", "")),
    # The markup is a known one, but the parser is not.
    "made_up_parser": replace(
        FAMILIES["qwen3"], vllm=("made_up", ""), sglang=("made_up", ""), call=None, markup=""
    ),
    # Its template does not show the markup, so the model looks like one that only writes text.
    "made_up_hidden": replace(FAMILIES["made_up"], shows_reasoning=False),
}
