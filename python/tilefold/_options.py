"""From the options as users write them to the library's. Types are checked here, and values by the library."""

import functools
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from . import _core

PerAxis = int | Sequence[int]
Padding = int | Sequence[int] | Sequence[Sequence[int]] | str
Activation = str | tuple[str] | tuple[str, float] | tuple[str, float, float] | None
WeightLayout = tuple[str, Sequence[int]] | None

_MAX_AXES = 3
_FIXED = _core.PaddingMode.fixed
_PADDING_MODES = {
    "valid": _FIXED,
    "same": _core.PaddingMode.same_upper,
    "same_upper": _core.PaddingMode.same_upper,
    "same_lower": _core.PaddingMode.same_lower,
}
_PARAMETERS = {"leaky_relu": ("slope",), "clamp": ("lo", "hi")}
_DEFAULT_SLOPE = 0.01  # PyTorch's and ONNX's

# Equal options become one object, so that plans are looked up by its identity.
_interned = functools.lru_cache(maxsize=1024)(_core.Options)


def integer(value: Any, name: str, rule: str = "an int", whole: Any = None, bits: int = 64) -> int:
    """`value` as an int. `whole` is the argument that it is a part of."""
    if type(value) is not int:
        try:
            if isinstance(value, bool):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} is {value if whole is None else whole!r}, but must be {rule}") from None
    if value.bit_length() >= bits:
        raise ValueError(f"{name} is {value if whole is None else whole!r}, but must fit in {bits} bits")
    return value


def _is_list(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return True
    return not isinstance(value, (int, str, bytes, set, dict)) and isinstance(value, Iterable) and _has_length(value)


def _has_length(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0


def per_axis(value: Any, name: str, rule: str = "an int or one int per spatial axis") -> tuple[int, ...]:
    if not _is_list(value):
        return (integer(value, name, rule),)
    if not 1 <= len(value) <= _MAX_AXES:
        raise ValueError(f"{name} is {value!r}, but must be {rule}")
    return tuple([integer(each, name, rule, value) for each in value])


def integers(value: Any, name: str, rule: str = "a sequence of ints") -> tuple[int, ...]:
    if not _is_list(value):
        raise TypeError(f"{name} is {value!r}, but must be {rule}")
    return tuple([integer(each, name, rule, value) for each in value])


def _padding(value: Any) -> tuple[tuple[int, ...], tuple[int, ...], _core.PaddingMode]:
    if isinstance(value, str):
        if value not in _PADDING_MODES:
            raise ValueError(f"padding is {value!r}, but its name must be one of {', '.join(_PADDING_MODES)}")
        return (), (), _PADDING_MODES[value]
    rule = "an int, one int or (begin, end) pair per spatial axis, or a name"
    if not _is_list(value) or not any(map(_is_list, value)):
        return per_axis(value, "padding", rule), (), _FIXED
    pairs = [each if _is_list(each) else (each, each) for each in value]
    if len(pairs) > _MAX_AXES or any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding is {value!r}, but must be {rule}")
    begin, end = (tuple(integer(pair[side], "padding", rule, value) for pair in pairs) for side in (0, 1))
    return begin, end, _FIXED


def _number(value: Any, name: str, whole: Any, rule: str) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {whole!r}, but {rule}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is {whole!r}, but must fit in a float") from None


def parse_activation(value: Any, name: str) -> tuple[Any, ...] | None:
    """The activation's name, and then its parameters."""
    if value is None:
        return None
    parts = (value,) if isinstance(value, str) else value
    if not isinstance(parts, (tuple, list)) or not parts or not isinstance(parts[0], str):
        raise TypeError(f"{name} is {value!r}, but must be a name, or a tuple of a name and its parameters")
    kind, *given = parts
    if kind == "leaky_relu" and not given:
        given = [_DEFAULT_SLOPE]
    wanted = _PARAMETERS.get(kind, ())
    if len(given) != len(wanted):
        rule = f"must be ({kind!r}, {', '.join(wanted)})" if wanted else "only leaky_relu and clamp take parameters"
        raise ValueError(f"{name} is {value!r}, but {rule}")
    return kind, *[_number(each, name, value, "its parameters must be numbers") for each in given]


def _activation(value: Any, name: str) -> tuple[Any, ...] | None:
    parsed = parse_activation(value, name)
    return parsed and (*parsed, 0.0, 0.0)[:3]


def _name(value: Any, name: str) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{name} is {value!r}, but must be a name or None")
    return value


def _blocking(layout: Any, weights: Any, buffers: Any) -> tuple[Any, ...]:
    if weights is not None:
        rule = 'a name and the shape that to_layout was given, such as ("FRACTAL_Z", (64, 32, 3, 3))'
        if not isinstance(weights, (tuple, list)) or len(weights) != 2 or not isinstance(weights[0], str):
            raise TypeError(f"weight_layout is {weights!r}, but must be {rule}")
        weights = weights[0], integers(weights[1], "the shape in weight_layout")
    sizes = () if buffers is None else integers(buffers, "buffers")
    if buffers is not None and len(sizes) != 2:
        raise ValueError(f"buffers is {buffers!r}, but must be the bytes of the input buffer and of the accumulator")
    return _name(layout, "layout"), weights, sizes


def make_options(
    transposed: bool,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    input_activation: Activation = None,
    output_scale: float = 1.0,
    activation: Activation = None,
    precision: str | None = None,
    algorithm: str | None = None,
    workspace_limit: int | None = None,
    output_padding: PerAxis = 0,
    output_shape: PerAxis | None = None,
    *,
    layout: str | None = None,
    weight_layout: WeightLayout = None,
    buffers: Sequence[int] | None = None,
    upsample: PerAxis = 1,
) -> _core.Options:
    if workspace_limit is not None:
        workspace_limit = integer(workspace_limit, "workspace_limit", "a number of bytes or None")
        if workspace_limit < 0:
            raise ValueError(f"workspace_limit is {workspace_limit}, but must not be negative")
    return _interned(
        _blocking(layout, weight_layout, buffers),
        transposed,
        per_axis(stride, "stride"),
        *_padding(padding),
        per_axis(dilation, "dilation"),
        integer(groups, "groups"),
        per_axis(output_padding, "output_padding"),
        () if output_shape is None else per_axis(output_shape, "output_shape"),
        _activation(input_activation, "input_activation"),
        _number(output_scale, "output_scale", output_scale, "must be a number"),
        _activation(activation, "activation"),
        _name(precision, "precision"),
        _name(algorithm, "algorithm"),
        workspace_limit,
        per_axis(upsample, "upsample"),
    )
