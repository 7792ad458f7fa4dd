"""SGLang's own server, templates and parsers, without its scheduler and detokenizer processes."""

import asyncio
import functools
import uuid

from sglang.srt.entrypoints import engine, http_server
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.parser import reasoning_parser
from sglang.srt.server_args import prepare_server_args

from tests.engines.families.catalog import FAMILIES
from tests.engines.families.forking import serve_requests
from tests.engines.families.made_up import MadeUpParser
from tests.engines.families.model_folder import CONTEXT
from tests.engines.families.token_source import TokenSource


class MadeUpDetector(reasoning_parser.BaseReasoningFormatDetector):
    family = None

    def __init__(self, **_):
        super().__init__(*map(str.strip, self.family.thinking))
        self._parser = MadeUpParser(self.family)

    def parse_streaming_increment(self, new_text):
        reasoning, text = self._parser.feed(new_text)
        return reasoning_parser.StreamingParseResult(text, reasoning)


async def generate(source_for, manager, request, _=None):
    tokenizer, params, request_id = manager.tokenizer, request.sampling_params, uuid.uuid4().hex
    prompt, written = request.input_ids or tokenizer.encode(request.text), []
    for ids, finish in source_for(tokenizer).steps(
        prompt,
        params["temperature"],
        params.get("sampling_seed"),
        params.get("stop_token_ids") or (),
        params.get("max_new_tokens") or CONTEXT,
    ):
        await asyncio.sleep(0)
        written = [*written, *ids]
        # The detokenizer drops the stop token, but keeps the one that ends a gpt-oss call.
        drops_last = finish == "stop" and tokenizer.decode(ids[-1:]) != "<|call|>"
        shown = written[:-1] if drops_last else written
        text = tokenizer.decode(shown, skip_special_tokens=params["skip_special_tokens"])
        reason = {"stop": {"matched": ids[-1]}, "length": {"length": len(written)}}.get(finish)
        meta_info = {
            "id": request_id,
            "finish_reason": reason and {"type": finish} | reason,
            "prompt_tokens": len(prompt),
            "completion_tokens": len(written),
            "cached_tokens": 0,
            "reasoning_tokens": 0,
            "weight_version": "default",
        }
        if request.stream or finish:
            text = text if finish else text.rstrip("\ufffd")
            yield {"text": text, "output_ids": written, "index": 0, "meta_info": meta_info}


def _skip_other_processes():
    limits = {"max_req_len": CONTEXT - 1, "max_req_input_len": CONTEXT - 6}
    started = engine.SchedulerInitResult([{"max_total_num_tokens": 100_000} | limits])
    engine.Engine._launch_scheduler_processes = lambda *_, **__: (started, [])
    engine.Engine._launch_detokenizer_subprocesses = lambda *_, **__: ([], [])
    engine.Engine._set_startup_time = TokenizerManager.abort_request = lambda *_, **__: None
    TokenizerManager.get_internal_state = lambda _: asyncio.sleep(0, [{}])


def _set_model_type(name):
    """SGLang keeps special tokens for these two families, which it knows by their config.json."""
    initialise = OpenAIServingChat.__init__

    def initialise_as_family(serving, *args, **kwargs):
        initialise(serving, *args, **kwargs)
        serving.is_gpt_oss, serving.is_gemma4 = name == "gpt_oss", name == "gemma4"

    OpenAIServingChat.__init__ = initialise_as_family


def serve(name, folder, port):
    family = MadeUpDetector.family = FAMILIES[name]
    _skip_other_processes()
    _set_model_type(name)
    reasoning_parser.ReasoningParser.DetectorMap["made_up"] = MadeUpDetector
    source_for = functools.cache(functools.partial(TokenSource, family))
    TokenizerManager.generate_request = functools.partialmethod(
        lambda manager, *args: generate(source_for, manager, *args)
    )
    reasoning, tools = family.sglang
    flags = [
        *("--model-path", folder, "--served-model-name", name, "--host", "127.0.0.1"),
        *("--port", port, "--device", "cpu", "--dtype", "float32", "--skip-server-warmup"),
        *("--attention-backend", "torch_native", "--sampling-backend", "pytorch"),
        *("--context-length", str(CONTEXT), "--log-level-http", "warning"),
        *(("--reasoning-parser", reasoning) if reasoning else ()),
        *(("--tool-call-parser", tools) if tools else ()),
    ]
    http_server.launch_server(prepare_server_args(flags))


if __name__ == "__main__":
    serve_requests("sglang", serve)
