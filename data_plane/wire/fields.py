"""Writing protobuf fields by hand.

To put one message into another, the library writes it, reads it back and writes it again. A frame
is instead joined from the bytes of its parts, each of which is written once.
"""

_SMALL = tuple(bytes((number,)) for number in range(0x100))


def number_field(field: int, number: int) -> bytes:
    return _SMALL[field << 3] + _varint(number)


def field_head(field: int, size: int) -> bytes:
    """What stands before a message of this size. `field` is below 16, as above."""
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
