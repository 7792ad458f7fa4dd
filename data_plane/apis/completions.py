"""OpenAI's Completions API."""

from data_plane.apis.api import Headers
from data_plane.apis.generation import GenerationApi
from data_plane.codec.jsontext import Object
from data_plane.codec.large_requests import decode_any_size
from tokenplane.v1.request_pb2 import Request


class Completions(GenerationApi):
    path = "/v1/completions"
    kind = "completion"
    whole_object = chunk_object = "text_completion"
    summary = "Complete"

    def example(self, question: str) -> Object:
        return {"prompt": f"{question} It is", "max_tokens": 16}

    def read(self, body: bytes, headers: Headers) -> Request:
        return decode_any_size("completion", body)

    def whole_choice(self, bare: Object) -> Object:
        return {"index": 0, "text": "", "logprobs": None, "finish_reason": None} | bare

    def chunk_choice(self, bare: Object, is_first: bool) -> Object:
        return self.whole_choice(bare)

    def put_text(self, choice: Object, kind: int, text: str) -> None:
        choice["text"] = text
