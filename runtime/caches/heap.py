"""Gives the system back the host memory that dropped cache entries leave behind.

A plan is thousands of small allocations. As plans come and go, glibc is left with free pages among those in use, and
unasked it returns only what lies at a heap's end.
"""

import ctypes
import itertools

_DROPS_IN_A_TRIM = 256  # a trim walks every heap, so it is too slow to do each time
_drops = itertools.count(1)


def note_drop() -> None:
    """Count a dropped entry, and now and then ask glibc to return its free pages."""
    if next(_drops) % _DROPS_IN_A_TRIM == 0 and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
