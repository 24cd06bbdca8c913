"""`quantize`: calibration, and the choice of layers."""

import fnmatch
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._modules.layers import Layer
from .._ops.int8 import MOST_TERMS, Levels
from .convert import BASES, Model, check_model, convert, fold_into_quantized_layers


def _chosen(model: nn.Module, skip: Iterable[str]) -> dict[nn.Module, str]:
    layers = [(name, each) for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, BASES)]
    chosen: dict[nn.Module, str] = {module: name or "the model" for name, module in reversed(layers)}
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip has a {type(pattern).__name__}, but takes the names of modules")
        found = [each for name, each in layers if any(fnmatch.fnmatchcase(name, pattern + end) for end in ("", ".*"))]
        if not found:
            raise ValueError(f"skip has {pattern!r}, which names no convolution layer and no module that holds one")
        for module in found:
            chosen.pop(module, None)
    return chosen


def _calibrate(model: nn.Module, layers: dict[nn.Module, str], batches: Iterable[Any]) -> dict[nn.Module, Levels]:
    """The levels that span each layer's inputs, for the layers that ran."""
    ranges: dict[nn.Module, tuple[float, float]] = {}

    def watch(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        if x.numel() == 0:
            return
        low, high = (float(end) for end in torch.aminmax(x))
        if not (math.isfinite(low) and math.isfinite(high)):
            raise ValueError(
                f"calibration_batches give {layers[module]} inputs from {low} to {high}, but they must be finite"
            )
        known = ranges.get(module, (low, high))
        ranges[module] = min(low, known[0]), max(high, known[1])

    hooks = [module.register_forward_pre_hook(watch, with_kwargs=True) for module in layers]
    training = [module for module in model.modules() if module.training]
    count = 0
    try:
        for module in training:  # or batch norms would learn from these batches
            module.training = False
        with torch.no_grad():
            for batch in batches:
                count += 1
                if isinstance(batch, Mapping):
                    model(**batch)
                else:
                    model(*batch if isinstance(batch, (tuple, list)) else (batch,))
    finally:
        for hook in hooks:
            hook.remove()
        for module in training:
            module.training = True
    if count == 0:
        raise ValueError("calibration_batches is empty, but needs at least one batch")
    return {module: Levels.spanning(*ends) for module, ends in ranges.items()}


def _reason_to_leave(module: Any, calibrated: bool) -> str | None:
    if not module._tilefold_is_usual():
        return f"{type(module).__name__} has a forward of its own"
    if (terms := module.in_channels // module.groups * math.prod(module.kernel_size)) > MOST_TERMS:
        return f"its sums of up to {terms} terms might not fit in int32"
    return None if calibrated else "no calibration batch reached it"


def quantize(
    model: Model,
    calibration_batches: Iterable[Any],
    *,
    skip: Iterable[str] = (),
    memory_format: torch.memory_format | None = None,
) -> Model:
    """`convert(model, frozen=True)`, with int8 products in the convolution layers. `revert` undoes it.

    Each layer's input is rounded to 256 levels that span what it met in calibration, and its weights to int8 with a
    scale per output channel. Its output stays float. A warning lists the layers that could not be quantised.

    Args:
        calibration_batches: typical inputs. Each is a tensor, a tuple or list of the model's arguments, or a dict.
        skip: names or wildcard patterns of modules whose layers stay in float.
        memory_format: as for `convert`. The int8 kernels are fastest with `torch.channels_last`.
    """
    check_model(model)
    if isinstance(calibration_batches, Tensor) or not isinstance(calibration_batches, Iterable):
        kind = type(calibration_batches).__name__
        raise TypeError(f"calibration_batches is a {kind}, but must be an iterable of batches, such as [x]")
    layers = _chosen(model, skip)
    levels = _calibrate(model, layers, calibration_batches)
    convert(model, fuse=False, frozen=True, memory_format=memory_format)
    for module in model.modules():
        if isinstance(module, Layer):
            module._tilefold.levels = None  # of an earlier call
    left = []
    for module, name in layers.items():
        settings = vars(module).get("_tilefold")
        if settings is None:  # convert has said why
            continue
        if reason := _reason_to_leave(module, module in levels):
            left.append(f"\n  {name}: {reason}")
        else:
            settings.levels = levels[module]
    fold_into_quantized_layers(model)
    if left:
        warnings.warn("tilefold leaves these layers in float:" + "".join(sorted(left)), stacklevel=2)
    return model
