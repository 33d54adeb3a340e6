"""Global settings for a process that the package owns. The library never applies them to a user's."""

import atexit
import ctypes
import gc
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def tune_process() -> None:
    gc.set_threshold(20_000)  # Importing torch would otherwise trigger hundreds of collections,
    atexit.register(gc.freeze)  # and exiting one long one.
    # glibc returns large blocks to the system immediately, so every step would fault the same pages in again.
    if platform.libc_ver()[0] == "glibc":
        for parameter, size in ((M_TRIM_THRESHOLD, 2**29), (M_MMAP_THRESHOLD, 2**25)):
            ctypes.CDLL(None).mallopt(parameter, size)
