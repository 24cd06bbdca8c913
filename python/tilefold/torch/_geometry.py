"""A layer's options as PyTorch states them."""

import functools
from typing import Any, NamedTuple

from .. import _core
from .._options import make_options


class Geometry(NamedTuple):
    transposed: bool
    stride: Any
    padding: Any
    output_padding: Any
    dilation: Any
    groups: int


def _make(geometry: Geometry, activation: Any, precision: str | None) -> _core.Options:
    return make_options(**geometry._asdict(), activation=activation, precision=precision)


_remembered = functools.lru_cache(maxsize=1024)(_make)


def options_for(geometry: Geometry, activation: Any, precision: str | None) -> _core.Options:
    try:
        return _remembered(geometry, activation, precision)
    except TypeError:  # a list cannot be a key; a wrong type raises again below
        pass
    return _make(geometry, activation, precision)
