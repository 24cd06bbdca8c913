"""Times plain `convert(model)` on other libraries' models, beside eager PyTorch. See docs/performance/models.md."""

import argparse
import copy
import json
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from zoo import turns
from zoo.real import DECODERS, MODELS, NEW_SHAPES

Call = Callable[[], Tensor]
_LAP_SECONDS, _LAPS = 0.05, 5
# The kernels that count as convolutions, attention and matrix products. Packing weights does not.
_PRODUCTS = ("halo_run", "halo_reduce", "tiled_run", "direct_run", "fmha", "flash", "sdpa", "gemm", "nvjet", "cutlass")


def _seconds(call: Call, on_gpu: bool) -> float:
    """One call alone, from its start to its result."""
    if on_gpu:
        torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    if on_gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _medians(calls: dict[str, Call], on_gpu: bool) -> dict[str, float]:
    """The variants run in turn."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_LAPS):
        for name, call in calls.items():
            lap = [_seconds(call, on_gpu)]
            while sum(lap) < _LAP_SECONDS:
                lap.append(_seconds(call, on_gpu))
            times[name].append(statistics.median(lap))
    return {name: statistics.median(each) for name, each in times.items()}


def _peak_bytes(call: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return int(torch.cuda.max_memory_allocated() - before)


def _kernels(call: Call) -> dict[str, float]:
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        _seconds(call, True)
    # A kernel may start before the one ahead of it ends, so each is charged from the end of that one.
    spans = sorted(
        (each.time_range.end, each.time_range.start, each.name)
        for each in recorded.events()
        if each.device_type.name == "CUDA" and not each.is_user_annotation
    )
    seconds: dict[str, float] = {}
    for (last, *_), (end, start, name) in zip([(0, 0, ""), *spans], spans, strict=False):
        seconds[name[:60]] = seconds.get(name[:60], 0) + (end - max(start, last)) / 1e6
    return dict(sorted(seconds.items(), key=lambda each: -each[1]))


def _channels_last(model: nn.Module, x: Tensor) -> tuple[nn.Module, Tensor]:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        if parameter.dim() in formats:
            parameter.data = parameter.data.contiguous(memory_format=formats[parameter.dim()])
    return model, x.contiguous(memory_format=formats.get(x.dim(), torch.contiguous_format))


def _cached_kernels() -> int:
    return len(list(Path(os.environ["TILEFOLD_CACHE_DIR"]).rglob("*.bin")))


def _error(y: Tensor, exact: Tensor) -> float:
    return float((y.double() - exact).norm() / exact.double().norm())


@torch.no_grad()
def measure(job: tuple[str, argparse.Namespace], channel: turns.Channel) -> None:
    name, args = job
    times_first = args.first_call and name in DECODERS
    if times_first:  # each model compiles all of its own kernels
        os.environ["TILEFOLD_CACHE_DIR"] = str(args.first_call / name)
    import tilefold.torch

    real, on_gpu = MODELS[name], args.device == "cuda"
    torch.manual_seed(0)
    with torch.device(args.device):
        model = real.build().eval().to(torch.bfloat16 if args.bf16 else real.dtype if on_gpu else torch.float32)
        x, small = (torch.randn(real.shapes[i]).to(next(model.parameters()).dtype) for i in (0 if on_gpu else 1, 2))
    ours, (last, x_last) = tilefold.torch.convert(copy.deepcopy(model)), _channels_last(model, x)

    def variants(x: Tensor, x_last: Tensor) -> dict[str, Call]:
        calls: dict[str, Call] = {"eager": lambda: real.call(model, x), "convert": lambda: real.call(ours, x)}
        if any(parameter.dim() > 3 for parameter in model.parameters()):
            calls["eager/last"] = lambda: real.call(last, x_last)
        return calls

    machine = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    row: dict[str, Any] = {"model": name, "machine": f"{machine}, PyTorch {torch.__version__}"}
    calls, on_small = variants(x, x_last), variants(small, _channels_last(nn.Identity(), small)[1])
    if times_first:
        with channel.turn():
            row["first_seconds"] = _seconds(calls["convert"], on_gpu)
            if name in NEW_SHAPES and on_gpu and not args.first_only:
                other, kernels = torch.randn(NEW_SHAPES[name], device=x.device).to(x), _cached_kernels()
                first, later = (_seconds(lambda: real.call(ours, other), on_gpu) for _ in range(2))
                row["new_size"] = {"seconds": first - later, "kernels": _cached_kernels() - kernels}
        if args.first_only:
            with channel.turn():
                row["later_seconds"] = _medians({"convert": calls["convert"]}, on_gpu)["convert"]
            return channel.send(row)
    with nullcontext() if on_gpu else channel.turn():  # on a CPU, calls side by side would crowd each other
        results = {}
        for variant, call in calls.items():
            results[variant] = call()
            torch.cuda.empty_cache()  # other models share the GPU
        torch.backends.cudnn.allow_tf32 = False
        exact = real.call(copy.deepcopy(model).float(), x.float()) if x.dtype != torch.float32 else results["eager"]
        row["errors"] = {variant: _error(y, exact) for variant, y in results.items()}
        del results, exact
        torch.cuda.empty_cache()
    for call in on_small.values() if on_gpu else ():
        call()
    with channel.turn():
        row["seconds"] = _medians(calls, on_gpu)
        if on_gpu:
            row["small_seconds"] = _medians(on_small, on_gpu)
            row["peak_bytes"] = {variant: _peak_bytes(call) for variant, call in calls.items()}
            row["kernels"] = _kernels(calls["convert"])  # last, since the profiler slows later launches
    channel.send(row)
    if args.compile and name in DECODERS:  # last, since it may take minutes
        pair = {"convert": calls["convert"], "compile": torch.compile(lambda: real.call(model, x), dynamic=False)}
        torch.cuda.empty_cache()
        pair["compile"]()
        with channel.turn():
            seconds = _medians(pair, on_gpu)
        channel.send({"model": name, "over_compile": seconds["compile"] / seconds["convert"]})


def _eager(figures: dict[str, float]) -> float:
    return min(value for variant, value in figures.items() if variant.startswith("eager"))


def speed_up(row: dict[str, Any], key: str = "seconds") -> float:
    return float(_eager(row[key]) / row[key]["convert"])


def show(rows: list[dict[str, Any]]) -> None:
    print("| Model | Eager, ms | `convert`, ms | Speed-up | Error | Eager's | Small input | Memory | Outside | More |")
    print("|---|" + "--:|" * 9)
    for row in rows:
        seconds, errors = row["seconds"], row["errors"]
        cells = [
            row["model"],
            f"{_eager(seconds) * 1e3:.1f}",
            f"{seconds['convert'] * 1e3:.1f}",
            f"{speed_up(row):.2f}x",
        ]
        cells += [f"{errors['convert']:.1e}", f"{errors['eager']:.1e}"]
        if kernels := row.get("kernels"):
            outside = sum(time for name, time in kernels.items() if not any(part in name for part in _PRODUCTS))
            memory = row["peak_bytes"]["convert"] / _eager(row["peak_bytes"])
            cells += [
                f"{speed_up(row, 'small_seconds'):.2f}x",
                f"{memory:.0%}",
                f"{outside / sum(kernels.values()):.0%}",
            ]
        more = [f"first call {row['first_seconds']:.1f} s"] if "first_seconds" in row else []
        if new := row.get("new_size"):
            more.append(f"new size {new['seconds'] * 1e3:.0f} ms and {new['kernels']} kernels")
        more += [f"{row['over_compile']:.2f}x torch.compile"] if "over_compile" in row else []
        print("| " + " | ".join([*cells, *[""] * (9 - len(cells)), ", ".join(more)]) + " |")
    for title, group in (("decoders", True), ("others", False)):
        if ratios := [speed_up(row) for row in rows if (row["model"] in DECODERS) == group]:
            mean = statistics.geometric_mean(ratios)
            print(f"{len(ratios)} {title}: geometric mean {mean:.2f}x, worst {min(ratios):.2f}x")


def show_first_calls(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        print(f"{row['model']}: the first call takes {row['first_seconds'] - row['later_seconds']:.2f} s more")


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    from harness.chart import STYLE, WIN

    rows = sorted([row for row in rows if row["model"] in DECODERS] or rows, key=speed_up)
    with matplotlib.rc_context(STYLE):
        figure = Figure((7.5, 0.3 * len(rows) + 1), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh([row["model"] for row in rows], [speed_up(row) for row in rows], 0.7, color=WIN)
        times = [(_eager(row["seconds"]) * 1e3, row["seconds"]["convert"] * 1e3) for row in rows]
        axes.bar_label(bars, [f" {theirs / ours:.1f}x: {theirs:.1f} to {ours:.1f} ms" for theirs, ours in times])
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xlim(0, 1.35 * speed_up(rows[-1]))
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
        axes.set_title(f"convert(model) against eager PyTorch in its faster layout\n{rows[0]['machine']}", loc="left")
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="MODEL")
    parser.add_argument("--bf16", action="store_true", help="run every model in bfloat16")
    parser.add_argument("--compile", action="store_true", help="time the decoders beside torch.compile too")
    parser.add_argument(
        "--first-call", type=Path, metavar="FOLDER", help="time the decoders' first calls, with caches here"
    )
    parser.add_argument("--first-only", action="store_true", help="with --first-call, time nothing else")
    parser.add_argument("--at-once", type=int, default=1, help="models that prepare side by side; each is timed alone")
    parser.add_argument("--json", type=Path, default=Path(tempfile.gettempdir()) / "one_line.json")
    parser.add_argument("--seconds", type=float, default=math.inf, help="drop the models that are not done by then")
    parser.add_argument("--chart", type=Path, help="draw the decoders' speed-ups")
    parser.add_argument("--redraw", action="store_true", help="measure nothing, and show the results in --json")
    args = parser.parse_args()
    if args.first_only and not args.first_call:
        parser.error("--first-only needs --first-call")
    if args.at_once < 1:
        parser.error(f"--at-once is {args.at_once}, but must be at least 1")
    if not args.json.parent.is_dir():
        parser.error(f"--json is {args.json}, but must be in a folder that exists")
    try:
        rows: list[dict[str, Any]] = json.loads(args.json.read_bytes()) if args.redraw else []
    except (OSError, ValueError) as error:
        parser.error(f"--json is {args.json}, but --redraw needs the results of an earlier run there: {error}")

    def receive(row: dict[str, Any]) -> None:
        if earlier := next((each for each in rows if each["model"] == row["model"]), None):
            earlier.update(row)
        else:
            rows.append(row)
        args.json.write_text(json.dumps(rows, indent=1))

    if not args.redraw:
        multiprocessing.set_forkserver_preload(["torch", "torch.profiler"])
        jobs = [(name, args) for name in args.models]
        turns.run(measure, jobs, receive, "forkserver", args.at_once, min(args.seconds, 1e6), patient=not args.compile)
    rows.sort(key=lambda row: list(MODELS).index(row["model"]))
    if args.first_only:
        return show_first_calls([row for row in rows if "later_seconds" in row])
    show(rows)
    if args.chart:
        draw(rows, args.chart)


if __name__ == "__main__":
    main()
