"""Whole ONNX files on tilefold's provider, beside ONNX Runtime's own and OpenVINO.

Each runtime gets a process of its own, which times making the session and running it, and reads its peak memory. A
voice gets a text of a new length for every run, as it does in use. Needs tilefold[bench,models,examples].
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zoo.files import FILES, Inputs

Run = Callable[[Inputs], Any]


class Figures(NamedTuple):
    run_seconds: float
    load_seconds: float
    first_seconds: float
    peak_bytes: int
    output: np.ndarray


def _loader(runtime: str, threads: int) -> Callable[[str], Run]:
    """Imports the runtime, which is not timed."""
    if runtime == "openvino":
        import openvino

        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        return lambda path: openvino.compile_model(path, "CPU", settings)
    import onnxruntime

    import tilefold.onnx

    def load(path: str) -> Run:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = (tilefold.onnx.session if runtime == "tilefold" else onnxruntime.InferenceSession)(path, options)
        return lambda inputs: session.run(None, inputs)

    return load


def _timed(call: Callable[[Any], Any], argument: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(argument), time.perf_counter() - start


def measure(runtime: str, path: str, feeds: list[Inputs], threads: int) -> Figures:
    run, load_seconds = _timed(_loader(runtime, threads), path)
    outputs, first_seconds = _timed(run, feeds[0])
    seconds = statistics.median(_timed(run, inputs)[1] for inputs in feeds[1:])
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return Figures(seconds, load_seconds, first_seconds, int(peak.split()[1]) << 10, np.array(outputs[0]))


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def row(name: str, path: str, runs: int, threads: int, openvino: bool) -> str:
    feeds = [FILES[name].inputs(run) for run in range(runs + 1)]
    theirs, ours = (apart(measure, runtime, path, feeds, threads) for runtime in ("onnxruntime", "tilefold"))
    try:
        other = f"{1e3 * apart(measure, 'openvino', path, feeds, threads).run_seconds:.1f}" if openvino else ""
    except RuntimeError:
        other = "fails"
    error = np.linalg.norm(ours.output - theirs.output) / np.linalg.norm(theirs.output)
    cells = [f"{1e3 * theirs.run_seconds:.1f}", other, f"{1e3 * ours.run_seconds:.1f}"]
    cells += [f"{theirs.run_seconds / ours.run_seconds:.2f}x"]
    cells += [f"{mine / peer:.2f}x" for mine, peer in zip(ours[1:4], theirs[1:4], strict=True)]
    return f"| {' | '.join([name, *cells])} | {error:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"of {', '.join(FILES)}; default: all")
    parser.add_argument("--folder", type=Path, default=Path("build/onnx"), help="for the exported files")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=9, help="after the first; with 0 it only makes the files")
    parser.add_argument("--openvino", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    if unknown := set(args.names) - set(FILES):
        parser.error(f"MODEL is {unknown.pop()!r}, but must be one of {', '.join(FILES)}")
    print("| Model | ONNX Runtime, ms | OpenVINO | tilefold | Speed-up | Load | First run | Peak memory | Difference |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for name in args.names or FILES:
        path = FILES[name].make(args.folder / f"{name}.onnx")
        if args.runs > 0:
            print(row(name, path, args.runs, args.threads, args.openvino), flush=True)


if __name__ == "__main__":
    main()
