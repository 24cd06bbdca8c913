"""Fits the rates of src/arch/cpu.cpp to this processor, and prints them in the order of their declaration.

Each round times the plans that the last round's rates lead to, and some of their neighbours. A plan's estimate is taken
as a sum of terms that each go with one rate, or with its inverse, which holds well near the rates that it was made for.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from calibrate.fit import Model, fit, score
from harness.plausible import plausible_layers

# Smaller layers mostly time the call.
LEAST_FLOPS = 1e7


def model_of(rows: list[list[str]]) -> Model:
    """From the lines of `tilefold_calibrate cpu`, split at their tabs."""
    times, anchors, slopes = (np.array([row[field].split() for row in rows], float) for field in (2, 3, 4))

    def model(rates: np.ndarray) -> np.ndarray:
        ratios = np.divide(rates, anchors, out=np.ones_like(anchors), where=anchors > 0)
        moves = (np.abs(slopes) * (np.where(slopes < 0, 1 / ratios, ratios) - 1)).sum(axis=1)
        # Rates that multiply each other share a term, which a sum of their moves could take below zero.
        return times[:, 1] * np.where(moves > -0.5, 1 + moves, 0.5 * np.exp(np.minimum(2 * moves + 1, 0)))

    return model


def refit(rows: list[list[str]], rates: np.ndarray) -> np.ndarray:
    # A plan that was timed twice keeps its shorter time, and the later of its estimates.
    least: dict[tuple[str, str], list[str]] = {}
    for name, plan, times, *rest in rows:
        seconds, estimate = times.split()
        if (name, plan) in least:
            seconds = min(seconds, least[name, plan][2].split()[0], key=float)
        least[name, plan] = [name, plan, f"{seconds} {estimate}", *rest]
    rows = sorted(least.values())
    layers = np.unique([row[0] for row in rows], return_inverse=True)[1]
    model, measured = model_of(rows), np.array([row[2].split()[0] for row in rows], float)
    print(f"{len(rows)} plans of {layers[-1] + 1} layers\nbefore:", score(model(rates), measured, layers))
    rates = fit(model, rates, measured, layers)
    print("after:", score(model(rates), measured, layers))
    print(*(f"{rate:.3g}" for rate in rates), flush=True)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help="to fit on, beside the drawn layers")
    parser.add_argument(
        "--count", type=int, default=600, help="layers to draw as sweep.py does, with a seed of their own"
    )
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--program", default="build/bench/calibrate/tilefold_calibrate")
    args = parser.parse_args()
    drawn = [layer for layer in plausible_layers(args.count, 1, "cpu") if layer.flops >= LEAST_FLOPS]
    entries = [{"name": each.name, "op": each.op, "x": each.x, "w": each.w} | each.geometry for each in drawn]
    rows: list[list[str]] = []
    rates = np.array([])
    with tempfile.TemporaryDirectory() as folder:
        suite = Path(folder) / "drawn.jsonl"
        suite.write_text("".join(json.dumps(entry) + "\n" for entry in entries), encoding="utf-8")
        for _ in range(args.rounds):
            command = [args.program, "cpu", ",".join([str(suite), *args.suites]), *map(str, rates)]
            first, *lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
            rows += [line.split("\t") for line in lines]
            rates = refit(rows, np.array(first.split(), float))


if __name__ == "__main__":
    main()
