"""OpenAI's Chat Completions API."""

from data_plane.apis.api import Headers
from data_plane.apis.generation import GenerationApi
from data_plane.codec.checkpoints import Body, Layout
from data_plane.codec.jsontext import Object
from data_plane.codec.large_requests import decode_any_size
from data_plane.codec.limits import MAX_JSON_BYTES
from data_plane.codec.outputs import REASONING_KEYS
from data_plane.codec.requests import decode_chat
from data_plane.contract.deltas import REASONING, TEXT
from tokenplane.v1.request_pb2 import Request


class Chat(GenerationApi):
    path = "/v1/chat/completions"
    kind = "chat"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    summary = "Chat"
    layout = Layout("messages", "tools")

    def example(self, question: str) -> Object:
        messages = [{"role": "user", "content": question}]
        return {"messages": messages, "max_tokens": 32, "stream": False}

    def read(self, body: bytes, headers: Headers) -> Request:
        return self.read_from_checkpoint(Body(body), headers)

    def read_from_checkpoint(self, body: Body, headers: Headers) -> Request:
        is_large = len(body.whole) > MAX_JSON_BYTES
        return decode_any_size("chat", body.whole) if is_large else decode_chat(body)

    def whole_choice(self, bare: Object) -> Object:
        message = bare.get("message") or {}
        content = None if "tool_calls" in message else ""
        bare["message"] = {"role": "assistant", "content": content} | message
        return {"index": 0, "message": None, "logprobs": None, "finish_reason": None} | bare

    def chunk_choice(self, bare: Object, is_first: bool) -> Object:
        choice = {"index": 0, "delta": {}, "logprobs": None, "finish_reason": None, **bare}
        if is_first:
            choice["delta"] = {"role": "assistant"} | choice["delta"]
        return choice

    def put_text(self, choice: Object, kind: int, text: str) -> None:
        delta = choice["delta"] = choice.get("delta") or {}
        if kind == TEXT:
            delta["content"] = text
        elif kind == REASONING:
            delta |= {key: text for key in REASONING_KEYS if delta.get(key)}
        else:
            delta["tool_calls"][0]["function"]["arguments"] = text
