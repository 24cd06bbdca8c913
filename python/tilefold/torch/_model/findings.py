"""What `report` has found."""

from dataclasses import dataclass

_MARGIN = 1.05  # a smaller lead of PyTorch's is within the noise, and a layer left to it may cost a change of layout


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
    return bool(layer.seconds and layer.pytorch_seconds and layer.seconds > _MARGIN * layer.pytorch_seconds)


@dataclass(frozen=True)
class ModelReport:
    seconds: float
    first_call_seconds: float
    peak_bytes: int


def _number(value: float | None, scale: float = 1e3, form: str = ".3f") -> str:
    return "" if value is None else format(value * scale, form)


def _ratio(theirs: float | None, ours: float | None) -> str:
    return f"{theirs / ours:.2f}x" if theirs and ours else ""


@dataclass(frozen=True, repr=False)
class Report:
    layers: tuple[LayerReport, ...]
    pytorch: ModelReport
    tilefold: ModelReport
    error: float | None  # of the model's outputs

    def __repr__(self) -> str:
        return f"<Report on {len(self.layers)} layers, {_ratio(self.pytorch.seconds, self.tilefold.seconds)} in all>"

    def __str__(self) -> str:
        def row(name: str, theirs: float | None, ours: float | None, error: float | None, note: str = "") -> list[str]:
            return [name, _number(theirs), _number(ours), _ratio(theirs, ours), _number(error, 1, ".1e"), note]

        theirs, ours = self.pytorch, self.tilefold
        rows = [["Layer, ms", "PyTorch", "tilefold", "Speed-up", "Error", "Algorithm"]]
        for layer in self.layers:
            name = layer.name if layer.name.isprintable() else repr(layer.name)
            note = f"left: {layer.reason}" if layer.reason else layer.algorithm
            rows.append(row(name or "the model", layer.pytorch_seconds, layer.seconds, layer.error, note))
        rows += [
            [""] * 6,
            row("Whole model, ms", theirs.seconds, ours.seconds, self.error),
            row("First call, ms", theirs.first_call_seconds, ours.first_call_seconds, None),
            ["Peak memory, MiB", _number(theirs.peak_bytes, 2**-20), _number(ours.peak_bytes, 2**-20), "", "", ""],
        ]
        widths = [max(len(each[column]) for each in rows) for column in range(5)]
        return "\n".join(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), note]).rstrip()
            for name, *numbers, note in rows
        )
