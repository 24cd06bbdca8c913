"""NVRTC from NVIDIA's wheels, which PyTorch, CuPy and JAX install where the dynamic loader does not look."""

import ctypes
import functools
import importlib.util
import os
from contextlib import suppress
from pathlib import Path

_FOLDERS = {"libnvrtc.so.13": "cu13/lib", "libnvrtc.so.12": "cuda_nvrtc/lib"}


def _is_loaded(name: str) -> bool:
    try:
        ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


@functools.cache
def preload() -> None:
    """Loads a wheel's copy, so that the library finds it by name. If none loads, the library says what is missing."""
    spec = importlib.util.find_spec("nvidia")
    if os.environ.get("TILEFOLD_NVRTC") or spec is None:
        return
    # A version that the framework has loaded is one that suits the driver.
    for name in list(filter(_is_loaded, _FOLDERS)) or _FOLDERS:
        for root in spec.submodule_search_locations or ():
            folder = Path(root, _FOLDERS[name])
            with suppress(OSError):
                for library in (*folder.glob("libnvrtc-builtins.so.*"), folder / name):
                    ctypes.CDLL(str(library))
                return
