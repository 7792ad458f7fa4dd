"""Reads a request body, with a size limit, decompression and a charge on the memory budget."""

import asyncio
import sys
import zlib
from io import BytesIO

from starlette.types import Receive

from data_plane.apis.errors import refusal
from data_plane.codec.limits import PARSING_COPIES, parsing_bytes
from data_plane.contract.failure import Failure
from data_plane.facade.incoming import Headers, client_left
from data_plane.runtime.budget import Charge
from data_plane.runtime.large import off_loop
from tokenplane.v1.error_pb2 import REASON_OVER_LIMIT, REASON_TOO_LARGE

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_CHUNK_BYTES = 256 << 10
# RFC 9659 allows no larger window in HTTP.
_ZSTD_OPTIONS = {int(zstd.DecompressionParameter.window_log_max): 23}
_ZLIB_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_MAX_MEMBERS = 1000


async def read_body(headers: Headers, receive: Receive, limit: int, charge: Charge) -> bytes:
    """Read the body, and charge for the memory that parsing it will take.

    Raises Failure as soon as the body is known not to fit, or if the client disconnects.
    """
    length, message = headers.get(b"content-length", b""), None
    try:
        if length.isdigit():
            _reserve(int(length), limit, charge)
        message = await receive()
        body: bytes = message.get("body", b"")
        if message.get("more_body") or not length:
            buffer = BytesIO()
            while True:
                buffer.write(message.get("body", b""))
                _reserve(buffer.tell(), limit, charge)
                if not message.get("more_body"):
                    break
                message = await receive()
            body = buffer.getvalue()
    except Failure as failure:
        is_sending = message.get("more_body") if message else b"expect" not in headers
        closes = b"close" in headers.get(b"connection", b"").lower()
        # Drain the body first. Closing during the upload would hide the retryable 429.
        while failure.reason == REASON_OVER_LIMIT and closes and is_sending:
            is_sending = (await receive()).get("more_body")
        raise
    if message["type"] != "http.request":
        raise client_left()
    if b"content-encoding" in headers and body:
        return await _decompressed(body, headers[b"content-encoding"], limit, charge)
    return body


async def count_items(body: bytes, charge: Charge) -> None:
    """Charge for a large JSON body's items before parsing them. Raises Failure."""
    charge.resize(await off_loop(parsing_bytes, body))


def _reserve(size: int, limit: int, charge: Charge) -> None:
    if size > limit:
        raise Failure(REASON_TOO_LARGE, f"the body is over the limit of {limit} bytes")
    if PARSING_COPIES * size > charge.size:
        charge.resize(PARSING_COPIES * size)


async def _decompressed(body: bytes, encoding: bytes, limit: int, charge: Charge) -> bytes:
    """Decompress in chunks, to stop at the size limit and to avoid blocking the event loop."""
    name = encoding.strip().lower()
    if name in (b"", b"identity"):
        return body
    if name != b"zstd" and name not in _ZLIB_BITS:
        known = "use gzip, deflate or zstd"
        raise refusal(
            415, f"the content-encoding {name[:50].decode('latin-1')!r} is unknown; {known}"
        )
    plain, source = BytesIO(), BytesIO(body)
    try:
        for _ in range(_MAX_MEMBERS):
            await _add_member(name, source, plain, limit, charge)
            if source.tell() == len(body):
                return plain.getvalue()
        why = f"it has over {_MAX_MEMBERS} members"
    except (zlib.error, zstd.ZstdError, EOFError) as problem:
        why = str(problem)
    raise Failure.invalid(f"the body is not {name.decode()}: {why}")


async def _add_member(
    name: bytes, source: BytesIO, plain: BytesIO, limit: int, charge: Charge
) -> None:
    """Decompress one member. A body may be several concatenated compressed streams."""
    stream = (
        zstd.ZstdDecompressor(options=_ZSTD_OPTIONS)
        if name == b"zstd"
        else zlib.decompressobj(_ZLIB_BITS[name])
    )
    chunk = b""
    while not stream.eof:
        data = b"" if isinstance(stream, zstd.ZstdDecompressor) else stream.unconsumed_tail
        # After a full chunk, the decompressor may have more output without more input.
        if not data and len(chunk) < _CHUNK_BYTES and not (data := source.read(_CHUNK_BYTES)):
            raise EOFError("it is truncated")
        plain.write(chunk := stream.decompress(data, _CHUNK_BYTES))
        _reserve(plain.tell(), limit, charge)
        await asyncio.sleep(0)
    source.seek(-len(stream.unused_data), 1)
