"""The results of a run, as they are saved in JSON and as they are printed."""

import json
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from harness.fields import checked

FORMAT_VERSION = 1

# An error may be this large, or else this many times that of PyTorch in eager mode. Both are against float32.
_ERROR_FLOOR, _ERROR_RATIO = 1e-4, 3.0
_COMPARISONS = (("convert", "eager"), ("backend", "eager"), ("backend", "compile"), ("convert+compile", "compile"))
_TOP_KERNELS = 25


@dataclass
class Result:
    model: str
    mode: str
    variant: str  # a way to run the model, then a slash and a layout if there is a choice
    shape: tuple[int, ...]
    seconds: float | None = None
    first_call_seconds: float | None = None  # beside the other processes
    errors: list[float] = field(default_factory=list)  # of the output, and of the gradients
    failure: str = ""
    kernels: list[tuple[str, float, float]] = field(default_factory=list)  # of one step: name, start and seconds

    @property
    def way(self) -> str:
        return self.variant.partition("/")[0]


class Results:
    def __init__(self, machine: str) -> None:
        self.machine = machine
        self._all: dict[tuple[str, str, str], Result] = {}

    def add(self, result: Result, replace: bool = True) -> None:
        key = result.model, result.mode, result.variant
        if replace or key not in self._all:
            self._all[key] = result

    def save(self, path: Path) -> None:
        results = [vars(each) for each in self._all.values()]
        part = path.with_name(path.name + ".part")
        part.write_text(json.dumps({"version": FORMAT_VERSION, "machine": self.machine, "results": results}))
        part.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            saved = json.loads(path.read_bytes())
            if saved["version"] != FORMAT_VERSION:
                raise ValueError(f"its version is {saved['version']!r}, but must be {FORMAT_VERSION}")
            results = cls(checked(str, saved["machine"], "machine"))
            for each in checked(list[Result], saved["results"], "results"):
                results.add(each)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path} does not hold results of models.py: {error}") from None
        return results

    def _of(self, model: str, mode: str, way: str) -> list[Result]:
        return [each for each in self._all.values() if (each.model, each.mode, each.way) == (model, mode, way)]

    def fault(self, result: Result) -> str:
        """Why the result does not count, if it does not."""
        if result.failure:
            return result.failure.strip().splitlines()[-1]
        eager = [each.errors for each in self._of(result.model, result.mode, "eager") if not each.failure]
        for index, error in enumerate(result.errors):
            bound = max([_ERROR_FLOOR, *(_ERROR_RATIO * errors[index] for errors in eager)])
            if not error <= bound:
                return f"its error is {error:.1e}, above {bound:.1e}" + ("" if eager else " (eager was not run)")
        return ""

    def faults(self) -> list[str]:
        found = ((each, self.fault(each)) for each in self._all.values())
        return [f"{each.model}, {each.mode}, {each.variant}: {fault}" for each, fault in found if fault]

    def _best(self, model: str, mode: str, way: str) -> Result | None:
        sound = [each for each in self._of(model, mode, way) if not self.fault(each)]
        return min(sound, key=lambda each: each.seconds or 0, default=None)

    def markdown(self, mode: str, models: list[str]) -> str:
        ways = dict.fromkeys(way for pair in _COMPARISONS for way in reversed(pair))
        ways = {way: None for way in ways if any(self._of(model, mode, way) for model in models)}
        pairs = [pair for pair in _COMPARISONS if set(pair) <= set(ways)]
        lines = [["Model", "Input", *ways, *(f"{ours} on {theirs}" for ours, theirs in pairs)]]
        lines.append(["---", "---", *["--:"] * (len(ways) + len(pairs))])
        ratios = defaultdict(list)
        for model in models:
            best = {way: self._best(model, mode, way) for way in ways}
            seconds = {way: each.seconds for way, each in best.items() if each and each.seconds}
            shape = next(("x".join(map(str, each.shape)) for each in best.values() if each), "")
            line = [model, shape, *(_time(each) for each in best.values())]
            for ours, theirs in pairs:
                if both := ours in seconds and theirs in seconds:
                    ratios[ours, theirs].append(seconds[theirs] / seconds[ours])
                line.append(f"{ratios[ours, theirs][-1]:.2f}x" if both else "")
            lines.append(line)
        lines.append(["Geometric mean", *[""] * (1 + len(ways)), *(_mean(ratios[pair], len(models)) for pair in pairs)])
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def profiles(self) -> str:
        """For each variant, the kernels that take the most time."""
        lines = []
        for _, result in sorted(self._all.items()):
            times = defaultdict(list)
            for name, _, seconds in result.kernels:
                times[name].append(seconds)
            if times:
                total = sum(map(sum, times.values()))
                lines.append(f"\n{result.model}, {result.mode}, {result.variant}: {1e3 * total:.3f} ms in kernels")
            for name in sorted(times, key=lambda name: -sum(times[name]))[:_TOP_KERNELS]:
                lines.append(f"{1e3 * sum(times[name]):10.3f} ms {len(times[name]):4} x {name}")
        return "\n".join(lines) + "\n"


def _time(result: Result | None) -> str:
    if result is None or result.seconds is None:
        return ""
    return f"{1e3 * result.seconds:.2f}" + (" L" if result.variant.endswith("/last") else "")


def _mean(ratios: list[float], models: int) -> str:
    if not ratios:
        return ""
    return f"{statistics.geometric_mean(ratios):.2f}x" + ("" if len(ratios) == models else f" of {len(ratios)}")
