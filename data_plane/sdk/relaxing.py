"""Retries a rejected attempt without the parts that its request marks as optional.

Only the engine knows how many tokens a prompt has, and whether its model accepts images. Coding
agents assume a large context and vision, and would get the same error on every later turn.

- `Request.clamp_max_tokens`: if prompt plus output limit exceed the context, the context would end
  the answer before the limit does, so the limit is dropped. If the request is still rejected, the
  prompt itself is too long.
- `Request.omit_unsupported_images`: each image is replaced by a note to the model.
"""

from data_plane.codec.messages import type_messages
from data_plane.contract.failure import Failure
from data_plane.contract.images import refuses_images
from data_plane.runtime.large import off_loop_if_large
from data_plane.sdk.attempt import Attempt
from data_plane.sdk.engine import Engine
from tokenplane.v1.error_pb2 import REASON_CONTEXT_EXCEEDED, REASON_INVALID_REQUEST
from tokenplane.v1.request_pb2 import ContentPart, Request

IMAGE_NOTE = "[An image was attached, but this model cannot see images.]"


async def generate_or_relax(engine: Engine, attempt: Attempt) -> None:
    """Each relaxation clears the field that allows it, so the loop runs at most three times."""
    while True:
        try:
            return await engine.generate(attempt)
        except Failure as failure:
            if not can_relax(attempt, failure):
                raise
            if failure.reason == REASON_CONTEXT_EXCEEDED:
                attempt.sampling.ClearField("max_tokens")
                attempt.sampling.ClearField("max_completion_tokens")
            else:
                await off_loop_if_large(attempt.size, _omit_images, attempt.request)


def can_relax(attempt: Attempt, failure: Failure) -> bool:
    request = attempt.request
    if attempt.answered or not request.HasField("chat"):
        return False
    if failure.reason == REASON_CONTEXT_EXCEEDED:
        return request.clamp_max_tokens and attempt.max_tokens is not None
    is_refusal = failure.reason == REASON_INVALID_REQUEST
    return is_refusal and request.omit_unsupported_images and refuses_images(failure.message)


def _omit_images(request: Request) -> None:
    request.omit_unsupported_images = False
    if request.HasField("json_messages"):
        type_messages(request)
    for message in request.chat.messages:
        for part in message.parts:
            if part.type == "image_url":
                part.CopyFrom(ContentPart(type="text", text=IMAGE_NOTE))
