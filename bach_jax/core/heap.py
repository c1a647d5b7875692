"""Returns freed heap memory to the operating system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """glibc cannot reuse an aligned block for another of equal size, so its heap keeps growing."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
