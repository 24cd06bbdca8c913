"""Times seeded, plausible layers from outside the suites beside the peers, and sums the results up by class.

Half of the layers run channels-last and half channels-first. They are written as a suite beside the --json file, and
compare.py measures them, with any of its other options. The exit status is 1 if tilefold failed on a layer or left one
to the reference.

    sweep.py --device cpu --peers pytorch onnxruntime --json sweep.json
    sweep.py --device cuda --no-autotune '*' --json sweep.json
    sweep.py --redraw sweep.json
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import compare
from harness.plausible import Traits, plausible_layers
from harness.report import libraries_in, speedup
from harness.results import Results, Row
from harness.suite import LAYOUTS, matches

TURN_SECONDS = 0.006  # on the CPU; a class's mean evens out the noise of such short turns
WEAK = 0.5  # layers with a lower speed-up are listed

CLASSES: list[Callable[[Traits], str]] = [
    lambda traits: f"{traits.op}, {traits.kind}",
    lambda traits: f"{traits.op}, {traits.rank}, {traits.layout}",
    lambda traits: f"{traits.size} images",
    lambda traits: "All",
]


def report(results: Results) -> str:
    libraries = libraries_in(results.rows)
    timed = sorted(((ratio, row) for row in results.rows if (ratio := speedup(row, libraries))), key=lambda t: t[0])
    lines = [f"{results.machine}; speed-up over the fastest of {', '.join(libraries)}.", ""]
    lines += [f"| Class | Layers | Geometric mean | Worst | Under {WEAK}x |", "|---|--:|--:|--:|--:|"]
    for class_of in CLASSES:
        classes: dict[str, list[float]] = {}
        for ratio, row in timed:
            classes.setdefault(class_of(Traits.of(row.layer)), []).append(ratio)
        for name, ratios in sorted(classes.items()):
            mean, weak = statistics.geometric_mean(ratios), sum(ratio < WEAK for ratio in ratios)
            lines.append(f"| {name} | {len(ratios)} | {mean:.2f}x | {ratios[0]:.2f}x | {weak} |")
    lines.append("")
    for ratio, row in timed:
        if ratio < WEAK and row.seconds:
            lines.append(f"- {ratio:.2f}x, {row.seconds * 1e6:.1f} us with {row.algorithm}: {row.layer}, {row.shape}")
    lines += [f"- {fault(row)}: {row.layer}, {row.shape}" for row in results.rows if fault(row)]
    return "\n".join(lines).strip() + "\n"


def fault(row: Row) -> str:
    return " ".join(row.failure.split())[:300] or ("on the reference" if row.algorithm == "reference" else "")


def measure(args: argparse.Namespace, others: list[str]) -> Results:
    suite = args.json.with_suffix(".jsonl")
    options = compare.make_parser().parse_args([str(suite), "--device", args.device, "--json", str(args.json), *others])
    options.turn = options.turn or TURN_SECONDS
    layers = plausible_layers(args.count, args.seed, args.device)
    suite.parent.mkdir(parents=True, exist_ok=True)
    entries = [{"name": each.name, "op": each.op, "x": each.x, "w": each.w} | each.geometry for each in layers]
    suite.write_text("".join(json.dumps(entry) + "\n" for entry in entries), encoding="utf-8")
    names = [layer.name for layer in layers if matches(layer.name, options.layers or ["*"])]
    if not names:
        raise ValueError(f"{suite} has no layer that matches {' or '.join(options.layers or ['*'])}")
    for options.layout in LAYOUTS:
        options.layers = [name for name in names if Traits.of(name).layout == options.layout]
        if options.layers:
            results = compare.measure(options)
            options.resume = True
    return results


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=compare.PEER_NAMES, default="cpu", help="also sets the layers' sizes")
    parser.add_argument("--count", type=int, default=500, help="a smaller count gives the first layers of a larger one")
    parser.add_argument("--seed", type=int, default=0)
    results_file = parser.add_mutually_exclusive_group(required=True)
    results_file.add_argument("--json", type=Path, help="written after each layer")
    results_file.add_argument("--redraw", type=Path, metavar="JSON", help="measure nothing: report saved results")
    args, others = parser.parse_known_args(argv)
    try:
        results = Results.load(args.redraw) if args.redraw else measure(args, others)
        print(report(results), end="")
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    return int(any(map(fault, results.rows)))


if __name__ == "__main__":
    sys.exit(main())
