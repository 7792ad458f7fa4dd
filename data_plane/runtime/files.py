"""Detects file descriptor exhaustion."""

import errno
import os

_OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)


def is_out_of_files(problem: Exception) -> bool:
    """Whether `problem` was caused by running out of file descriptors.

    A DNS resolver reports that as an unknown name, so this also tries to open a file.
    """
    if isinstance(problem, OSError) and problem.errno in _OUT_OF_FILES:
        return True
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as second:
        return second.errno in _OUT_OF_FILES
    return False
