"""The `vllm serve` of the guides' tests. tests/engines checks their flags against the real one."""

import argparse
import asyncio
import os

from aiohttp import web

from tests.sidecar.mocks.vllm import VllmMock


class StandaloneMock(VllmMock):
    """Adds adapters, and a hand-off whose partner is in another process."""

    def __init__(self, **options):
        super().__init__(**options)
        if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == "1":
            for verb in ("load", "unload"):
                self.routes[f"/v1/{verb}_lora_adapter"] = self.change_adapter

    async def change_adapter(self, request):
        adapter = {"id": (await request.json())["lora_name"], "parent": self.models[0]["id"]}
        self.models[1:] = [] if "unload" in request.path else [adapter]
        return web.Response()

    async def hand_off(self, request, body, prompts):
        if body.get("kv_transfer_params", {}).get("do_remote_prefill"):
            return len(prompts[0]), {}
        return await super().hand_off(request, body, prompts)


async def serve(flags):
    mock = StandaloneMock(
        models=[flags.served_model_name or flags.model],
        context=flags.max_model_len,
        dev_mode=os.environ.get("VLLM_SERVER_DEV_MODE") == "1",
    )
    mock.port = flags.port
    await mock.start()
    print("Application startup complete.", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--served-model-name")
    parser.add_argument("--max-model-len", type=int, default=32_768)
    asyncio.run(serve(parser.parse_known_args()[0]))
