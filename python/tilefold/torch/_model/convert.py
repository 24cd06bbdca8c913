"""`convert` and `revert`."""

import inspect
import numbers
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import nn

from .._modules import classes, exact, fused, guard, hooks, layers, norms, sequential
from .findings import Report, is_slower

Model = TypeVar("Model", bound=nn.Module)

_PLAIN = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
BASES = _PLAIN + _TRANSPOSED
_NORMS: dict[type, type] = {
    nn.GroupNorm: norms.GroupNorm,
    **dict.fromkeys(norms.INSTANCE_NORMS, norms.Norm),
    **dict.fromkeys(norms.BATCH_NORMS, norms.BatchNorm),
}
_MIXINS: dict[type, type] = {
    **dict.fromkeys(_PLAIN, layers.Conv),
    **dict.fromkeys(_TRANSPOSED, layers.ConvTranspose),
    **_NORMS,
    nn.Sequential: sequential.Sequential,
}
# A fused graph takes the layers that are left for these reasons.
_OWN_CODE, _EXACT_CLASS = "does the convolution in its own code", "needs its exact class"
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_CHANNELS_LAST = {
    None: None,
    torch.preserve_format: None,
    torch.contiguous_format: False,
    torch.channels_last: True,
    torch.channels_last_3d: True,
}


def class_for(original: type) -> type:
    """The class that a module of this one has once it is converted."""
    base = next(base for base in _MIXINS if issubclass(original, base))
    return classes.converted_class(original, _MIXINS[base], base)


def _mix_in(module: nn.Module) -> None:
    classes.set_class(module, class_for(classes.original_class(module)))


def _fuse(module: nn.Module, fusion: fused.Fusion) -> None:
    if not isinstance(module, classes.Converted):
        classes.set_class(module, fused.fused_class(classes.original_class(module)))
        vars(module)["_tilefold"] = fusion


def _is_replaced(module: nn.Module, base: type, method: str) -> bool:
    """On PyTorch's class, or on the instance by something other than a wrapper around the layer's own."""
    if method == "forward" and method in vars(module):
        if not hooks.holders_of_forward(module):
            return True
    elif method in vars(module):
        return True
    return hasattr(base, method) and not layers.is_pytorchs(getattr(base, method))


def _passes_on(kind: type, base: type) -> bool:
    """Whether each method that a subclass overrides names one of PyTorch's, which are what conversion replaces."""
    for ancestor in kind.__mro__[: kind.__mro__.index(base)]:
        for name, onward in (("forward", {"forward", "_conv_forward"}), ("_conv_forward", {"_conv_forward"})):
            code = getattr(inspect.unwrap(vars(ancestor).get(name, object)), "__code__", None)
            if code is not None and not (onward & set(code.co_names) and base.__name__ not in code.co_names):
                return False
    return True


def _reason_to_leave(module: nn.Module, base: type, is_tested: bool) -> str | None:
    kind = classes.original_class(module)
    parameters = list(module.parameters())
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is a lazy layer that has not run yet"
    for method in ("forward", "_conv_forward"):
        if _is_replaced(module, base, method):
            return f"its {method} has been replaced"
    if not _passes_on(kind, base):
        return f"{kind.__name__} {_OWN_CODE}"
    for parameter in parameters:
        if parameter.dtype not in _DTYPES:
            return f"its parameters are {parameter.dtype}"
        if parameter.device.type not in ("cpu", "cuda", "meta"):
            return f"it is on {parameter.device}"
    if min(module.in_channels, module.out_channels, *module.kernel_size) == 0:
        return "its weights are empty"
    if is_tested or exact.is_its_own_last_class(kind):
        return f"the model's code {_EXACT_CLASS}"
    return None


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}, but must be a torch.nn.Module")


def _tested_for_their_class(model: nn.Module) -> set[nn.Module]:
    """The modules that the code of one around them may test by `type(module) is Class`."""
    tested = set()
    for owner in model.modules():
        if names := exact.names_compared(classes.original_class(owner)):
            tested |= {each for each in owner.modules() if type(each).__name__ in names}
    return tested


def convolutions_of(model: nn.Module) -> Iterator[tuple[str, nn.Module, str | None]]:
    """The name of each convolution layer, the layer, and the reason to leave it, if any."""
    tested = _tested_for_their_class(model)
    for name, module in model.named_modules():
        if base := next((base for base in BASES if isinstance(module, base)), None):
            yield name, module, _reason_to_leave(module, base, module in tested)
        elif isinstance(module, torch.jit.ScriptModule) and module.original_name in {b.__name__ for b in BASES}:
            yield name, module, "it is compiled to TorchScript"


def recorded_in(fused_modules: Iterable[nn.Module]) -> set[nn.Module]:
    return {each for module in fused_modules for each in module.modules()}


def is_taken_by_graphs(layer: nn.Module, reason: str, recorded: set[nn.Module]) -> bool:
    """Despite this reason to leave it."""
    return layer in recorded and reason.endswith((_OWN_CODE, _EXACT_CLASS))


def _slower_layers(report: Any, names: set[str]) -> set[str]:
    if report is None:
        return set()
    if not isinstance(report, Report):
        raise TypeError(f"report is of type {type(report).__name__}, but must be what tilefold.torch.report returned")
    if strangers := names ^ {layer.name for layer in report.layers}:
        raise ValueError(f"report must be on this model, but only one of the two has the layer {min(strangers)!r}")
    return {layer.name for layer in report.layers if is_slower(layer)}


def _checked_limit(limit: Any) -> int | None:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real):
        raise TypeError(f"memory_limit is {limit!r}, but must be a number of bytes or None")
    if limit < 1 or not limit < 2**63:
        raise ValueError(f"memory_limit is {limit!r}, but must be from 1 to 2^63 - 1 bytes")
    return int(cast(float, limit))


def convert(
    model: Model,
    *,
    fuse: bool = True,
    memory_limit: int | None = None,
    precision: str | None = None,
    frozen: bool = False,
    memory_format: torch.memory_format | None = None,
    report: Report | None = None,
) -> Model:
    """Makes the model's convolution layers run tilefold's kernels, in place, and returns the model.

    It keeps its parameters, hooks and `state_dict` keys. A warning lists the layers left to PyTorch, with the reasons.
    Quantised layers stay so.

    Args:
        fuse: with autograd off, records what the model does around its convolutions, and runs it as fused graphs.
            In training on CUDA, keeps its inner tensors channels-last. False converts layer by layer.
        memory_limit: the most bytes that a recorded call may allocate, with its result. Graphs then run in tiles where
            they must, with the same result. A call that cannot keep it raises a ValueError, which names the least that
            would do. With none, graphs tile where they would not fit in a GPU's free memory.
        precision: "fp8" lets the graphs' wide 16-bit convolutions multiply in e4m3, on a GPU from sm_89 on. Each then
            errs by about 4%.
        frozen: keeps the weights packed between calls, and packs them again when they are seen to have changed.
        memory_format: `torch.channels_last` makes every converted layer give channels-last, in any rank; on CUDA,
            group norm and instance norm then keep that layout too. `torch.contiguous_format` gives channels-first. By
            default a layer's output is laid out as PyTorch's is.
        report: what `report` returned for this model. The layers that PyTorch ran faster then stay PyTorch's.
            A graph is broken for one only where the report found that to make the whole model faster.
    """
    check_model(model)
    for name, value in (("fuse", fuse), ("frozen", frozen)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}, but must be True or False")
    if memory_format is not None and not isinstance(memory_format, torch.memory_format):
        raise TypeError(f"memory_format is {memory_format!r}, but must be a torch.memory_format or None")
    if precision not in (None, "fp8"):
        raise ValueError(f'precision is {precision!r}, but must be "fp8" or None')
    limit = _checked_limit(memory_limit)
    found = list(convolutions_of(model))
    slower = _slower_layers(report, {name for name, *_ in found})
    chosen = [module for name, module, reason in found if not reason and name not in slower]
    quantized = any(isinstance(module, layers.Layer) and module._tilefold.levels for _, module, _ in found)
    to_fuse = list(fused.modules_to_fuse(model)) if fuse and not quantized else []
    lack = "fuse is False" if not fuse else "the model is quantised" if quantized else "no module of it would record"
    for name, wish in (("memory_limit", memory_limit), ("precision", precision)):
        if wish is not None and not to_fuse:
            raise ValueError(f"{name} is {wish!r}, but only fused graphs can keep one, and {lack}")
    recorded = recorded_in(to_fuse)
    left = [
        f"\n  {name or 'the model'}: {reason}"
        for name, module, reason in found
        if reason and not is_taken_by_graphs(module, reason, recorded)
    ]
    if left:  # before any change, since a warning can be made an error
        warnings.warn("tilefold leaves these layers to PyTorch:" + "".join(left), stacklevel=2)

    levels = {module: module._tilefold.levels for _, module, _ in found if isinstance(module, layers.Layer)}
    chosen += [module for module in levels if levels[module] and module not in chosen]
    revert(model)
    for module in chosen:
        _mix_in(module)
        own = levels.get(module)
        vars(module)["_tilefold"] = layers.Settings(frozen or bool(own), _CHANNELS_LAST[memory_format], own)
    for module in model.modules() if chosen and _CHANNELS_LAST[memory_format] else ():
        if isinstance(module, tuple(_NORMS)):
            _mix_in(module)
    fold_into_quantized_layers(model)
    left_by_graphs = tuple(module for name, module, _ in found if report and name in report.handed_back)
    guards = bool(chosen and _CHANNELS_LAST[memory_format])
    recording = fused.Fusion(
        frozen, left_by_graphs, True, guards, limit, precision, _CHANNELS_LAST[memory_format] is None
    )
    for module in to_fuse:
        _fuse(module, recording)
    for module, may_change in dict(fused.modules_to_guard(model) if guards else ()).items():
        if may_change:
            _fuse(module, fused.Fusion(frozen, (), False, True))
        elif not isinstance(module, fused.Fused):
            guard.attach(module)
    return model


def fold_into_quantized_layers(model: nn.Module) -> None:
    for module in model.modules():
        children = module.children() if isinstance(module, nn.Sequential) else ()
        if any(isinstance(child, layers.Layer) and child._tilefold.levels for child in children):
            _mix_in(module)


def revert(model: Model) -> Model:
    """Undoes `convert` and `quantize`, in place, and returns the model."""
    check_model(model)
    for module in model.modules():
        classes.restore(module)
    return model
