"""Making glibc give freed memory back. With another C library these do nothing.

Left alone it keeps freed blocks of up to 32 MiB, apart for each thread. The copies of a large
request would then add up, though they never exist together.
"""

import ctypes

# M_MMAP_THRESHOLD and M_TRIM_THRESHOLD, with their values.
_OPTIONS = ((-3, 1 << 20), (-1, 4 << 20))


def give_large_blocks_back() -> None:
    """From now on."""
    if (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) is not None:
        for option, value in _OPTIONS:
            mallopt(option, value)


def give_small_blocks_back() -> None:
    """Once. It walks the whole heap, so call it in a thread."""
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)
