"""The sizes of a core's data caches. They set the blocks of a product, and never its bits."""

import os
import platform

# glibc's numbers for the two settings, for which Python has no names.
_LEVEL1_DCACHE_SIZE, _LEVEL2_CACHE_SIZE = 188, 191


def _size(setting: int, least: int) -> int:
    """Where the system does not say, it is the least that a processor with AVX2 or NEON has."""
    return max(os.sysconf(setting), least) if platform.libc_ver()[0] == "glibc" else least


FIRST_CACHE_BYTES = _size(_LEVEL1_DCACHE_SIZE, 32 * 1024)
SECOND_CACHE_BYTES = _size(_LEVEL2_CACHE_SIZE, 256 * 1024)
