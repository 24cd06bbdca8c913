"""Results as Markdown tables."""

import re
import statistics
from collections.abc import Iterable, Sequence

from .results import Results, Row

USUAL_CPU_PEERS = ("PyTorch", "ONNX Runtime")
OPERATOR_NAMES = {"conv_transpose": "Transposed", "conv": "Convolution", "carafe": "CARAFE"}


def library_of(peer: str) -> str:
    return peer.partition(" channels-")[0]


def libraries_in(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(library_of(peer) for row in rows for peer in row.peers))


def peer_seconds(row: Row, libraries: Sequence[str]) -> float | None:
    """The fastest of these libraries, in any layout."""
    return min((seconds for peer, seconds in row.peers.items() if library_of(peer) in libraries), default=None)


def speedup(row: Row, libraries: Sequence[str]) -> float | None:
    peer = peer_seconds(row, libraries)
    return peer / row.seconds if peer and row.seconds else None


def by_config(results: Results) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in results.rows:
        groups.setdefault(row.config, []).append(row)
    return groups


def _text(text: str) -> str:
    """Names and messages stay text within one cell."""
    return re.sub(r"([\\|*`<\[]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def _table(header: Sequence[str], lines: Sequence[Sequence[str]], text_columns: Sequence[int]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *lines, strict=True)]
    rule = ["-" * width if i in text_columns else "-" * (width - 1) + ":" for i, width in enumerate(widths)]

    def render(cells: Sequence[str]) -> str:
        padded = (cell.ljust(widths[i]) if i in text_columns else cell.rjust(widths[i]) for i, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(render, [header, rule, *lines]))


def _microseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e6:.{0 if seconds >= 1e-4 else 1}f}"


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def _mean(values: Iterable[float | None]) -> str:
    known = [value for value in values if value]
    return _ratio(statistics.geometric_mean(known) if known else None)


def _peer_cell(row: Row, library: str) -> str:
    """The library's best time, with the error of that variant where errors are kept."""
    seconds = peer_seconds(row, [library])
    errors = [error for peer, error in row.peer_errors.items() if seconds and row.peers.get(peer) == seconds]
    return _microseconds(seconds) + "".join(f" (error {error:.1g})" for error in errors[:1])


def _packing_cost(row: Row) -> float | None:
    return row.packing_seconds / row.seconds if row.packing_seconds and row.seconds else None


def _layer_table(rows: Sequence[Row]) -> str:
    libraries = libraries_in(rows)
    packing = any(row.packing_seconds for row in rows)
    header = ["Layer", "Algorithm", "Floor", "tilefold", *libraries, "Speed-up", "Over floor"]
    lines = [
        [
            _text(row.layer) + (" †" if row.peer_note else ""),
            _text(row.algorithm),
            _microseconds(row.floor),
            "failed" if row.failure else _microseconds(row.seconds),
            *(_peer_cell(row, library) for library in libraries),
            _ratio(speedup(row, libraries)),
            _ratio(row.seconds and row.seconds / row.floor),
            *([_ratio(_packing_cost(row))] if packing else []),
        ]
        for row in rows
    ]
    return _table(header + ["With packing"] * packing, lines, (0, 1))


def _summary_table(rows: Sequence[Row]) -> str:
    libraries = libraries_in(rows)
    usual = [library for library in libraries if library in USUAL_CPU_PEERS]
    groups = {name: [row for row in rows if row.op == op] for op, name in OPERATOR_NAMES.items()}
    dense = [row for row in groups["Transposed"] if row.groups == 1]
    groups |= {"Transposed, dense": dense if dense != groups["Transposed"] else []}
    groups |= {
        "Both": groups["Transposed"] + groups["Convolution"] if groups["Transposed"] and groups["Convolution"] else []
    }
    packing = any(row.packing_seconds for row in rows)
    lines = []
    for against in [usual, libraries] if usual and usual != libraries else [libraries]:
        for name, group in groups.items():
            ratios = [(ratio, row.layer) for row in group if (ratio := speedup(row, against))]
            timed = [row for row in group if row.seconds]
            if group:
                lines.append(
                    [
                        name,
                        ", ".join(against),
                        f"{len(ratios if against else timed)} of {len(group)}",
                        _mean(ratio for ratio, _ in ratios),
                        f"{_ratio(min(ratios)[0])} {_text(min(ratios)[1])}" if ratios else "",
                        _mean(row.seconds and row.seconds / row.floor for row in timed),
                        *([_mean(map(_packing_cost, timed))] if packing else []),
                    ]
                )
    header = ["Geometric mean", "Against the fastest of", "Layers", "Speed-up", "Worst layer", "Over floor"]
    return _table(header + ["With packing"] * packing, lines, (0, 1, 4))


def _notes(rows: Sequence[Row]) -> str:
    notes = []
    for note in dict.fromkeys(row.peer_note for row in rows if row.peer_note):
        layers = ", ".join(row.layer for row in rows if row.peer_note == note)
        notes.append(f"† Peers' times are {note}: {layers}.")
    for row in rows:
        failures = ({"tilefold": row.failure} if row.failure else {}) | row.peer_failures
        notes += [f"{who} failed on {row.layer}: {reason[:300]}" for who, reason in failures.items()]
    return "\n".join(f"- {_text(note)}" for note in notes)


def markdown(results: Results, layers: bool = True) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    parts = [_text(f"{results.machine}; {versions}. Times are microseconds.")]
    for config, rows in by_config(results).items():
        if (rate := results.peak_flops.get(config.partition("/")[0])) is None:
            raise ValueError(f"a row's config is {config!r}, but must begin with a key of peak_flops")
        parts += [
            f"### {config.replace('/', ', ')}",
            f"The floor is at {rate / 1e9:,.0f} GFLOP/s and {results.bytes_per_second / 1e9:,.0f} GB/s.",
        ]
        for is_carafe in (False, True):  # CARAFE has a peer of its own
            if kind := [row for row in rows if (row.op == "carafe") == is_carafe]:
                parts += [_layer_table(kind) if layers else "", _summary_table(kind), _notes(kind)]
    if results.skipped:
        parts.append(_text(f"Skipped: {', '.join(results.skipped)}."))
    return "\n\n".join(filter(None, parts)) + "\n"
