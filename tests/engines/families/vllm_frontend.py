"""vLLM's own server, renderer, detokenizer and parsers, in front of a scripted engine core."""

import asyncio
import sys
from types import SimpleNamespace

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.entrypoints.launchers.api_server.entry import main
from vllm.reasoning import ReasoningParser, ReasoningParserManager
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.core_client import EngineCoreClient

from tests.engines.families.catalog import FAMILIES
from tests.engines.families.forking import serve_requests
from tests.engines.families.made_up import MadeUpParser
from tests.engines.families.model_folder import CONTEXT
from tests.engines.families.token_source import TokenSource

_FINISHES = {"stop": FinishReason.STOP, "length": FinishReason.LENGTH, None: None}


class ScriptedCore:
    engine_ranks_managed = (0,)

    def __init__(self, source):
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)
        self._source, self._outputs, self._tasks = source, asyncio.Queue(), {}

    async def get_supported_tasks_async(self):
        return ("generate",)

    async def get_output_async(self):
        return await self._outputs.get()

    async def add_request_async(self, request):
        self._tasks[request.request_id] = asyncio.create_task(self._generate(request))

    async def abort_requests_async(self, request_ids):
        for request_id in request_ids:
            if task := self._tasks.pop(request_id, None):
                task.cancel()

    def get_kv_event_sources(self):
        return {}

    def __getattr__(self, name):
        if name.endswith("_async"):
            return lambda *_, **__: asyncio.sleep(0)
        return lambda *_, **__: None

    async def _generate(self, request):
        params = request.sampling_params
        stop_ids = params.stop_token_ids or ()
        for ids, finish in self._source.steps(
            request.prompt_token_ids, params.temperature, params.seed, stop_ids, params.max_tokens
        ):
            # vLLM joins the steps that its frontend has not read yet.
            for _ in range(12):
                await asyncio.sleep(0)
            output = EngineCoreOutput(request.request_id, ids, finish_reason=_FINISHES[finish])
            output.stop_reason = ids[-1] if finish and ids[-1] in stop_ids else None
            self._outputs.put_nowait(EngineCoreOutputs(outputs=[output]))


class MadeUpReasoningParser(ReasoningParser):
    family = None

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._parser = MadeUpParser(self.family)

    def is_reasoning_end(self, input_ids):
        return False

    def extract_content_ids(self, input_ids):
        return input_ids

    def extract_reasoning(self, model_output, request):
        return MadeUpParser(self.family).feed(model_output)

    def extract_reasoning_streaming(self, previous_text, current_text, delta_text, *_, **__):
        parts = zip(("reasoning", "content"), self._parser.feed(delta_text), strict=True)
        return DeltaMessage(**{key: part for key, part in parts if part})


def serve(name, folder, port):
    family = MadeUpReasoningParser.family = FAMILIES[name]
    ReasoningParserManager.register_module("made_up", module=MadeUpReasoningParser)
    EngineCoreClient.make_async_mp_client = lambda renderer, **_: ScriptedCore(
        TokenSource(family, renderer.get_tokenizer())
    )
    reasoning_parser, tool_parser = family.vllm
    sys.argv[1:] = [
        *("--model", folder, "--served-model-name", name, "--host", "127.0.0.1", "--port", port),
        *("--dtype", "bfloat16", "--enforce-eager", "--max-model-len", str(CONTEXT)),
        *("--disable-log-stats", "--disable-uvicorn-access-log"),
        *(("--reasoning-parser", reasoning_parser) if reasoning_parser else ()),
        *(("--enable-auto-tool-choice", "--tool-call-parser", tool_parser) if tool_parser else ()),
    ]
    main()


if __name__ == "__main__":
    serve_requests("vllm", serve)
