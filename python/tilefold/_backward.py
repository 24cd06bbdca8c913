"""A layer's gradients in one native call, for tilefold.torch's autograd. docs/training.md has the formulas."""

import functools
from dataclasses import dataclass
from typing import Any

from . import _core, _nvrtc
from ._frameworks import CPU, Framework, Layout, Tensor, framework_of, optional_view

Wanted = tuple[bool, bool, bool, bool]  # dx, dw, dbias, dresidual

_NOTHING = (0, None)


@dataclass(frozen=True, slots=True, eq=False)
class BackwardPlan:
    native: _core.Backward
    outputs: tuple[Layout | None, ...]  # as in `Wanted`
    input_gradient: tuple[str, str] | None  # the algorithm and its detail
    weight_gradient: tuple[str, str] | None
    workspace_bytes: int
    on_reference: bool

    def compile(self) -> None:
        self.native.compile()


@functools.lru_cache(maxsize=2048)
def backward_plan_for(
    framework: Framework,
    threads: int,
    options: _core.Options,
    x: Layout,
    w: Layout,
    dy: Layout,
    y: Layout | None,
    preactivation: Layout | None,
    wanted: Wanted,
    float32: tuple[bool, bool],
    channels_last: bool | None,
) -> BackwardPlan:
    """The plan for these layouts. `threads` is 0 on CUDA."""
    if dy[3] != CPU:
        _nvrtc.preload()
    openmp_threads = threads if framework.openmp else 0
    native = _core.Backward(options, x, w, dy, y, preactivation, wanted, float32, channels_last, openmp_threads)
    outputs, info = tuple(each and (*each, dy[3], 0) for each in native.outputs()), native.info()
    return BackwardPlan(native, outputs, *info, any(each and each[0] == "reference" for each in info[:2]))


def prepare_backward(
    options: _core.Options,
    x: Tensor,
    w: Tensor,
    dy: Tensor,
    wanted: Wanted,
    channels_last: bool | None = None,
    y: Tensor = None,
    float32: tuple[bool, bool] = (False, False),
    framework: Framework | None = None,
) -> BackwardPlan:
    """The plan that `backward` follows when it is given no preactivation. Give the `framework` of `Bare` tensors."""
    framework = framework or framework_of(dy, "dy")
    tensors = {"x": x, "w": w, "dy": dy, "y": y}
    layouts = [optional_view(framework, tensor, name)[1] for name, tensor in tensors.items()]
    threads = framework.threads() if layouts[2][3] == CPU else 0
    return backward_plan_for(framework, threads, options, *layouts, None, wanted, float32, channels_last)


def backward(
    options: _core.Options,
    x: Tensor,
    w: Tensor,
    dy: Tensor,
    wanted: Wanted,
    y: Tensor = None,
    preactivation: Tensor = None,
    float32: tuple[bool, bool] = (False, False),
    channels_last: bool | None = None,
    fast_only: bool = False,
) -> Any:
    """dx, dw, dbias and dresidual of the layer that `options` describes, with None for each that is not wanted.

    All tensors are NumPy's or all PyTorch's. The results are new and dense, and autograd knows nothing of them. dw has
    w's strides if those are dense, and is contiguous otherwise.

    Args:
        y, preactivation: with an activation, the layer's output or else what it would be without the activation.
        float32: whether dw and dbias are float32 rather than of dy's type.
        channels_last: the format of dx and dresidual. By default they are channels-last if x's channel stride is 1 or,
            where x has one channel, if the layer's output is.
        fast_only: gives None in place of running on the reference loops.
    """
    framework = framework_of(dy, "dy")
    view = framework.view
    x_view, w_view, dy_view = view(x, "x"), view(w, "w"), view(dy, "dy")
    y_view = _NOTHING if y is None else view(y, "y")
    z_view = _NOTHING if preactivation is None else view(preactivation, "preactivation")
    device = dy_view[1][3]
    threads, stream = (framework.threads(), 0) if device == CPU else (0, framework.stream(device))
    plan = backward_plan_for(
        framework,
        threads,
        options,
        x_view[1],
        w_view[1],
        dy_view[1],
        y_view[1],
        z_view[1],
        wanted,
        float32,
        channels_last,
    )
    if fast_only and plan.on_reference:
        return None
    dx, dw, dbias, dresidual = [_NOTHING if each is None else framework.empty(each, dy) for each in plan.outputs]
    # On the CPU, the library lends its own.
    workspace = framework.scratch(plan.workspace_bytes, device) if plan.workspace_bytes and device != CPU else _NOTHING
    plan.native.run(
        x_view[0],
        w_view[0],
        dy_view[0],
        y_view[0],
        z_view[0],
        dx[0],
        dw[0],
        dbias[0],
        dresidual[0],
        workspace[0],
        stream,
    )
    return dx[1], dw[1], dbias[1], dresidual[1]
