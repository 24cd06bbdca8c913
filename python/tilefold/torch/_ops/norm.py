"""Group norm that leaves a dense channels-last CUDA tensor so, in both passes."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import Function

from ... import _core, _nvrtc
from ..._frameworks import Layout
from ..._frameworks.torch import DTYPE_NAMES, TORCH, is_tracked
from .routing import is_direct

_DTYPES = ("float32", "float16", "bfloat16")


class _Plan(NamedTuple):
    native: _core.Norm
    x: Layout
    y: Layout
    statistics: Layout
    parameter: Layout | None
    workspace_bytes: int
    groups: int
    eps: float


def _is_dense_channels_last(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    dense = 1
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if shape[axis] > 1 and strides[axis] != dense:
            return False
        dense *= shape[axis]
    return True


@functools.lru_cache(maxsize=1024)
def _plan_for(x: Layout, weight: Layout | None, bias: Layout | None, groups: int, eps: float, y: str) -> _Plan | None:
    """None where the call is PyTorch's, to run or to refuse."""
    shape, strides, dtype, device, misalignment = x
    if len(shape) < 3 or min(shape) == 0 or max(shape[2:]) == 1 or not _is_dense_channels_last(shape, strides):
        return None
    batch, channels = shape[:2]
    if dtype not in _DTYPES or misalignment or groups < 1 or channels % groups:
        return None
    parameters = {each[:4] for each in (weight, bias) if each}
    suitable = [{((channels,), (1,), each, device)} for each in (dtype, "float32")]
    if (parameters and parameters not in suitable) or batch * channels > _core.Norm.most_planes:
        return None
    _nvrtc.preload()
    shape, strides = tuple(shape), tuple(strides)
    x, output = (shape, strides, dtype, device, 0), (shape, strides, y, device, 0)
    parameter = ((channels,), (1,), parameters.pop()[2], device, 0) if parameters else None
    native = _core.Norm(x, output, parameter, groups, eps)
    statistics = (2 * batch * groups,), (1,), "float32", device, 0
    return _Plan(native, x, output, statistics, parameter, native.workspace_bytes(), groups, eps)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    if tensor.stride() == layout[1] and tensor.data_ptr() % 16 == 0:
        return tensor
    return TORCH.empty(layout, tensor)[1].copy_(tensor)


def _run(name: str, plan: _Plan, *addresses: int) -> None:
    device = plan.x[3]
    workspace = TORCH.scratch(plan.workspace_bytes, device)
    with _RecordFunctionFast(name):
        plan.native.run(*addresses, workspace[0], TORCH.stream(device))  # type: ignore[call-arg]


def _forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, plan: _Plan) -> tuple[Tensor, Tensor]:
    y, statistics = TORCH.empty(plan.y, x), TORCH.empty(plan.statistics, x)
    _run("tilefold.group_norm", plan, x.data_ptr(), 0, y[0], statistics[0], _address(weight), _address(bias), 0, 0)
    return y[1], statistics[1]


def _recorded_backward(dy: Tensor, tensors: list[Any], needs: tuple[bool, ...], plan: _Plan) -> list[Tensor | None]:
    """PyTorch's, which has derivatives of its own."""
    with_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that a parameter's gradient leaves out what reaches it through x.
        tensors = [each if each is None else each.view_as(each) for each in tensors]
        x, weight, bias = (each if each is None else each.float().contiguous() for each in tensors)
        y = torch.group_norm(x, plan.groups, weight, bias, plan.eps).to(dy.dtype)
        wanted = [each for each, needed in zip(tensors, needs, strict=False) if needed]
        gradients = iter(torch.autograd.grad(y, wanted, dy, create_graph=with_graph))
    return [next(gradients) if needed else None for needed in needs]


class _Normalization(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, plan: _Plan) -> Tensor:
        y, statistics = _forward(x, weight, bias, plan)
        ctx.plan = plan
        ctx.save_for_backward(x, weight, bias, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, statistics = ctx.saved_tensors
        plan, needs = ctx.plan, ctx.needs_input_grad
        if torch.is_grad_enabled() or not is_direct(dy, x, weight, statistics):
            return tuple(_recorded_backward(dy, [x, weight, bias], needs, plan))
        x, dy = _laid_out(x, plan.x), _laid_out(dy, plan.y)  # a hook on saved tensors may have moved x
        dx = TORCH.empty(plan.x, x)
        dweight, dbias = (TORCH.empty(plan.parameter, x) if needed else (0, None) for needed in needs[1:3])
        addresses = x.data_ptr(), dy.data_ptr(), dx[0], statistics.data_ptr(), _address(weight), 0, dweight[0], dbias[0]
        _run("tilefold.group_norm_backward", plan, *addresses)
        return dx[1], dweight[1], dbias[1], None


_record = super(Function, _Normalization).apply  # as in autograd.py


def normalize(x: Tensor, weight: Any, bias: Any, groups: int, eps: float, dtype: torch.dtype) -> Tensor | None:
    """Of plain tensors, with a result of `dtype`. None for a call that is PyTorch's."""
    layouts = [each if each is None else TORCH.view(each, "a norm's tensor")[1] for each in (x, weight, bias)]
    plan = _plan_for(*layouts, groups, eps, DTYPE_NAMES[dtype])
    if plan is None:
        return None
    return _record(x, weight, bias, plan) if is_tracked((x, weight, bias)) else _forward(x, weight, bias, plan)[0]
