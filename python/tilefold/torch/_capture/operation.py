"""One PyTorch call as a piece of graph. A rule makes it once for each kind of call, and later calls look it up."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _core
from .meta import NODE_TYPES, Ints, Meta, dense_strides, suggests_channels_last


class Decline(Exception):
    """The graph cannot serve this call, or not with PyTorch's very result."""


def need(condition: Any) -> None:
    if not condition:
        raise Decline


class Arg:
    """A tensor as a rule sees it. An empty one has no node, and is no input of the operation's graph."""

    def __init__(self, meta: Meta, node: int, index: int) -> None:
        self.meta, self.node, self.index = meta, node, index
        self.shape, self.dtype, self.rank = meta.shape, meta.dtype, len(meta.shape)

    def axis(self, dim: Any) -> int:
        need(type(dim) is int and -self.rank <= dim < self.rank)
        return dim % self.rank


def node_of(arg: Arg | None) -> int | None:
    return None if arg is None else arg.node


class Place(NamedTuple):
    """One record has one of these, and one stream."""

    device: torch.device
    inference: bool


@dataclass(eq=False)
class Operation:
    """The result is a new tensor or, with `target`, replaces the values of the first argument."""

    graph: _core.Graph
    node: int
    meta: Meta
    target: bool = False
    weights: tuple[int, ...] = ()  # the arguments that are a layer's own, and are read where they lie
    convolves: bool = False
    starts: bool = False  # whether it is worth recording even on ordinary tensors
    # For python/native/capture/signature.cpp:
    arguments: tuple[tuple[int, Meta, bool], ...] = ()  # of each input: which tensor, and whether it is a weight
    place: Place | None = None


@dataclass(eq=False)
class Views:
    """The results share the memory of the first argument. None stands for that argument itself."""

    metas: list[Any]
    container: type | None = None
    place: Place | None = None


@dataclass
class Builder:
    """What a rule builds with."""

    device: torch.device
    autocast: torch.dtype | None
    tf32: bool
    fp8: bool = False
    graph: _core.Graph = field(default_factory=_core.Graph)
    args: list[Arg] = field(default_factory=list)

    def argument(self, meta: Meta) -> Arg:
        need(meta.dtype in NODE_TYPES and meta.device == self.device)
        node = self.graph.input(NODE_TYPES[meta.dtype], meta.shape, meta.strides, 16) if meta.shape.numel() else -1
        self.args.append(Arg(meta, node, len(self.args)))
        return self.args[-1]

    def result(self, node: int, dtype: torch.dtype, strides: Ints | bool = False, **traits: Any) -> Operation:
        """True for the strides stands for channels-last, and False for contiguous."""
        shape = self.graph.shape(node)
        strides = dense_strides(shape, strides) if isinstance(strides, bool) else strides
        return Operation(self.graph, node, Meta(torch.Size(shape), strides, dtype, self.device), **traits)

    def ask(self, sample: Callable[..., Tensor], x: Arg, *others: Any) -> tuple[torch.dtype, bool]:
        """The type of PyTorch's result and whether it is channels-last, which vary with device, autocast and release.

        `sample` makes the call on small tensors of 8 channels, which stand for x and for any vectors among the others.
        """
        kinds = tuple(each.dtype if isinstance(each, Arg) else each for each in others)
        return _ask(sample, x.rank, x.dtype, suggests_channels_last(x.meta), kinds, self.device, self.autocast)


@functools.cache
def _ask(
    sample: Callable[..., Tensor],
    rank: int,
    dtype: torch.dtype,
    channels_last: bool,
    others: tuple[Any, ...],
    device: torch.device,
    autocast: torch.dtype | None,
) -> tuple[torch.dtype, bool]:
    shape = (2, 8, 2, 2, 2, 2, 2, 2)[:rank]
    x = torch.empty_strided(shape, dense_strides(shape, channels_last), dtype=dtype, device=device)
    vectors = [torch.empty(8, dtype=each, device=device) if isinstance(each, torch.dtype) else each for each in others]
    y = sample(x, *vectors)
    need(y.dtype in NODE_TYPES)
    return y.dtype, not y.is_contiguous()


Rule = Callable[..., Operation | Views]
RULES: dict[Any, Rule] = {}


def rule(*functions: Any) -> Callable[[Rule], Rule]:
    """A rule takes a Builder and then the call's own arguments, with an Arg for each tensor."""

    def register(translate: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, translate))
        return translate

    return register


def named(*names: str) -> list[Any]:
    """Every spelling of these functions."""
    homes = (torch, Tensor, torch.nn.functional)
    return [getattr(home, name) for name in names for home in homes if hasattr(home, name)]
