"""Fits a halo kernel's rates to the times of `tilefold_calibrate measure`, and prints them for src/arch/gpu_rates.hpp.

What counts is the order of one layer's plans. So the loss is mostly the error of each time relative to the layer's
others, and the time lost by the plan that the model would pick.
"""

import argparse
import subprocess
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize

# How far apart two estimates must be, as a logarithm, for the lower to be picked with some confidence.
SOFTNESS = 0.02
# Rounds off the corner of an absolute error, which would stall a method that follows gradients.
CORNER = 0.005
# Holds a rate that the times say little about near where it was.
PULL = 2e-4
MOST_FACTOR = 100.0

Model = Callable[[np.ndarray], np.ndarray]  # from rates to each plan's cycles


class Score(NamedTuple):
    """Means over the layers, in logarithms of time."""

    absolute: float
    relative: float
    regret: float
    expected_regret: float

    def __str__(self) -> str:
        errors = f"mean error {self.absolute:.1%} between layers and {self.relative:.1%} within one"
        return f"{errors}; the pick loses {self.regret:.1%}"


def score(estimated: np.ndarray, measured: np.ndarray, layers: np.ndarray, corner: float = 0.0) -> Score:
    """`layers` numbers each plan's layer, in rising order from 0."""
    estimated, measured = np.log(estimated), np.log(measured)
    counts = np.bincount(layers)
    starts = np.cumsum(counts) - counts
    bias = np.bincount(layers, estimated - measured) / counts
    spread = np.bincount(layers, np.hypot(estimated - measured - bias[layers], corner)) / counts
    lost = measured - np.minimum.reduceat(measured, starts)[layers]
    picked = np.lexsort((estimated, layers))[starts]
    odds = np.exp((estimated[picked][layers] - estimated) / SOFTNESS)
    expected = np.bincount(layers, odds * lost) / np.bincount(layers, odds)
    return Score(np.hypot(bias, corner).mean(), spread.mean(), lost[picked].mean(), expected.mean())


def fit(model: Model, rates: np.ndarray, measured: np.ndarray, layers: np.ndarray) -> np.ndarray:
    def loss(moves: np.ndarray) -> float:
        found = score(model(rates * np.exp(moves)), measured, layers, CORNER)
        return 0.3 * found.absolute + found.relative + 1.5 * found.expected_regret + PULL * float(moves @ moves)

    bounds = optimize.Bounds(-np.log(MOST_FACTOR), np.log(MOST_FACTOR))
    result = optimize.minimize(loss, np.zeros(len(rates)), method="L-BFGS-B", bounds=bounds, options={"eps": 1e-4})
    return rates * np.exp(result.x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("suites", "modes", "layers", "algorithm"):
        parser.add_argument(name, help="as for `tilefold_calibrate measure`")
    parser.add_argument("times", help="the file that it wrote")
    parser.add_argument("--program", default="build/bench/calibrate/tilefold_calibrate")
    args = parser.parse_args()
    command = [args.program, "model", args.suites, args.modes, args.layers, args.algorithm, args.times]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:

        def read() -> np.ndarray:
            line = program.stdout.readline() if program.stdout else ""
            if not line:
                raise SystemExit(program.wait() or 1)  # it has said why
            return np.array(line.split(), float)

        def model(rates: np.ndarray) -> np.ndarray:
            print(*rates, file=program.stdin, flush=True)
            return read()

        rates, layers, measured = read(), read().astype(int), read()
        print("before:", score(model(rates), measured, layers))
        rates = fit(model, rates, measured, layers)
        print("after:", score(model(rates), measured, layers))
    print(f"{layers[-1] + 1} layers; the rates, in the order of their declaration:")
    print(*(f"{rate:.3g}" for rate in rates))


if __name__ == "__main__":
    main()
