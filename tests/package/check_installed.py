"""Checks an installed tilefold with what is here: NumPy, and PyTorch and a GPU if there are any. Needs no pytest.

With the folder of the stand-in for NVIDIA's driver as its argument, it also checks that NVRTC is found in its wheel.
"""

import importlib.util
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

import tilefold
import tilefold.onnx
from tilefold import _system

COMMAND = Path(sysconfig.get_path("scripts"), "tilefold")


def check_files():
    folder = Path(tilefold.__file__).parent
    assert not (folder.parents[1] / "CMakeLists.txt").exists(), f"{folder} is in a checkout"
    assert Path(tilefold.onnx.library_path()).is_file()
    assert (folder / "py.typed").is_file() and (folder / "_core.pyi").is_file()
    stable = folder / ("_core.pyd" if sys.platform == "win32" else "_core.abi3.so")
    assert stable.is_file() == (sys.version_info >= (3, 12))


def check_numpy():
    x, w = np.arange(1, 4, dtype=np.float32).reshape(1, 1, 3), np.array([[[1, 10]]], np.float32)
    assert tilefold.conv(x, w).ravel().tolist() == [21, 32]
    assert tilefold.ConvTranspose(w, stride=2)(x).ravel().tolist() == [1, 10, 2, 20, 3, 30]
    assert tilefold.qconv(x.astype(np.uint8), w.astype(np.int8)).ravel().tolist() == [21, 32]
    assert tilefold.carafe(x[None], np.full((1, 1, 1, 3), 2, np.float32), 1, 1, 1).ravel().tolist() == [2, 4, 6]
    assert tilefold.to_layout(x, "NC1HWC0", c0=2).ravel().tolist() == [1, 0, 2, 0, 3, 0]
    assert "torch" not in sys.modules


def start(line, folder, **variables):
    environment = os.environ | {"TILEFOLD_CACHE_DIR": str(folder)} | variables
    return subprocess.Popen([COMMAND, *line.split(), "--json"], stdout=subprocess.PIPE, env=environment)


def layer_of(process, status=0):
    report, _ = process.communicate()
    assert process.returncode == status, report
    return json.loads(report)["layers"][0]


def check_command(folder):
    """Several processes tune into one file at once, and lose nothing."""
    lines = [f"tune --op conv -x 1,4,{width} -w 4,4,3 --device cpu --seconds 0.001" for width in range(8, 14)]
    for process in [start(line, folder) for line in lines]:
        assert layer_of(process)["tuned"]
    assert len(json.loads((folder / "tuning.json").read_bytes())["entries"]) == len(lines)
    assert layer_of(start("bench --op conv -x 1,4,8 -w 4,5,3 --device cpu", folder), 1)["status"] == "failed"
    version = subprocess.check_output([sys.executable, "-m", "tilefold", "--version"], text=True)
    assert version.split() == ["tilefold", tilefold.__version__]


def check_nvrtc_is_found(folder, driver):
    """The stand-in runs no kernel, so one that was compiled, loaded and launched gives a wrong result."""
    process = start("bench --op conv -x 1,4,8 -w 4,4,3 --device cuda", folder, **{_system.LIBRARY_PATH: driver})
    assert "wrong result" in layer_of(process, 1)["reason"]
    assert any((folder / "kernels").iterdir())
    from tilefold import _nvrtc

    _nvrtc.preload()
    assert any(map(_system.is_loaded, _system.NVRTC))


def check_torch(device):
    import torch

    import tilefold.torch

    torch.manual_seed(0)
    torch.backends.cudnn.enabled = False
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 3), torch.nn.Tanh(), torch.nn.ConvTranspose2d(16, 3, 4, 2))
    x = torch.randn(2, 8, 12, 12)

    def step(x):
        y = model(x)
        return [y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))]

    expected = step(x)
    tilefold.torch.convert(model.to(device))
    for got, wanted in zip(step(x.to(device)), expected, strict=True):
        assert (got.cpu() - wanted).norm() <= (1e-5 if device == "cpu" else 2e-3) * wanted.norm()
    print(f"PyTorch {torch.__version__} on {device}: a converted model and its gradients are right")


def check_nvrtc_is_pytorchs():
    loaded = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libnvrtc" in line}
    assert loaded and all("site-packages" in path for path in loaded), loaded


check_files()
check_numpy()
print(f"tilefold {tilefold.__version__} in {Path(tilefold.__file__).parent}: NumPy calls are right")
with tempfile.TemporaryDirectory(prefix="tilefold é木") as scratch:
    check_command(Path(scratch))
    print("The command works")
    for driver in sys.argv[1:]:
        check_nvrtc_is_found(Path(scratch), os.path.abspath(driver))
        print("The command and the package find NVRTC")
if importlib.util.find_spec("torch"):
    import torch

    check_torch("cpu")
    if torch.cuda.is_available():
        check_torch("cuda")
        if sys.platform == "linux":
            check_nvrtc_is_pytorchs()
