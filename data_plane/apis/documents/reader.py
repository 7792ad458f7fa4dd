"""Extracts the text of attachments, within limits on size, time and concurrency.

A client sends the same document again on every turn. The text depends only on the file, and the
result is cached, failures included, so the prompt keeps its prefix and a file is parsed once.
"""

import asyncio
import base64
import contextlib
import hashlib
import logging
import os
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from data_plane.apis.documents import pdf_worker
from data_plane.apis.documents.attachments import Attachment
from data_plane.apis.documents.pdf_worker import MAX_CHARACTERS
from data_plane.runtime.large import off_loop_if_large

log = logging.getLogger("tokenplane.facade")

MAX_FILE_BYTES = 32 << 20
#: A small PDF can expand to MAX_CHARACTERS, so the sum over a request has its own limit.
MAX_REQUEST_CHARACTERS = 4 * MAX_CHARACTERS
MAX_REQUEST_FILES = 1000
CPU_SECONDS, FILE_SECONDS, REQUEST_SECONDS = 15, 30.0, 60.0
CACHE_BYTES = 64 << 20
_WORKERS, _WORKERS_PER_KEY = 4, 2
_ENTRY_BYTES = 200
_PDF_HEADER_BYTES = 1024
_TOO_SLOW = "reading it takes too long"


class DocumentReader:
    def __init__(self) -> None:
        self._cache = OrderedDict[bytes, str]()
        self._cached_bytes = 0
        self._workers = asyncio.Semaphore(_WORKERS)
        self._workers_of_key = WeakValueDictionary[str, asyncio.Semaphore]()

    async def inline(self, attachments: Sequence[Attachment], api_key: str) -> int:
        """Replace each attachment with its text or an error note. Return the total length."""
        deadline, total = asyncio.get_running_loop().time() + REQUEST_SECONDS, 0
        for number, attachment in enumerate(attachments):
            if attachment.problem:
                text = _unreadable(attachment.problem)
            elif total >= MAX_REQUEST_CHARACTERS or number >= MAX_REQUEST_FILES:
                text = _unreadable("the conversation has too many or too large attachments")
            elif len(attachment.data) // 4 * 3 > MAX_FILE_BYTES:
                text = _unreadable(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
            else:
                text = await self._text_of(attachment.data, api_key, deadline)
            attachment.replace(text)
            total += len(text)
            await asyncio.sleep(0)
        return total

    async def _text_of(self, data: str, api_key: str, deadline: float) -> str:
        digest = await off_loop_if_large(len(data), _digest, data, api_key)
        if (text := self._cached(digest)) is not None:
            return text
        content = await off_loop_if_large(len(data), _decode, data)
        if isinstance(content, str):
            return self._keep(digest, content)
        own = self._workers_of_key.setdefault(api_key, asyncio.Semaphore(_WORKERS_PER_KEY))
        # These two failures are not the file's fault, so they are not cached.
        try:
            async with asyncio.timeout_at(deadline), own, self._workers:
                return self._cached(digest) or self._keep(digest, await _read_pdf(content))
        except TimeoutError:
            return _unreadable(_TOO_SLOW)
        except OSError as problem:
            log.warning("cannot start the process that reads a PDF: %s", problem)
            return _unreadable("the server could not process it")

    def _cached(self, digest: bytes) -> str | None:
        if digest in self._cache:
            self._cache.move_to_end(digest)
        return self._cache.get(digest)

    def _keep(self, digest: bytes, text: str) -> str:
        if len(text) > MAX_CHARACTERS:
            text = f"{text[:MAX_CHARACTERS]}\n\n[The rest of the file is omitted: it is too long.]"
        if digest not in self._cache:
            self._cache[digest] = text
            self._cached_bytes += sys.getsizeof(text) + _ENTRY_BYTES
        while self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= sys.getsizeof(self._cache.popitem(last=False)[1]) + _ENTRY_BYTES
        return text


def _unreadable(why: str) -> str:
    return f"[The attached file could not be read: {why}.]"


def _digest(data: str, api_key: str) -> bytes:
    """Return the cache key. It includes the API key, so timing reveals no other caller's files."""
    digest = hashlib.sha256(hashlib.sha256(api_key.encode(errors="replace")).digest())
    digest.update(data.encode(errors="replace"))
    return digest.digest()


def _decode(data: str) -> bytes | str:
    """Return a PDF's bytes, or any other file's final text.

    Media types are too unreliable to use.
    """
    try:
        content = base64.b64decode(data)
    except ValueError:
        return _unreadable("it is not valid base64")
    if content.lstrip().startswith(b"%PDF-"):
        return content
    if b"\0" not in content:
        with contextlib.suppress(UnicodeDecodeError):
            return content.decode("utf-8-sig") or _unreadable("it is empty")
    if b"%PDF-" in content[:_PDF_HEADER_BYTES]:
        return content
    return _unreadable("only PDF and UTF-8 text files are supported")


async def _read_pdf(pdf: bytes) -> str:
    # uvloop would fork, which copies the page tables and runs gRPC's fork handlers. Popen does not.
    worker = subprocess.Popen(
        (sys.executable, "-P", pdf_worker.__file__, str(CPU_SECONDS)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        # The parser's environment has none of the router's secrets.
        env={k: v for k, v in os.environ.items() if k.startswith(("PYTHON", "LD_", "HOME"))},
    )
    # The default executor is shared with other requests, so this wait gets its own thread.
    thread = ThreadPoolExecutor(1, "pdf")
    try:
        async with asyncio.timeout(FILE_SECONDS):
            output, _ = await asyncio.wrap_future(thread.submit(worker.communicate, pdf))
    except TimeoutError:
        return _unreadable(_TOO_SLOW)
    finally:
        worker.kill()
        thread.shutdown(wait=False)
    if status := worker.returncode:
        return _unreadable(_TOO_SLOW if status < 0 else "the PDF is damaged or encrypted")
    return output.decode() or _unreadable("the PDF contains no text, and may be a scan")
