"""Measures `convert(model, memory_limit=...)`. See docs/performance/memory.md.

On CUDA it first runs the tests of tiling, and then holds the large inputs against their targets. It exits with 1 if a
test fails, a result differs, a limit is passed or a target is missed.
"""

import argparse
import copy
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tilefold.torch
from tilefold.torch._model.watch import peak_bytes
from zoo.real import MODELS, Shape

ROOT = Path(__file__).parents[1]
MIB = 1 << 20
Call = Callable[[], Tensor]


class Large(NamedTuple):
    """`share` is the limit, of eager PyTorch's peak."""

    on_gpu: Shape
    on_cpu: Shape
    share: float


LARGE = {
    "flux_vae": Large((1, 16, 384, 384), (1, 16, 48, 48), 0.45),
    "wan_vae": Large((1, 16, 4, 90, 160), (1, 16, 3, 16, 28), 0.7),
    "ltx_vae": Large((1, 128, 16, 22, 38), (1, 128, 4, 12, 16), 1 / 3),
    "taesd": Large((1, 4, 512, 512), (1, 4, 96, 96), 1 / 3),
    "dac": Large((1, 1024, 26000), (1, 1024, 400), 1 / 3),
}
LEAST_SPEED_UP = 2
# The shorter input, whose last axis grows tenfold, and the bytes beside the result. DAC's longer one is an hour.
TENFOLD = {
    "cuda": {"dac": ((1, 1024, 31008), 1024 * MIB), "taesd": ((1, 4, 512, 256), 1024 * MIB)},
    "cpu": {"dac": ((1, 1024, 172), 192 * MIB), "taesd": ((1, 4, 48, 48), 32 * MIB)},
}
# A tiled 16-bit result is rounded in other places than an untiled one.
MOST_DIFFERENCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 4e-2}
# PyTorch's allocator rounds a GPU's blocks up.
ROUNDING_BYTES = {"cuda": 16 * MIB, "cpu": 0}


def _seconds(calls: dict[str, Call], args: argparse.Namespace) -> dict[str, float]:
    """The median of laps in which the calls take turns."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(args.laps):
        for name, call in calls.items():
            if args.device == "cuda":
                torch.cuda.synchronize()
            start = time.perf_counter()
            call()
            if args.device == "cuda":
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def _run(call: Call, device: str) -> tuple[Tensor, int]:
    """Its result, and its peak above what was there before."""
    results = []
    if device == "cpu":
        peak = peak_bytes(lambda: results.append(call()), torch.device(device))
    else:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results.append(call())
        peak = torch.cuda.max_memory_allocated() - before
    return results[0].cpu(), peak


def _difference(y: Tensor, wanted: Tensor) -> float:
    return float((y.double() - wanted.double()).norm() / wanted.double().norm())


def _build(name: str, device: str) -> tuple[nn.Module, Callable[[Shape], Tensor]]:
    torch.manual_seed(0)
    dtype = MODELS[name].dtype if device == "cuda" else torch.float32
    with torch.device(device):
        return MODELS[name].build().eval().to(dtype), lambda shape: torch.randn(shape, device=device, dtype=dtype)


def _limited(model: nn.Module, limit: int | None) -> Any:
    return tilefold.torch.convert(copy.deepcopy(model), memory_limit=limit)


def _row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _head(*titles: str) -> None:
    print()
    _row(*titles)
    print("|---|" + "--:|" * (len(titles) - 1))


def large(args: argparse.Namespace) -> bool:
    _head("Model", "Input", "Eager, MiB", "Limit", "Peak, MiB", "Eager, s", "Limited, s", "Speed-up", "Difference")
    passed = True
    for name in args.models:
        case, (model, random) = LARGE[name], _build(name, args.device)
        x = random(case.on_gpu if args.device == "cuda" else case.on_cpu)
        eager = functools.partial(MODELS[name].call, model, x)
        wanted, eager_peak = _run(eager, args.device)
        limit = int(case.share * eager_peak)
        ours = functools.partial(MODELS[name].call, _limited(model, limit), x)
        try:
            y, peak = _run(ours, args.device)
        except ValueError as refusal:
            _row(name, refusal)
            passed = False
            continue
        seconds, difference = _seconds({"eager": eager, "ours": ours}, args), _difference(y, wanted)
        speed_up = seconds["eager"] / seconds["ours"]
        memory = eager_peak // MIB, f"{case.share:.0%}", peak // MIB
        times = (f"{each:.2f}" for each in seconds.values())
        _row(name, "x".join(map(str, x.shape)), *memory, *times, f"{speed_up:.2f}x", f"{difference:.0e}")
        passed &= peak <= limit + ROUNDING_BYTES[args.device] and difference <= MOST_DIFFERENCE[x.dtype]
        passed &= args.device == "cpu" or speed_up >= LEAST_SPEED_UP
    return passed


def tenfold(args: argparse.Namespace) -> bool:
    _head("Model", "Input", "Limit beside the result, MiB", "Peak beside it, MiB", "Seconds")
    passed = True
    for name, (shape, working_bytes) in TENFOLD[args.device].items():
        if name not in args.models:
            continue
        model, random = _build(name, args.device)
        growth = MODELS[name].call(model, short := random((*shape[:-1], 8))).nbytes / short.shape[-1]
        for length in (shape[-1], 10 * shape[-1]):
            x, result_bytes = random((*shape[:-1], length)), int(growth * length)
            call = functools.partial(MODELS[name].call, _limited(model, result_bytes + working_bytes), x)
            beside = _run(call, args.device)[1] - result_bytes
            seconds = _seconds({name: call}, args)[name]
            _row(name, "x".join(map(str, x.shape)), working_bytes // MIB, beside // MIB, f"{seconds:.2f}")
            passed &= beside <= working_bytes + ROUNDING_BYTES[args.device]
    return passed


def refusals(args: argparse.Namespace) -> bool:
    print()
    for name in args.models:
        model, random = _build(name, args.device)
        x = random(LARGE[name].on_gpu if args.device == "cuda" else LARGE[name].on_cpu)
        try:
            MODELS[name].call(_limited(model, MIB), x)
        except ValueError as refusal:
            print(f"{name}: {refusal}", flush=True)
        else:
            return False
    return True


def seams(args: argparse.Namespace) -> bool:
    """Beside diffusers' own tiles, on real weights and a photograph. The limit is what those tiles take."""
    from diffusers import AutoencoderKL
    from matplotlib import cbook, image

    vae: Any = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").to(args.device)
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photo = torch.tensor(image.imread(file)[:512, :512]).permute(2, 0, 1)[None].to(args.device) / 127.5 - 1
    latents = vae.encode(photo).latent_dist.mode()
    blending = copy.deepcopy(vae)
    blending.enable_tiling()
    calls: dict[str, Call] = {}
    results: dict[str, tuple[Tensor, int]] = {}

    def add(title: str, model: Any) -> None:
        calls[title] = lambda: model.decode(latents).sample
        results[title] = _run(calls[title], args.device)

    add("PyTorch", vae)
    add("`enable_tiling()`", blending)
    unlimited = _limited(vae, None)
    unlimited.decode(latents[..., :8, :8])  # a first call with no limit copies the weights
    add("`convert`", unlimited)
    add("`memory_limit`, at 45% of PyTorch's peak", _limited(vae, int(0.45 * results["PyTorch"][1])))
    add("`memory_limit`, at the peak of `enable_tiling()`", _limited(vae, results["`enable_tiling()`"][1]))
    seconds, wanted = _seconds(calls, args), results["PyTorch"][0]
    levels = {title: (y - wanted).abs()[0].amax(0) * 127.5 for title, (y, _) in results.items()}
    _head("", "Seconds", "Peak, MiB", "Difference", "Largest, in levels of 255")
    for title, (y, peak) in results.items():
        _row(title, f"{seconds[title]:.2f}", peak // MIB, f"{_difference(y, wanted):.1e}", f"{levels[title].max():.3g}")
    *_, last = results
    if args.picture:
        _draw(wanted, {"enable_tiling()": levels["`enable_tiling()`"], "memory_limit": levels[last]}, args.picture)
    return _difference(results[last][0], wanted) <= MOST_DIFFERENCE[torch.float32]


def _draw(decoded: Tensor, levels: dict[str, Tensor], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9.6, 3.3), layout="constrained")
    first, *others = figure.subplots(1, 1 + len(levels))
    first.imshow((decoded[0].permute(1, 2, 0) / 2 + 0.5).clamp(0, 1))
    first.set_title("Untiled")
    for axes, (title, differences) in zip(others, levels.items(), strict=True):
        shown = axes.imshow(differences, cmap="magma", vmin=0, vmax=16)
        axes.set_title(f"{title}: up to {differences.max():.3g}")
    for axes in (first, *others):
        axes.set_axis_off()
    figure.colorbar(shown, ax=others, label="Difference, in levels of 255", extend="max", shrink=0.85)
    figure.savefig(path)


def tests(args: argparse.Namespace) -> bool:
    commands: tuple[list[str | Path], ...] = (
        [args.tests, "--gtest_filter=*Tile*", "--gtest_brief=1"],
        [sys.executable, "-m", "pytest", "-q", ROOT / "tests/python/pytorch/test_torch_memory.py"],
    )
    return not any([subprocess.run(command, check=False).returncode for command in commands])


PARTS = {each.__name__: each for each in (tests, large, tenfold, refusals, seams)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="all by default, but for the tests on the CPU")
    parser.add_argument("--models", nargs="+", choices=LARGE, default=list(LARGE))
    parser.add_argument("--laps", type=int, default=3)
    parser.add_argument("--picture", type=Path, help="draw the differences from the untiled result")
    parser.add_argument("--tests", type=Path, default=ROOT / "build/tests/tilefold_tests", help="the C++ tests")
    args = parser.parse_args()
    parts = args.parts or [part for part in PARTS if part != "tests" or args.device == "cuda"]
    if args.laps < 1:
        parser.error(f"--laps is {args.laps}, but must be at least 1")
    if "tests" in parts and not args.tests.is_file():
        parser.error(f"--tests is {args.tests}, which is no file: build it by `make test-cpp`, or choose other --parts")
    machine = torch.cuda.get_device_name() if args.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{machine}, PyTorch {torch.__version__}")
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        failed = [part for part in parts if not PARTS[part](args)]
    sys.exit(f"\nFailed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
