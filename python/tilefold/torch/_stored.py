"""What a pickle holds of tilefold's private classes: calls of `load`, with a version and plain data.

Users' files name this module, `load`, the kinds and the keys below, and a converted layer's attribute `_tilefold`. None
of those may change. A new form takes the next version, and `load` goes on reading the earlier ones.
"""

import copyreg
from typing import Any

from torch import nn

from .._core import version as release
from ._model.convert import class_for
from ._model.findings import BreakReport, CostReport, GraphReport, LayerReport, ModelReport, Report
from ._modules.classes import Converted, original_class
from ._modules.fused import Fused, Fusion, fused_class
from ._modules.guard import Hook
from ._modules.layers import Settings
from ._ops.int8 import Levels

VERSION = 2  # which adds fused modules, and their graphs to a report

_REPORTS: dict[str, tuple[type, tuple[str, ...]]] = {
    "report": (
        Report,
        (
            *("layers", "pytorch", "tilefold", "error", "graphs", "outside_seconds", "breaks", "costs", "handed_back"),
            *("plain_seconds", "plain_error"),
        ),
    ),
    "layer report": (LayerReport, ("name", "pytorch_seconds", "seconds", "error", "algorithm", "reason")),
    "model report": (ModelReport, ("seconds", "first_call_seconds", "peak_bytes")),
    "graph report": (GraphReport, ("runs", "seconds", "steps")),
    "break report": (BreakReport, ("call", "place", "count")),
    "cost report": (CostReport, ("name", "count", "seconds")),
}


def check_version(version: Any) -> None:
    if version not in range(1, VERSION + 1):
        raise ValueError(
            f"this was stored in version {version!r} of tilefold's format, but tilefold {release} reads up to version "
            f"{VERSION}: upgrade tilefold"
        )


def load(version: int, *stored: Any) -> Any:
    check_version(version)
    kind, data = stored
    if kind == "converted module":  # pickle fills its attributes in afterwards, since they may refer to it
        return object.__new__(class_for(data["class"]))
    if kind == "fused module":
        return object.__new__(fused_class(data["class"]))
    if kind == "fusion":
        wishes = data.get("memory_limit"), data.get("precision"), data.get("relays", False)
        return Fusion(data["frozen"], tuple(data["left"]), data["records"], data["guards"], *wishes)
    if kind == "guard":
        return Hook()
    if kind == "layer settings":
        levels = data["levels"] and Levels(data["levels"]["scale"], data["levels"]["zero_point"])
        return Settings(data["frozen"], data["channels_last"], levels)
    return _REPORTS[kind][0](**data)


def _reduce_module(module: nn.Module, protocol: Any) -> Any:
    kind = "fused module" if isinstance(module, Fused) else "converted module"
    return load, (VERSION, kind, {"class": original_class(module)}), module.__getstate__()


def _reduce_fusion(fusion: Fusion) -> Any:
    data = {"frozen": fusion.frozen, "left": list(fusion.left), "records": fusion.records, "guards": fusion.guards}
    wishes = {"memory_limit": fusion.memory_limit, "precision": fusion.precision, "relays": fusion.relays}
    return load, (VERSION, "fusion", data | wishes)


def _reduce_settings(settings: Settings) -> Any:
    """Without the packed weights, which suit one machine and one release. A copy, too, packs its own."""
    levels = settings.levels and {"scale": settings.levels.scale, "zero_point": settings.levels.zero_point}
    data = {"frozen": settings.frozen, "channels_last": settings.channels_last, "levels": levels}
    return load, (VERSION, "layer settings", data)


def _reduce_report(report: Any) -> Any:
    kind, keys = next((kind, keys) for kind, (each, keys) in _REPORTS.items() if each is type(report))
    return load, (VERSION, kind, {key: getattr(report, key) for key in keys})


Converted.__reduce_ex__ = _reduce_module  # type: ignore[method-assign]
copyreg.pickle(Fusion, _reduce_fusion)
copyreg.pickle(Hook, lambda _: (load, (VERSION, "guard", None)))
copyreg.pickle(Settings, _reduce_settings)
for _class, _ in _REPORTS.values():
    copyreg.pickle(_class, _reduce_report)
