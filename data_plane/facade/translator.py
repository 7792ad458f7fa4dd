"""Decides whether a Responses or Messages request is translated into chat or relayed.

With `--agent-apis auto` a request is translated, except in two cases:

- It has a field that chat cannot express.
- It is a response to be stored, and its model's engines store responses themselves. Every
  replica can reach their copy, even without a shared store.
"""

import asyncio
import contextlib
import time

from data_plane.access.keys import Access
from data_plane.apis.api import Headers
from data_plane.apis.documents.attachments import attachments_in
from data_plane.apis.documents.reader import DocumentReader
from data_plane.apis.responses import codex
from data_plane.apis.translation.api import TranslatedApi, Translation
from data_plane.apis.translation.reading import Untranslatable
from data_plane.codec.checkpoints import Body
from data_plane.codec.jsontext import Object, load_object
from data_plane.contract.failure import Failure
from data_plane.contract.inference import Inference
from data_plane.contract.responses import no_such_response
from data_plane.facade.models import find_model
from data_plane.runtime.budget import Charge
from data_plane.runtime.large import off_loop_if_large
from tokenplane.v1.error_pb2 import REASON_UNAVAILABLE
from tokenplane.v1.profile_pb2 import Model
from tokenplane.v1.response_pb2 import StoredResponse

_STORED_COPIES = 6
# Kept low, because a stored response comes with its whole conversation.
_PARALLEL_READS = 8
_MODELS_SECONDS, _SETTLING_SECONDS, _POLL_SECONDS = 1.0, 30.0, 0.1


class Translator:
    def __init__(self, inference: Inference, access: Access, mode: str) -> None:
        self._inference, self._access, self._mode = inference, access, mode
        self._documents = DocumentReader()
        self._models: list[Model] = []
        self._listed_at, self._settled_at = 0.0, time.monotonic() + _SETTLING_SECONDS

    async def read(
        self, api: TranslatedApi, body: Body, headers: Headers, key: str, charge: Charge
    ) -> tuple[Translation, int]:
        """Return the translation, and its size including stored history. Raises Failure."""
        if self._mode == "relay":
            return await _relayed(api, body, headers, "--agent-apis"), len(body.whole)
        value = await off_loop_if_large(body.unread, body.parse)
        translation, size = await self._choose(api, body, value, headers, key, charge)
        if translation.request.stream and (kind := codex.request_kind(headers)):
            await self._refresh_models()
            compacts = kind == "turn" and await _can_compact(body, value)
            writer = codex.CodexWriter(translation.writer, compacts, self._context_of)
            translation = translation._replace(writer=writer)
        return translation, size

    async def _choose(
        self,
        api: TranslatedApi,
        body: Body,
        value: Object,
        headers: Headers,
        key: str,
        charge: Charge,
    ) -> tuple[Translation, int]:
        previous_id = api.previous_id(value)
        previous, if_missing = (
            await self._previous(key, previous_id) if previous_id else (None, None)
        )
        referenced_ids = await off_loop_if_large(body.unread, api.referenced_ids, value)
        referenced = await self._referenced(key, referenced_ids, charge)
        may_relay = self._mode == "auto" and previous is None and not referenced
        if (
            may_relay
            and (previous_id or api.stores(value))
            and await self._engines_store(value.get("model"))
        ):
            return await _relayed(api, body, headers, "store"), len(body.whole)
        if if_missing:
            raise if_missing
        attachments = await off_loop_if_large(body.unread, attachments_in, value)
        if previous or referenced_ids or attachments:
            body.checkpoint.cancel()
        added = previous.ByteSize() if previous else 0
        added += await self._documents.inline(attachments, key)
        charge.resize(charge.size + _STORED_COPIES * added)
        added += sum(map(len, referenced))
        size, unread = len(body.whole) + added, body.unread + added
        if referenced_ids:
            value = await off_loop_if_large(unread, api.resolve, value, referenced)
        arguments = value, previous, self._access.cipher(key), body.checkpoint
        try:
            return await off_loop_if_large(unread, api.translate, *arguments), size
        except Untranslatable as field:
            if previous is not None or referenced:
                raise field.failure("and no engine has the earlier responses") from None
            if not may_relay:
                raise field.failure("and --agent-apis is translate") from None
            lacking = field.failure(f"and the model's engines do not serve {api.path} themselves")
            return await _relayed(api, body, headers, field.name, lacking), size

    async def _previous(self, key: str, id: str) -> tuple[StoredResponse | None, Failure | None]:
        """Return the response, or else the error to raise unless an engine may have it."""
        try:
            found = await self._inference.responses.get(key, id)
        except Failure as failure:
            if failure.reason != REASON_UNAVAILABLE:
                raise
            return None, failure
        if found is None:
            return None, no_such_response(id, "previous_response_id")
        if not found.response_json:
            raise Failure.invalid("the previous response is still running", "previous_response_id")
        return found, None

    async def _referenced(self, key: str, ids: list[str], charge: Charge) -> list[bytes]:
        """Return the JSON of the referenced responses that exist."""
        responses = []
        for start in range(0, len(ids), _PARALLEL_READS):
            batch = ids[start : start + _PARALLEL_READS]
            reads = (self._inference.responses.get(key, id) for id in batch)
            for found in await asyncio.gather(*reads):
                if found and found.response_json:
                    responses.append(found.response_json)
                    charge.resize(charge.size + _STORED_COPIES * len(responses[-1]))
        return responses

    async def _engines_store(self, name: object) -> bool:
        """Whether the model's engines store responses.

        An unlisted name may resolve to any model.
        """
        await self._refresh_models()
        named = find_model(self._models, name) if isinstance(name, str) else None
        return not all(model.stores_no_responses for model in ([named] if named else self._models))

    def _context_of(self, name: str) -> int:
        return model.context_limit if (model := find_model(self._models, name)) else 0

    async def _refresh_models(self) -> None:
        """Refresh the cached model list. Just after startup, wait for the engines to reattach."""
        if self._models and time.monotonic() - self._listed_at <= _MODELS_SECONDS:
            return
        self._listed_at = time.monotonic()
        while True:
            with contextlib.suppress(Failure):  # The request itself will queue or fail.
                self._models = await self._inference.models() or self._models
            if self._models or time.monotonic() > self._settled_at:
                return
            await asyncio.sleep(_POLL_SECONDS)


async def _can_compact(body: Body, value: Object) -> bool:
    if (can := codex.can_compact(value)) is None:
        can = codex.can_compact(await off_loop_if_large(len(body.whole), load_object, body.whole))
    return bool(can)


async def _relayed(
    api: TranslatedApi,
    body: Body,
    headers: Headers,
    cause: str,
    if_unsupported: Failure | None = None,
) -> Translation:
    request = await off_loop_if_large(len(body.whole), api.read, body.whole, headers)
    request.relay_cause, writer = cause, api.writer(request)
    writer.if_unsupported = if_unsupported
    return Translation(request, writer)
