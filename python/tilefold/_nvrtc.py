"""NVRTC from the wheels of NVIDIA and PyTorch, which put it where the dynamic loader does not look."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from . import _system


def folders_with(name: str) -> Iterator[Path]:
    for place in _system.NVRTC[name]:
        package, folder = place.split("/", 1)
        spec = importlib.util.find_spec(package)
        for root in (spec and spec.submodule_search_locations) or ():
            if Path(root, folder, name).is_file():
                yield Path(root, folder)


@functools.cache
def preload() -> None:
    """Loads a wheel's copy, so that the library finds it by name. If none loads, the library says what is missing."""
    if os.environ.get("TILEFOLD_NVRTC"):
        return
    # A version that the framework has loaded is one that suits the driver.
    for name in list(filter(_system.is_loaded, _system.NVRTC)) or _system.NVRTC:
        for folder in folders_with(name):
            with suppress(OSError):
                for library in (*folder.glob(_system.NVRTC_BUILTINS), folder / name):
                    ctypes.CDLL(str(library))
                return
