"""Whole ONNX files on tilefold's provider, beside ONNX Runtime's own and OpenVINO.

Each runtime gets a process of its own, for its peak memory, and they take turns, since a machine's speed drifts. A
voice gets a text of a new length for every turn, as it does in use. Needs tilefold[bench,models,examples].
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from zoo.files import FILES, Inputs

Run = Callable[[Inputs], Any]
RUNTIMES = ["onnxruntime", "openvino", "tilefold"]

# Before each turn, for the threads of the last runtime to stop spinning; and the least time that a turn takes.
PAUSE_SECONDS = TURN_SECONDS = 0.1

_run: Run  # in a runtime's process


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


def start(runtime: str, path: str, threads: int, inputs: Inputs) -> tuple[float, float, np.ndarray]:
    """The times of loading and of the first run, and its output."""
    global _run
    _run, load_seconds = _timed(_loader(runtime, threads), path)
    outputs, first_seconds = _timed(_run, inputs)
    return load_seconds, first_seconds, np.array(outputs[0])


def turn(inputs: Inputs, repeats: bool) -> float:
    time.sleep(PAUSE_SECONDS)
    times = [_timed(_run, inputs)[1]]
    while repeats and sum(times) < TURN_SECONDS:
        times.append(_timed(_run, inputs)[1])
    return statistics.median(times)


def peak_bytes() -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) << 10


def row(name: str, path: str, turns: int, threads: int, runtimes: list[str]) -> str:
    with ExitStack() as stack:
        pools, firsts = {}, {}
        for runtime in runtimes:
            pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            try:
                firsts[runtime] = pool.submit(start, runtime, path, threads, FILES[name].inputs(0)).result()
                pools[runtime] = pool
            except RuntimeError:
                if runtime != "openvino":
                    raise
        times: dict[str, list[float]] = {runtime: [] for runtime in pools}
        for index in range(turns):
            for runtime, pool in pools.items():
                times[runtime].append(pool.submit(turn, FILES[name].inputs(index + 1), not FILES[name].varies).result())
        memory = pools["tilefold"].submit(peak_bytes).result() / pools["onnxruntime"].submit(peak_bytes).result()
    cells = [f"{1e3 * statistics.median(times[each]):.1f}" if each in times else "" for each in RUNTIMES]
    ours, theirs = firsts["tilefold"], firsts["onnxruntime"]
    gain = np.median(np.divide(times["onnxruntime"], times["tilefold"]))
    cells += [f"{ratio:.2f}x" for ratio in (gain, ours[0] / theirs[0], ours[1] / theirs[1], memory)]
    alike = ours[2].shape == theirs[2].shape
    cells += [f"{np.linalg.norm(ours[2] - theirs[2]) / np.linalg.norm(theirs[2]):.0e}" if alike else "in length"]
    return f"| {' | '.join([name, *cells])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"of {', '.join(FILES)}; default: all")
    parser.add_argument("--folder", type=Path, default=Path("build/onnx"), help="for the exported files")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=9, help="with 0 it only makes the files")
    parser.add_argument("--openvino", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    if unknown := set(args.names) - set(FILES):
        parser.error(f"MODEL is {unknown.pop()!r}, but must be one of {', '.join(FILES)}")
    print("| Model | ONNX Runtime, ms | OpenVINO | tilefold | Speed-up | Load | First run | Peak memory | Difference |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for name in args.names or FILES:
        path = FILES[name].make(args.folder / f"{name}.onnx")
        if args.turns > 0:
            runtimes = [each for each in RUNTIMES if args.openvino or each != "openvino"]
            print(row(name, path, args.turns, args.threads, runtimes), flush=True)


if __name__ == "__main__":
    main()
