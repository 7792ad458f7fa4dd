"""Encodes protobuf field headers directly.

Nesting one message in another makes the protobuf library serialize, parse and serialize it again.
Frames are instead concatenated from parts that are each serialized once.
"""

_SMALL = tuple(bytes((number,)) for number in range(0x100))


def number_field(field: int, number: int) -> bytes:
    return _SMALL[field << 3] + _varint(number)


def field_head(field: int, size: int) -> bytes:
    """Return the tag and length that precede a nested message. `field` must be below 16."""
    return _SMALL[field << 3 | 2] + _varint(size)


def _varint(number: int) -> bytes:
    if number < 0x80:
        return _SMALL[number]
    if number < 0x4000:
        return _SMALL[number & 0x7F | 0x80] + _SMALL[number >> 7]
    digits = []
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes((*digits, number))
