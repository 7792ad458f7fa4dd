"""A generic OpenAI server, and the base of the other mocks."""

import asyncio
import itertools
import json
from dataclasses import dataclass

from aiohttp import web

from tests.sidecar.mocks import model

MODEL = "toy"
CONTEXT = 400


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


@dataclass
class Seen:
    path: str
    headers: object
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw)


def event(value):
    return b"data: %b\n\n" % json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


async def open_stream(request):
    stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await stream.prepare(request)
    return stream


async def forever():
    await asyncio.Event().wait()


def hang_up(request):
    request.transport.close()
    return web.Response()


class OpenAiMock:
    owner = "someone"
    holds_back = True
    completion_tokens = 16
    limit_keys = ("max_completion_tokens", "max_tokens")
    #: The request fields of its /openapi.json, with their defaults. None if it has no such route.
    schema = None

    def __init__(self, models=(MODEL,), context=CONTEXT, key=""):
        self.models = [{"id": name, "max_model_len": context} for name in models]
        self.context, self.key = context, key
        #: Every POST, and the paths of all requests.
        self.seen, self.paths = [], []
        #: Handlers by path. A test may replace them.
        self.routes = {
            "/health": self.health,
            "/v1/models": self.list_models,
            "/v1/chat/completions": self.generate,
            "/v1/completions": self.generate,
            "/v1/embeddings": self.embed,
        }
        if self.schema is not None:
            self.routes["/openapi.json"] = self.openapi
        #: The connection is cut once this many tokens of a stream have gone out.
        self.dies_after = None
        #: If set, it stands in for the seed, as on an engine that cannot repeat an answer.
        self.drift = 0
        self.beside_usage = {}
        self.running = self.aborted = 0
        self.port = 0
        self._numbers = itertools.count()

    async def start(self, socket_path=None, tls=None):
        server = web.Server(self._serve, handler_cancellation=True, request_factory=self._request)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        if socket_path:
            await web.UnixSite(self._runner, socket_path).start()
            self.url = f"unix:{socket_path}"
        else:
            await web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=tls).start()
            self.port = self._runner.addresses[0][1]
            self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        return self

    async def stop(self):
        if runner := self.__dict__.pop("_runner", None):
            await runner.cleanup()

    @property
    def generations(self):
        return [seen for seen in self.seen if seen.path.endswith("completions")]

    def on_generate(self, handler):
        self.routes["/v1/chat/completions"] = self.routes["/v1/completions"] = handler

    def refuse(self, status, message):
        async def handler(request):
            raise Refusal(status, message)

        self.on_generate(handler)

    @staticmethod
    def _request(*parts):
        return web.BaseRequest(*parts, asyncio.get_running_loop(), client_max_size=1 << 30)

    async def _serve(self, request):
        self.paths.append(request.path_qs)
        post = request.method == "POST"
        if post:
            self.seen.append(Seen(request.path, request.headers, await request.read()))
        self.running += post
        try:
            if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
                raise Refusal(401, "Unauthorized")
            if request.path not in self.routes:
                return web.json_response({"detail": "Not Found"}, status=404)
            if post and request.content_type != "application/json" and "audio" not in request.path:
                raise Refusal(400, "Only 'application/json' is allowed")
            return await self.routes[request.path](request)
        except Refusal as refusal:
            return self.error(refusal.status, refusal.message)
        except (asyncio.CancelledError, ConnectionError):
            self.aborted += post
            raise asyncio.CancelledError from None
        finally:
            self.running -= post

    def error(self, status, message):
        details = {"message": message, "type": "Error", "param": None, "code": status}
        return web.json_response({"error": details}, status=status)

    async def health(self, request):
        return web.Response()

    async def list_models(self, request):
        data = [entry | {"owned_by": self.owner} for entry in self.models]
        return web.json_response({"object": "list", "data": data})

    async def openapi(self, request):
        fields = {name: {"default": value} for name, value in self.schema.items()}
        content = {"application/json": {"schema": {"$ref": "#/components/schemas/Request"}}}
        route = {"post": {"requestBody": {"content": content}}}
        paths = dict.fromkeys(("/v1/chat/completions", "/v1/completions"), route)
        components = {"schemas": {"Request": {"properties": fields}}}
        return web.json_response({"paths": paths, "components": components})

    async def embed(self, request):
        inputs = (await request.json())["input"]
        data = [
            {"object": "embedding", "index": index, "embedding": [len(text) / 3, -0.1]}
            for index, text in enumerate([inputs] if isinstance(inputs, str) else inputs)
        ]
        usage = {"prompt_tokens": 2, "total_tokens": 2}
        return web.json_response({"object": "list", "data": data, "model": MODEL, "usage": usage})

    def leaves_open(self, body):
        return False

    def gives_ids(self, body):
        return False

    def sends_empty(self, body):
        """Whether a token without text gets a chunk, also if no one asks for its id."""
        return False

    def counts_each_choice(self, body):
        return False

    async def hand_off(self, request, body, prompts):
        """This engine's part of a hand-off. Returns the cached tokens, and fields to reply with."""
        return 0, {}

    def prompts(self, body):
        if "messages" in body:
            return [model.encode(model.render(body["messages"], self.leaves_open(body)))]
        prompt = body["prompt"]
        prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
        return [model.encode(each) if isinstance(each, str) else each for each in prompts]

    async def generate(self, request):
        body = await request.json()
        chat, prompts = "messages" in body, self.prompts(body)
        default = None if chat else self.completion_tokens
        limit = next((body[key] for key in self.limit_keys if key in body), default)
        self.validate(body, prompts, limit)
        cached, fields = await self.hand_off(request, body, prompts)
        stops = [stop] if isinstance(stop := body.get("stop") or [], str) else stop
        seed = body.get("seed") if body.get("temperature") else None  # It is greedy by default.
        choices = [
            self.deltas(tokens, limit, stops)
            for prompt in prompts
            for sample in range(body.get("n", 1))
            for tokens in [model.continuation(prompt, self.drift or (seed and seed + sample))]
        ]
        counts = sum(map(len, prompts)), sum(map(len, choices))
        usage = {"prompt_tokens": counts[0], "completion_tokens": counts[1]}
        usage |= {"total_tokens": sum(counts), "prompt_tokens_details": {"cached_tokens": cached}}
        head = {"id": f"{self.port}-{next(self._numbers)}", "created": self.port}
        head |= {"object": "chat.completion" if chat else "text_completion", "model": body["model"]}
        if body.get("stream"):
            return await self.stream(request, body, head, choices, usage)
        whole = []
        for index, deltas in enumerate(choices):
            text = "".join(text for text, _, _ in deltas)
            news = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
            whole.append({"index": index} | news | {"finish_reason": deltas[-1][2]})
            self.dress(body, whole[-1])
        return web.json_response(head | {"choices": whole, "usage": usage} | fields)

    def deltas(self, tokens, limit, stops):
        return list(model.deltas(tokens, limit, stops, self.holds_back))

    def dress(self, body, choice):
        """Add the engine's own fields to a choice of a plain answer."""

    def event(self, body, chunk):
        return event(chunk)

    def validate(self, body, prompts, limit):
        if body.get("model") not in [entry["id"] for entry in self.models]:
            raise Refusal(404, f"The model `{body.get('model')}` does not exist.")
        if body.get("stream_options") and not body.get("stream"):
            raise Refusal(400, "Stream options can only be defined when `stream=True`.")
        if limit is not None and max(1, body.get("min_tokens", 0)) > limit:
            raise Refusal(400, "max_tokens must be at least 1, and at least min_tokens")
        if max(map(len, prompts)) + (limit or 1) > self.context:
            raise Refusal(400, f"This model's maximum context length is {self.context} tokens.")

    async def stream(self, request, body, head, choices, usage):
        chat, ids = "messages" in body, self.gives_ids(body)
        head = head | {"object": "chat.completion.chunk"} if chat else head
        wants_usage = (body.get("stream_options") or {}).get("include_usage")
        stream = await open_stream(request)
        for index in range(len(choices) if chat else 0):
            role = {"index": index, "delta": {"role": "assistant", "content": ""}}
            extra = {"prompt_token_ids": self.prompts(body)[0]} if ids else {}
            chunk = head | {"choices": [role | {"finish_reason": None}]} | extra
            await stream.write(self.event(body, chunk))
        steps = itertools.zip_longest(*choices)
        tokens = [(index, delta) for step in steps for index, delta in enumerate(step) if delta]
        for sent, (index, (text, token, finish)) in enumerate(tokens):
            if sent == self.dies_after:
                return hang_up(request)
            if text or finish or ids or self.sends_empty(body):
                choice = {"index": index} | (
                    {"delta": {"content": text}} if chat else {"text": text}
                )
                choice |= {"finish_reason": finish} | ({"token_ids": [token]} if ids else {})
                await stream.write(self.event(body, head | {"choices": [choice]}))
            if finish and wants_usage and self.counts_each_choice(body):
                own = {"prompt_tokens": len(self.prompts(body)[index // body.get("n", 1)])}
                own |= {"completion_tokens": len(choices[index])}
                own |= {"total_tokens": sum(own.values())}
                await stream.write(event(head | {"choices": [], "usage": own}))
        if self.dies_after == len(tokens):
            return hang_up(request)
        if wants_usage and not self.counts_each_choice(body):
            await stream.write(event(head | {"choices": [], "usage": usage} | self.beside_usage))
        await stream.write(b"data: [DONE]\n\n")
        return stream
