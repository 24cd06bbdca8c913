"""What is particular to a system: where other packages keep libraries, and how to start a program."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

if sys.platform == "win32":
    # Each version of NVRTC, with the packages and folders that may hold it.
    NVRTC = {
        "nvrtc64_130_0.dll": ["torch/lib", "nvidia/cu13/bin/x86_64"],
        "nvrtc64_120_0.dll": ["torch/lib", "nvidia/cuda_nvrtc/bin"],
    }
    NVRTC_BUILTINS = "nvrtc-builtins64_*.dll"
    LIBRARY_PATH = "PATH"
    COMMAND = "tilefold.exe"
    ONNX_PLUGIN = "libtilefold_onnx.dll"

    def openmp_library(torch: Path) -> str:
        return "libiomp5md.dll"  # by name, since conda keeps it elsewhere and PyTorch has loaded it

    def is_loaded(name: str) -> bool:
        return ctypes.WinDLL("kernel32").GetModuleHandleW(name) != 0

    def modules_that_link(symbol: str) -> set[Path] | None:
        return None  # a library's handle does not lead to the symbols of those that it links

    def become(command: list[str]) -> NoReturn:
        """A process cannot replace itself here, so this one waits. Ctrl-C reaches both, and is the other's affair."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.exit(subprocess.call(command))

else:
    NVRTC = {"libnvrtc.so.13": ["nvidia/cu13/lib"], "libnvrtc.so.12": ["nvidia/cuda_nvrtc/lib"]}
    NVRTC_BUILTINS = "libnvrtc-builtins.so.*"
    LIBRARY_PATH = "LD_LIBRARY_PATH"
    COMMAND = "tilefold"
    ONNX_PLUGIN = "libtilefold_onnx.so"

    def openmp_library(torch: Path) -> str:
        return str(torch / "lib" / "libtorch_cpu.so")

    def is_loaded(name: str) -> bool:
        try:
            ctypes.CDLL(name, os.RTLD_NOLOAD)
        except OSError:
            return False
        return True

    def modules_that_link(symbol: str) -> set[Path] | None:
        """The loaded extension modules that have the symbol, or a library with it. None if that is not known."""
        try:
            lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        except OSError:
            return None
        found = set()
        for path in {Path(line.split(maxsplit=5)[-1].removesuffix(" (deleted)")) for line in lines if ".so" in line}:
            with contextlib.suppress(OSError):
                library = ctypes.CDLL(str(path), os.RTLD_NOLOAD)
                if hasattr(library, f"PyInit_{path.name.partition('.')[0]}") and hasattr(library, symbol):
                    found.add(path)
        return found

    def become(command: list[str]) -> NoReturn:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # which Python ignores, as the program then would
        os.execv(command[0], command)
