"""Makes glibc return freed memory to the operating system. No-ops with any other C library.

By default glibc keeps freed blocks of up to 32 MiB, in a separate arena per thread. The successive
copies of a large request would then add up, even though they never exist at the same time.
"""

import ctypes

# M_MMAP_THRESHOLD and M_TRIM_THRESHOLD, with their values. They leave the copies of an agent's
# turn on the heap, since a block that is mapped anew costs a page fault for every 4 KiB.
_OPTIONS = ((-3, 4 << 20), (-1, 32 << 20))


def release_large_blocks_eagerly() -> None:
    """Make malloc return large blocks as soon as they are freed, from now on."""
    if (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) is not None:
        for option, value in _OPTIONS:
            mallopt(option, value)


def trim_heap() -> None:
    """Trim the heap once. This walks the whole heap, so call it in a thread."""
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)
