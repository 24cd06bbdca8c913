"""Times whole models on tilefold's kernels beside PyTorch's, eager and compiled. See docs/performance/models.md."""

import argparse
import fnmatch
import itertools
import math
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

from zoo import measure, turns
from zoo.networks import NETWORKS, SLOWEST_TO_COMPILE
from zoo.results import Result, Results

MODES = ("training", "inference")
PROCESSES = (
    ("backend",),
    ("convert+compile/first",),
    ("convert+compile/last",),
    ("eager/last", "compile/last"),
    ("eager/first", "compile/first"),
    ("convert/last", "convert/first"),
)
VARIANTS = [variant for variants in PROCESSES for variant in variants]
CHOICES = sorted({*VARIANTS, *(variant.partition("/")[0] for variant in VARIANTS)})


def applies(variant: str, model: str, mode: str) -> bool:
    if variant.startswith("convert+compile"):  # as nnU-Net's own trainer runs it
        return (model, mode) == ("nnunet", "training")
    return len(NETWORKS[model].on_cpu) > 3 or variant not in ("eager/last", "compile/last")  # PyTorch has none in 1D


def jobs_for(args: argparse.Namespace, folder: Path) -> list[measure.Job]:
    """The longest first."""

    def is_asked(model: str, mode: str, variant: str) -> bool:
        skipped = any(fnmatch.fnmatch(f"{model}:{mode}:{variant}", pattern) for pattern in args.skip)
        named = variant in args.variants or variant.partition("/")[0] in args.variants
        return model in args.models and mode in args.modes and named and not skipped and applies(variant, model, mode)

    jobs = []
    processes = PROCESSES if args.device == "cuda" else [VARIANTS]
    for mode, model, variants in itertools.product(MODES, NETWORKS, processes):
        if chosen := tuple(each for each in variants if is_asked(model, mode, each)):
            jobs.append(
                measure.Job(model, mode, chosen, args.device, folder, args.profile is not None, args.compile_mode)
            )
    return sorted(jobs, key=lambda job: job.model != SLOWEST_TO_COMPILE)


def describe_machine(device: str) -> tuple[str, str]:
    """Also gives the way to start processes. A fork spares each one PyTorch's imports, unless those start CUDA."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    # Not tilefold: a process forked after its import runs it on a pool of its own, which competes with PyTorch's.
    multiprocessing.set_forkserver_preload(["torch._inductor.compile_fx", "torch._inductor.lowering"])
    for start_method in ("forkserver", "spawn"):
        found: list[str] = []
        turns.run(measure.describe, [device], found.append, start_method, 1, math.inf)
        if found:
            return found[0], start_method
    sys.exit(f"PyTorch cannot use the device {device}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--models", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--modes", nargs="+", choices=MODES, help="default: both on CUDA, inference on the CPU")
    parser.add_argument("--variants", nargs="+", choices=CHOICES, default=VARIANTS, help="default: all")
    parser.add_argument("--skip", nargs="+", default=[], metavar="MODEL:MODE:VARIANT", help="patterns, with * and ?")
    parser.add_argument("--compile-mode", choices=("default", "reduce-overhead"), default="default")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes at a time")
    parser.add_argument("--time-limit", type=float, default=math.inf, metavar="SECONDS", help="drops what is not done")
    parser.add_argument("--json", type=Path, help="where to save the results, after each one")
    parser.add_argument("--reuse", type=Path, metavar="JSON", help="takes what is not measured from an earlier run")
    parser.add_argument("--profile", type=Path, metavar="TEXT", help="where to list each variant's slowest kernels")
    args = parser.parse_args()
    if args.jobs < 1 or not args.time_limit > 0:
        parser.error("--jobs and --time-limit must be positive")
    for path in (args.json, args.profile):
        if path and not path.parent.is_dir():
            parser.error(f"{path} cannot be written: {path.parent} is not a folder")
    try:
        args.reuse = args.reuse and Results.load(args.reuse)
    except (OSError, ValueError) as error:
        parser.error(f"--reuse: {error}")
    args.modes = args.modes or (MODES if args.device == "cuda" else ["inference"])
    return args


def main() -> None:
    args, start = parse_arguments(), time.monotonic()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the processes keep the cores busy
    machine, start_method = describe_machine(args.device)
    results = args.reuse or Results(machine)
    if results.machine != machine:
        print(f"The reused results are from another machine: {results.machine}", file=sys.stderr)

    announced = set()

    def receive(result: Result) -> None:
        results.add(result)
        if args.json:
            results.save(args.json)
        if args.profile:
            args.profile.write_text(results.profiles())
        if (key := (result.model, result.mode, result.variant)) not in announced:
            announced.add(key)
            errors = ", ".join(f"{error:.1e}" for error in result.errors)
            outcome = result.failure.strip()[-300:] or f"{1e3 * (result.seconds or 0):.2f} ms, error {errors}"
            print(
                f"{time.monotonic() - start:4.0f} s {result.model} {result.mode} {result.variant}: {outcome}",
                file=sys.stderr,
            )

    with tempfile.TemporaryDirectory() as folder:
        jobs = jobs_for(args, Path(folder))
        for job in jobs:
            for variant in job.variants:
                results.add(Result(job.model, job.mode, variant, (), failure="it did not finish"), replace=False)
        turns.run(measure.work, jobs, receive, start_method, args.jobs, args.time_limit - (time.monotonic() - start))

    print(f"{machine}. Times are milliseconds in the faster layout; L marks channels-last.")
    for mode in args.modes:
        print(f"\n{mode.capitalize()}\n\n{results.markdown(mode, args.models)}")
    if faults := results.faults():
        sys.exit("\n".join(["\nThese do not count:", *faults]))


if __name__ == "__main__":
    main()
