"""Results as a chart: each layer's speed-up over the fastest peer, and how far the floor would allow it to go."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from .report import OPERATOR_NAMES, by_config, libraries_in, peer_seconds, speedup
from .results import Results, Row

WIN, LOSS, FLOOR = "#2a6fb0", "#d1582b", "#555555"
# Names are text and not formulas, and the same results give the same file.
STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "tilefold", "font.size": 9}


def _draw_panel(axes: Any, rows: Sequence[Row], title: str) -> None:
    libraries = libraries_in(rows)
    rows = sorted(rows, key=lambda row: speedup(row, libraries) or 0)
    ratios, limits = [], []
    for place, row in enumerate(rows):
        ratio, peer = speedup(row, libraries), peer_seconds(row, libraries)
        if ratio and peer:
            ratios.append(ratio)
            limits.append(peer / row.floor)
            axes.barh(place, ratio - 1, left=1, height=0.7, color=WIN if ratio >= 1 else LOSS)
            axes.plot(limits[-1], place, "|", color=FLOOR, markersize=8)
        label = f"{ratio:.2f}" if ratio else "failed" if row.failure else "no peer"
        axes.text(1.01, place, label, va="center", transform=axes.get_yaxis_transform())
    low, high = min([0.8, *ratios, *limits]) / 1.15, max([2.0, *ratios, *limits]) * 1.15
    ticks = [tick for power in range(-12, 13) if low <= (tick := 2.0**power) <= high]
    axes.set(xscale="log", xlim=(low, high), ylim=(-0.7, len(rows) - 0.3))
    axes.set_xticks(ticks, [f"{tick:g}x" if tick >= 1 else f"1/{1 / tick:g}" for tick in ticks])
    axes.set_yticks(range(len(rows)), [row.layer for row in rows])
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_title(title + (f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x" if ratios else ""), loc="left")


def draw(results: Results, path: Path) -> None:
    configs = by_config(results)
    operators = [op for op in OPERATOR_NAMES if any(row.op == op for row in results.rows)]
    if not operators:
        raise ValueError("there is no layer to draw")
    tallest = max(sum(row.op == op for row in rows) for rows in configs.values() for op in operators)
    with matplotlib.rc_context(STYLE):
        figure = Figure((11, (0.19 * tallest + 1) * len(configs) + 0.6), layout="constrained")
        grid = figure.subplots(len(configs), len(operators), squeeze=False)
        for panels, (config, rows) in zip(grid, configs.items(), strict=True):
            for axes, op in zip(panels, operators, strict=True):
                title = f"{OPERATOR_NAMES[op]}, {config.replace('/', ', ')}"
                _draw_panel(axes, [row for row in rows if row.op == op], title)
        peers = libraries_in(results.rows)
        against = f"the fastest of {', '.join(peers)}" if len(peers) > 1 else "".join(peers)
        figure.suptitle(f"tilefold's speed-up over {against}\n{results.machine}. The marks show the floor.")
        figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)
