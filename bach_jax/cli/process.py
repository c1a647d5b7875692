"""Process-wide settings. The command line changes them, and importing the library does not."""

import ctypes
import gc
import importlib
import mmap
import os
import platform
import sys
import types
import warnings

from bach_jax.core.cache.compiled import remove_truncated_executables
from bach_jax.core.cache.entries import pin_directory

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_HEAP_BYTES = 2**32


def retain_freed_memory() -> None:
    """Stops glibc from returning large buffers to the OS, which causes page faults every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_ARENA_MAX, 1)
        # Huge pages reduce the initial page faults. Unused address space takes no memory.
        libc.malloc.restype = ctypes.c_void_p
        if start := libc.malloc(ctypes.c_size_t(_HEAP_BYTES)):
            aligned = ctypes.c_void_p(start - start % mmap.PAGESIZE)
            libc.madvise(aligned, ctypes.c_size_t(_HEAP_BYTES), mmap.MADV_HUGEPAGE)
            libc.free(ctypes.c_void_p(start))


def _enable_compilation_cache() -> None:
    """The cache is optional: if it is not writable, the command runs without it."""
    try:
        directory = pin_directory("compiled")
        remove_truncated_executables(directory)
    except OSError, RuntimeError:  # RuntimeError: the user has no home directory
        return
    if os.access(directory, os.W_OK):  # JAX also writes when it reads an entry
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(directory))
        # On a full disk JAX warns for each function, and then compiles it as usual.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def import_without_gc(module: str) -> types.ModuleType:
    """Excludes the long-lived objects of imports from collection, to start and exit faster."""
    if module not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(module)
            gc.freeze()
        finally:
            gc.enable()
    return sys.modules[module]


def configure_process() -> None:
    """Call this before JAX is imported."""
    retain_freed_memory()
    _enable_compilation_cache()
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**31))
    # NumPy's matrices here are small, and idle BLAS threads spin on the cores that XLA needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
