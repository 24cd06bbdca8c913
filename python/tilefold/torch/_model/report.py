"""`report`. All is measured on two copies of the model, of which one is converted."""

import copy
import dataclasses
import functools
import itertools
import math
import random
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ... import _core
from ..._core import Plan
from ..._frameworks.torch import TORCH
from .._ops.casts import autocast, autocast_dtype
from .._ops.kernels import options_for
from .._ops.recipe import Recipe
from .convert import check_model, convert, convolutions_of, revert
from .findings import LayerReport, ModelReport, Report

_ROUNDS = 3
_LAYER_ROUND_SECONDS, _MODEL_ROUND_SECONDS = 0.004, 0.05

Call = Callable[[], Any]


@contextmanager
def _keeping_random_state(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class _CopyingResults(torch.overrides.TorchFunctionMode):
    """deepcopy refuses a tensor that autograd has made, such as the weight of `torch.nn.utils.weight_norm`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return _leaf(args[0])
        return function(*args, **kwargs or {})


def _floats(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor) and each.is_floating_point()]


def _error(ours: Any, theirs: Any) -> float | None:
    """The norm of the difference, relative to that of PyTorch's values."""
    pairs = [(a.detach().double(), b.detach().double()) for a, b in zip(_floats(ours), _floats(theirs), strict=False)]
    if not pairs or any(a.shape != b.shape for a, b in pairs):
        return None
    difference = math.hypot(*[float((a - b).norm()) for a, b in pairs])
    return difference / (math.hypot(*[float(b.norm()) for _, b in pairs]) or 1)


class _Bench:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def bind(self, module: nn.Module, function: Any, args: Any, kwargs: Any) -> Call:
        """A call on copies of the arguments. It gives the outputs, and then the gradients if those are measured."""
        args, kwargs = tree_map_only(Tensor, _leaf, (args, kwargs))
        sources = [each for each in (*_floats((args, kwargs)), *module.parameters()) if each.requires_grad]

        def call() -> Any:
            y = function(*args, **kwargs)
            outputs = [each for each in _floats(y) if each.requires_grad]
            if not (outputs and sources):
                return y
            # The older weight norm is recorded before a layer's `forward`, so that part of the graph is used again.
            return y, torch.autograd.grad(
                outputs, sources, [each.detach() for each in outputs], True, allow_unused=True
            )

        return call

    def timed(self, call: Call, count: int = 1) -> tuple[float, Any]:
        def now() -> float:
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            return time.perf_counter()

        start = now()
        for _ in range(count - 1):
            call()
        result = call()
        return (now() - start) / count, result

    def seconds(self, call: Call, round_seconds: float) -> float:
        count = math.ceil(round_seconds / self.timed(call)[0])
        return min(self.timed(call, count)[0] for _ in range(_ROUNDS))

    def peak_bytes(self, call: Call) -> int:
        """The most that the call holds of PyTorch's allocator. Only the profiler knows that on the CPU too."""
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            call()
        events = [
            (event.start_ns(), event.nbytes())
            for event in profile.kineto_results.events()
            if event.name() == "[memory]" and event.device_type().name.lower() == self.device.type
        ]
        return max(itertools.accumulate((size for _, size in sorted(events)), initial=0))

    def whole(self, model: nn.Module, inputs: Any) -> tuple[ModelReport, Any]:
        first, values = self.timed(self.bind(model, model, inputs, {}))
        values = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), values)
        call = self.bind(model, model, inputs, {})
        seconds = self.seconds(call, _MODEL_ROUND_SECONDS)
        return ModelReport(seconds, first, self.peak_bytes(call)), values

    def visit(self, model: nn.Module, names: list[str], inputs: Any, visitor: Callable[..., None]) -> None:
        """Calls the model, and `visitor` with the name, the layer and the arguments of each call of these layers."""
        for name in names:
            layer = model.get_submodule(name)
            if not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_hook(lambda *call, name=name: visitor(name, *call[:3]), with_kwargs=True)
        model(*tree_map_only(Tensor, _leaf, inputs))


def _plan(layer: Any, call: Call) -> Plan | None:
    """Found by listening in on the layer, since a subclass may pad the input first."""
    heard, prepare = [], layer._tilefold_prepare
    layer._tilefold_prepare = lambda *args: heard.append(prepare(*args)) or heard[-1]  # type: ignore[func-returns-value]
    call()
    del layer._tilefold_prepare
    if not heard:
        return None
    (x, geometry), settings = heard[0], layer._tilefold
    x, w = x.as_subclass(Tensor), layer.weight
    x = autocast(x if x.dim() == w.dim() else x.unsqueeze(0), autocast_dtype(x))
    options = options_for(Recipe(geometry, None, settings.channels_last), x, w)
    return _core.plan(options, TORCH, x, w, None, None, None, not settings.kept.packed.bytes)


def _layers(
    bench: _Bench, theirs: nn.Module, ours: nn.Module, reasons: dict[str, Any], inputs: Any
) -> tuple[tuple[LayerReport, ...], int]:
    """Also gives the bytes of the packed weights."""
    seconds: tuple[dict[str, float], dict[str, float]] = ({}, {})
    errors: dict[str, list[float]] = {name: [] for name in reasons}
    plans: dict[str, dict[str, Plan]] = {name: {} for name in reasons}  # one for each packed format

    def measure(converted: bool, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        call = bench.bind(layer, layer.forward, args, kwargs)
        if converted:
            twin = theirs.get_submodule(name)
            errors[name].append(_error(call(), bench.bind(twin, twin.forward, args, kwargs)()) or 0.0)
            if plan := _plan(layer, call):
                plans[name][plan.packed_format] = plan
        seconds[converted][name] = seconds[converted].get(name, 0) + bench.seconds(call, _LAYER_ROUND_SECONDS)

    bench.visit(theirs, list(reasons), inputs, functools.partial(measure, False))
    bench.visit(ours, [name for name in reasons if not reasons[name]], inputs, functools.partial(measure, True))
    layers = tuple(
        LayerReport(
            name,
            seconds[False].get(name),
            seconds[True].get(name),
            max(errors[name], key=lambda error: (math.isnan(error), error), default=None),
            ", ".join(sorted({plan.algorithm for plan in plans[name].values()}))
            or ("PyTorch's" if name in seconds[True] else ""),
            reason or ("" if name in seconds[True] else "the model did not call it"),
        )
        for name, reason in reasons.items()
    )
    return layers, sum(plan.packed_bytes for each in plans.values() for plan in each.values())


def report(
    model: nn.Module,
    *inputs: Any,
    frozen: bool = False,
    memory_format: torch.memory_format | None = None,
    backward: bool = False,
) -> Report:
    """Prints what `convert` would do for `model(*inputs)`, layer by layer and in all, and returns it for `convert`.

    The model, the inputs and the random generators are left as they were.

    Args:
        frozen, memory_format: as for `convert`.
        backward: measures the forward and the backward pass together.
    """
    check_model(model)
    if not isinstance(backward, bool):
        raise TypeError(f"backward is {backward!r}, but must be True or False")
    devices = [tensor.device for tensor in (*_floats(inputs), *model.parameters())]
    device = next((each for each in devices if each.type == "cuda"), torch.device("cpu"))
    with _CopyingResults():
        theirs, ours = revert(copy.deepcopy(model)), copy.deepcopy(model)
    bench, reasons = _Bench(device), {name: reason for name, _, reason in convolutions_of(theirs)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "tilefold leaves")  # the table says so
        convert(ours, frozen=frozen, memory_format=memory_format)
    with torch.set_grad_enabled(backward):
        with _keeping_random_state(device):  # each time, so that both copies draw the same numbers
            before, expected = bench.whole(theirs, inputs)
        with _keeping_random_state(device):
            after, values = bench.whole(ours, inputs)
            layers, packed_bytes = _layers(bench, theirs, ours, reasons, inputs)
    if frozen and not backward:
        after = dataclasses.replace(after, peak_bytes=after.peak_bytes + packed_bytes)
    found = Report(layers, before, after, _error(values, expected))
    print(found)
    return found
