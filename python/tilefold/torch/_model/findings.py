"""What `report` has found."""

from collections import Counter
from dataclasses import dataclass

MARGIN = 1.05  # a smaller lead of PyTorch's is within the noise, and a layer left to it may cost a change of layout
_COSTS_SHOWN = 8
_LONGEST_NAME = 60  # a kernel's may hold pages of template arguments


@dataclass(frozen=True)
class LayerReport:
    """Times are in seconds, over all the calls that the model makes of the layer. None stands for not measured."""

    name: str
    pytorch_seconds: float | None
    seconds: float | None
    error: float | None
    algorithm: str
    reason: str  # why tilefold did not run it


def is_slower(layer: LayerReport) -> bool:
    return bool(layer.seconds and layer.pytorch_seconds and layer.seconds > MARGIN * layer.pytorch_seconds)


@dataclass(frozen=True)
class ModelReport:
    seconds: float
    first_call_seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class GraphReport:
    """`seconds` is over all its runs in one call of the model.

    Each step has a convolution's algorithm or "" for a pass between convolutions, what else it does, and its shape.
    """

    runs: int
    seconds: float
    steps: tuple[tuple[str, str, tuple[int, ...]], ...]


@dataclass(frozen=True)
class BreakReport:
    """A call of the model's that needed values, so that a graph ended before it."""

    call: str
    place: str  # the file and the line
    count: int


@dataclass(frozen=True)
class CostReport:
    """What the profiler saw of the converted model: a kernel on CUDA, and an operator on the CPU."""

    name: str
    count: int
    seconds: float


def _number(value: float | None, scale: float = 1e3, form: str = ".3f") -> str:
    return "" if value is None else format(value * scale, form)


def _ratio(theirs: float | None, ours: float | None) -> str:
    return f"{theirs / ours:.2f}x" if theirs and ours else ""


def _table(rows: list[list[str]]) -> str:
    """Each row has a name, numbers and a note. A name or a note may be the user's text, which must stay on its line."""
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), note]).rstrip()
        for name, *numbers, note in rows
    )


@dataclass(frozen=True, repr=False)
class Report:
    layers: tuple[LayerReport, ...]
    pytorch: ModelReport
    tilefold: ModelReport
    error: float | None  # of the model's outputs
    graphs: tuple[GraphReport, ...] = ()
    outside_seconds: float | None = None  # the rest of the call in which the graphs were timed
    breaks: tuple[BreakReport, ...] = ()
    costs: tuple[CostReport, ...] = ()  # the longest first
    handed_back: tuple[str, ...] = ()  # the layers for which breaking the graphs made the whole model faster
    plain_seconds: float | None = None  # with a `precision`: of the model converted without it
    plain_error: float | None = None

    def __repr__(self) -> str:
        return f"<Report on {len(self.layers)} layers, {_ratio(self.pytorch.seconds, self.tilefold.seconds)} in all>"

    def __str__(self) -> str:
        tables = self._steps(), self._breaks(), self._graphs(), self._costs()
        return "\n\n".join(map(_table, [self._layers(), *(rows for rows in tables if len(rows) > 1)]))

    def _layers(self) -> list[list[str]]:
        def row(name: str, theirs: float | None, ours: float | None, error: float | None, note: str = "") -> list[str]:
            return [name, _number(theirs), _number(ours), _ratio(theirs, ours), _number(error, 1, ".1e"), note]

        theirs, ours = self.pytorch, self.tilefold
        rows = [["Layer, ms", "PyTorch", "tilefold", "Speed-up", "Error", "Algorithm"]]
        for layer in self.layers:
            note = f"left: {layer.reason}" if layer.reason else layer.algorithm
            note += ", worth handing back" if layer.name in self.handed_back else ""
            rows.append(row(layer.name or "the model", layer.pytorch_seconds, layer.seconds, layer.error, note))
        return [
            *rows,
            [""] * 6,
            row("Whole model, ms", theirs.seconds, ours.seconds, self.error),
            *[row("Without fp8, ms", theirs.seconds, self.plain_seconds, self.plain_error)] * bool(self.plain_seconds),
            row("First call, ms", theirs.first_call_seconds, ours.first_call_seconds, None),
            ["Peak memory, MiB", _number(theirs.peak_bytes, 2**-20), _number(ours.peak_bytes, 2**-20), "", "", ""],
        ]

    def _steps(self) -> list[list[str]]:
        counts = Counter(step[:2] for graph in self.graphs for step in graph.steps * graph.runs)
        rows = [[algorithm or "pass", str(count), work] for (algorithm, work), count in counts.most_common()]
        return [["Step of a graph", "Count", "Fused into it"], *rows]

    def _breaks(self) -> list[list[str]]:
        return [["Break", "Count", "Where"], *([each.call, str(each.count), each.place] for each in self.breaks)]

    def _graphs(self) -> list[list[str]]:
        rows = [["Time", "Runs", "Convolutions", "Passes", "ms", ""]]
        for number, graph in enumerate(self.graphs, 1):
            layers = sum(bool(algorithm) for algorithm, *_ in graph.steps)
            counts = graph.runs, layers, len(graph.steps) - layers
            rows.append([f"Graph {number}", *map(str, counts), _number(graph.seconds), ""])
        return rows + [["Outside the graphs", "", "", "", _number(self.outside_seconds), ""]] * bool(self.graphs)

    def _costs(self) -> list[list[str]]:
        shown, rest = list(self.costs[:_COSTS_SHOWN]), self.costs[_COSTS_SHOWN:]
        if rest:
            shown.append(CostReport("others", sum(each.count for each in rest), sum(each.seconds for each in rest)))
        rows = [[each.name[:_LONGEST_NAME], str(each.count), _number(each.seconds), ""] for each in shown]
        return [["Profile", "Count", "ms", ""], *rows]
