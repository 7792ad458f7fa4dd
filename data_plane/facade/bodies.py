"""Reading a request's body: within the limit on its size, decompressed, and charged for."""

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
from tokenplane.v1.error_pb2 import REASON_OVER_LIMIT, REASON_TOO_LARGE

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PIECE_BYTES = 256 << 10
# RFC 9659 allows no larger window in HTTP.
_ZSTD_OPTIONS = {int(zstd.DecompressionParameter.window_log_max): 23}
_ZLIB_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_MOST_MEMBERS = 1000


async def read_body(headers: Headers, receive: Receive, limit: int, charge: Charge) -> bytes:
    """Raises Failure as soon as the body is known not to fit, or if the client leaves.

    The charge is then what it takes to parse a body of that size.
    """
    length, message = headers.get(b"content-length", b""), None
    try:
        if length.isdigit():
            _make_room(int(length), limit, charge)
        message = await receive()
        body: bytes = message.get("body", b"")
        if message.get("more_body") or not length:
            pieces = BytesIO()
            while True:
                pieces.write(message.get("body", b""))
                _make_room(pieces.tell(), limit, charge)
                if not message.get("more_body"):
                    break
                message = await receive()
            body = pieces.getvalue()
    except Failure as failure:
        is_sending = message.get("more_body") if message else b"expect" not in headers
        closes = b"close" in headers.get(b"connection", b"").lower()
        # To close under a client that is still sending would hide that it may try again.
        while failure.reason == REASON_OVER_LIMIT and closes and is_sending:
            is_sending = (await receive()).get("more_body")
        raise
    if message["type"] != "http.request":
        raise client_left()
    if b"content-encoding" in headers and body:
        return await _decompressed(body, headers[b"content-encoding"], limit, charge)
    return body


async def count_items(body: bytes, charge: Charge) -> None:
    """Charge for a large JSON body's items, before they are built. Raises Failure."""
    charge.resize(await asyncio.to_thread(parsing_bytes, body))


def _make_room(size: int, limit: int, charge: Charge) -> None:
    if size > limit:
        raise Failure(REASON_TOO_LARGE, f"the body is over the limit of {limit} bytes")
    if PARSING_COPIES * size > charge.size:
        charge.resize(PARSING_COPIES * size)


async def _decompressed(body: bytes, encoding: bytes, limit: int, charge: Charge) -> bytes:
    """Piece by piece, so that a body that swells is stopped at the limit, and holds no one up."""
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
        for _ in range(_MOST_MEMBERS):
            await _add_member(name, source, plain, limit, charge)
            if source.tell() == len(body):
                return plain.getvalue()
        why = f"it has over {_MOST_MEMBERS} members"
    except (zlib.error, zstd.ZstdError, EOFError) as problem:
        why = str(problem)
    raise Failure.invalid(f"the body is not {name.decode()}: {why}")


async def _add_member(
    name: bytes, source: BytesIO, plain: BytesIO, limit: int, charge: Charge
) -> None:
    """A body may be several compressed streams in a row."""
    stream = (
        zstd.ZstdDecompressor(options=_ZSTD_OPTIONS)
        if name == b"zstd"
        else zlib.decompressobj(_ZLIB_BITS[name])
    )
    piece = b""
    while not stream.eof:
        data = b"" if isinstance(stream, zstd.ZstdDecompressor) else stream.unconsumed_tail
        # A full piece shows that there may be more to come from the input so far.
        if not data and len(piece) < _PIECE_BYTES and not (data := source.read(_PIECE_BYTES)):
            raise EOFError("it is cut off")
        plain.write(piece := stream.decompress(data, _PIECE_BYTES))
        _make_room(plain.tell(), limit, charge)
        await asyncio.sleep(0)
    source.seek(-len(stream.unused_data), 1)
