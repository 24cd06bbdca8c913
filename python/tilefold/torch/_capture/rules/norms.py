"""Norms, and the reductions that models make their own from."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..meta import NODE_TYPES, Ints, dense_strides, lies_as, pointwise_strides, strides_in, suggests_channels_last
from ..operation import Arg, Builder, Operation, named, need, node_of, rule
from .index_maps import Edge
from .pointwise import Fn, Term, Terms

# Each term of a sum is a node of the graph.
_MOST_TERMS = 16


def _mask(axes: Any) -> int:
    return sum(1 << axis for axis in axes)


def _per_channel(b: Builder, x: Arg, *vectors: Arg | None) -> list[Any]:
    need(all(each is None or each.shape == x.shape[1:2] for each in vectors))
    return [each and b.graph.per_channel(each.node, x.rank) for each in vectors]


def _indices(*args: Arg | None) -> tuple[int, ...]:
    return tuple(each.index for each in args if each)


def _is_standard(x: Arg) -> bool:
    """PyTorch's kernels differ in what they make of other layouts."""
    channels_last = suggests_channels_last(x.meta)
    return lies_as(x.meta, dense_strides(x.shape, channels_last)) and not (
        channels_last and lies_as(x.meta, dense_strides(x.shape))
    )


def _sample_group_norm(x: Tensor, weight: Any, bias: Any) -> Tensor:
    return F.group_norm(x, 2, weight, bias)


@rule(F.group_norm)
def _group_norm(
    b: Builder, x: Arg, num_groups: int, weight: Arg | None = None, bias: Arg | None = None, eps: float = 1e-5
) -> Operation:
    need(x.rank > 2 and x.shape[1] % num_groups == 0 and math.prod(x.shape) > num_groups)
    dtype, channels_last = b.ask(_sample_group_norm, x, weight, bias)
    scale, shift = _per_channel(b, x, weight, bias)
    node = b.graph.standardize(
        x.node, _mask(range(2, x.rank)), x.shape[1] // num_groups, eps, scale, shift, NODE_TYPES[dtype]
    )
    return b.result(node, dtype, channels_last, weights=_indices(weight, bias), starts=True)


def _sample_instance_norm(x: Tensor, weight: Any, bias: Any) -> Tensor:
    return F.instance_norm(x, None, None, weight, bias)


@rule(F.instance_norm)
def _instance_norm(
    b: Builder,
    x: Arg,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Arg | None = None,
    bias: Arg | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Operation:
    need(use_input_stats and running_mean is None and running_var is None and math.prod(x.shape[2:]) > 1)
    dtype, channels_last = b.ask(_sample_instance_norm, x, weight, bias)
    scale, shift = _per_channel(b, x, weight, bias)
    node = b.graph.standardize(x.node, _mask(range(2, x.rank)), 1, eps, scale, shift, NODE_TYPES[dtype])
    return b.result(node, dtype, channels_last, weights=_indices(weight, bias), starts=True)


@rule(F.batch_norm)
def _batch_norm(
    b: Builder,
    x: Arg,
    running_mean: Arg | None,
    running_var: Arg | None,
    weight: Arg | None = None,
    bias: Arg | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Operation:
    """In training only with no running statistics to update, as where a layer standardises its weights."""
    need(bool(running_mean) == bool(running_var) == (not training) and x.rank > 2 and eps > 0 and _is_standard(x))
    vectors = running_mean, running_var, weight, bias
    dtype, channels_last = b.ask(F.batch_norm, x, *vectors, training)
    mean, variance, scale, shift = _per_channel(b, x, *vectors)
    if training:
        need(math.prod(x.shape) > x.shape[1])
        node = b.graph.standardize(x.node, _mask((0, *range(2, x.rank))), 1, eps, scale, shift, NODE_TYPES[dtype])
    else:
        node = b.graph.normalize(x.node, mean, variance, eps, scale, shift, NODE_TYPES[dtype])
    return b.result(node, dtype, channels_last, weights=_indices(*vectors), starts=True)


def _last_axes(x: Arg, normalized_shape: Any, *affine: Arg | None) -> int:
    shape = tuple(normalized_shape)
    need(shape and x.shape[-len(shape) :] == shape and all(each is None or each.shape == shape for each in affine))
    return _mask(range(x.rank - len(shape), x.rank))


def _sample_over_last(x: Tensor, function: Any, *affine: Any) -> Tensor:
    return function(x.new_empty(2, 8), (8,), *affine)


@rule(F.layer_norm)
def _layer_norm(
    b: Builder, x: Arg, normalized_shape: Any, weight: Arg | None = None, bias: Arg | None = None, eps: float = 1e-5
) -> Operation:
    axes, (dtype, _) = (
        _last_axes(x, normalized_shape, weight, bias),
        b.ask(_sample_over_last, x, F.layer_norm, weight, bias),
    )
    node = b.graph.standardize(x.node, axes, 1, eps, node_of(weight), node_of(bias), NODE_TYPES[dtype])
    return b.result(node, dtype, weights=_indices(weight, bias))


@rule(F.rms_norm)
def _rms_norm(
    b: Builder, x: Arg, normalized_shape: Any, weight: Arg | None = None, eps: float | None = None
) -> Operation:
    need(eps is not None or x.dtype is torch.float32)  # releases differ in the default for 16-bit types
    axes, (dtype, _) = _last_axes(x, normalized_shape, weight), b.ask(_sample_over_last, x, F.rms_norm, weight)
    square, eps = b.graph.mean_square(x.node, axes), torch.finfo().eps if eps is None else eps
    node = b.graph.normalize(x.node, None, square, eps, node_of(weight), None, NODE_TYPES[dtype])
    order = tuple(sorted(range(x.rank - 1, -1, -1), key=x.meta.strides.__getitem__))
    small = tuple(min(extent, 2) for extent in x.shape)
    order = _ask_rms_order(small, order, len(normalized_shape), x.dtype, weight and weight.dtype, b.device)
    return b.result(node, dtype, strides_in(order, x.shape), weights=_indices(weight))


@functools.cache
def _ask_rms_order(
    shape: Ints, order: Ints, axes: int, dtype: torch.dtype, of_weight: Any, device: torch.device
) -> Ints:
    """Some of its kernels keep any layout, some the standard ones, and some none."""
    x = torch.empty_strided(shape, strides_in(order, shape), dtype=dtype, device=device)
    y = F.rms_norm(x, shape[-axes:], of_weight and torch.empty(shape[-axes:], dtype=of_weight, device=device))
    return tuple(sorted(range(len(shape) - 1, -1, -1), key=y.stride))


def _sample_reduction(x: Tensor, function: Any) -> Tensor:
    return function(x, dim=-1)


@rule(F.normalize)
def _normalize(b: Builder, x: Arg, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: Any = None) -> Operation:
    need(p == 2 and out is None)
    axis, (dtype, _) = x.axis(dim), b.ask(_sample_reduction, x, F.normalize)
    t = Terms(b, dtype)
    length = t(Fn.sqrt, t(Fn.multiply, Term(b.graph.mean_square(x.node, 1 << axis)), x.shape[axis]))
    y = t(Fn.multiply, x, t(Fn.divide, 1, t(Fn.maximum, length, eps)), last=True)
    kept = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    lengths = x.meta._replace(
        strides=tuple(0 if i == axis and x.shape[i] > 1 else s for i, s in enumerate(dense_strides(kept)))
    )
    return b.result(y.node, dtype, pointwise_strides(x.shape, [x.meta, lengths]))


def _add_up(t: Terms, x: Arg, axes: list[int]) -> Term:
    """Models count with sums, which a mean times a number would not give exactly. So a longer one is PyTorch's."""
    need(math.prod(x.shape[axis] for axis in axes) <= _MOST_TERMS)
    terms = [x.node]
    for axis in axes:
        terms = [
            t.graph.remap(each, axis, 1, (1, i, 1), Edge.replicate) for each in terms for i in range(x.shape[axis])
        ]
    total = functools.reduce(functools.partial(t, Fn.add), map(Term, terms))
    return Term(t.graph.cast(total.node, t.type))


def _reduce(name: str, b: Builder, x: Arg, dim: Any, keepdim: bool, correction: Any = 0) -> Operation:
    axes = [x.axis(each) for each in (dim if isinstance(dim, (list, tuple)) else [dim])]
    count = math.prod(x.shape[axis] for axis in axes)
    need(axes and len(set(axes)) == len(axes) and type(keepdim) is bool and count > correction)
    dtype, _ = b.ask(_sample_reduction, x, getattr(torch, name))
    t, spreads = Terms(b, dtype), name in ("var", "std")
    if name == "sum":
        y = _add_up(t, x, axes)
    else:
        y = Term(b.graph.statistic(x.node, spreads, _mask(axes)))
        y = t(Fn.multiply, y, count / (count - correction), last=name != "std")
    y = t(Fn.sqrt, y, last=True) if name == "std" else y
    return b.result(
        y.node if keepdim else b.graph.reshape(y.node, [n for i, n in enumerate(x.shape) if i not in axes]), dtype
    )


def _total(name: str, b: Builder, x: Arg, dim: Any, keepdim: bool = False) -> Operation:
    return _reduce(name, b, x, dim, keepdim)


def _spread(
    name: str,
    b: Builder,
    x: Arg,
    dim: Any,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Operation:
    need(unbiased is None or correction is None)
    # There PyTorch keeps the variance in double, and so has deviations whose squares float32 cannot hold.
    need(name != "std" or b.device.type != "cpu" or x.dtype is torch.float16)
    return _reduce(name, b, x, dim, keepdim, correction if correction is not None else int(unbiased is not False))


for _name, _translate in (("mean", _total), ("sum", _total), ("var", _spread), ("std", _spread)):
    rule(*named(_name))(functools.partial(_translate, _name))


def _sample_global_pool(x: Tensor, function: Any) -> Tensor:
    return function(x, 1)


def _global_pool(function: Any, rank: int, b: Builder, x: Arg, output_size: Any) -> Operation:
    need(x.rank == rank + 2 and (output_size == 1 or tuple(output_size) == (1,) * rank))
    dtype, _ = b.ask(_sample_global_pool, x, function)
    node = b.graph.cast(b.graph.statistic(x.node, False, _mask(range(2, x.rank))), NODE_TYPES[dtype])
    return b.result(node, dtype, suggests_channels_last(x.meta))


for _rank, _function in enumerate((F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d), 1):
    rule(_function)(functools.partial(_global_pool, _function, _rank))
