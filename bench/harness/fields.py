"""Makes dataclasses from saved JSON, and names the first field that does not have its declared type."""

import dataclasses
import types
import typing
from typing import Any

_WORDS = {float: "a number", int: "a whole number", str: "text", list: "a list", tuple: "a list", dict: "an object"}
_ACCEPTED = {float: (int, float), tuple: (list,)}
_LARGEST_INTEGER = 2**63


def checked(kind: Any, value: Any, place: str = "") -> Any:
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # of one type and None
        return None if value is None else checked(parts[0], value, place)
    form = dict if dataclasses.is_dataclass(kind) else origin
    if type(value) not in _ACCEPTED.get(form, (form,)):
        raise ValueError(f"{place} is {value!r:.40}, but must be {_WORDS[form]}")
    if type(value) is int and abs(value) >= _LARGEST_INTEGER:
        raise ValueError(f"{place} is too large")
    if form is not origin:
        kinds, prefix = {each.name: each.type for each in dataclasses.fields(kind)}, place and f"{place}."
        if unknown := value.keys() - kinds.keys():
            raise ValueError(f"{prefix}{min(unknown):.40} is not a field")
        return kind(**{name: checked(kinds[name], each, prefix + name) for name, each in value.items()})
    if origin is dict:
        return {key: checked(parts[1], each, f"{place}.{key}") for key, each in value.items()}
    if origin not in (list, tuple):
        return value
    parts = parts[:1] * len(value) if origin is list or ... in parts else parts
    if len(parts) != len(value):
        raise ValueError(f"{place} has {len(value)} entries, but must have {len(parts)}")
    return origin(checked(parts[i], each, f"{place}[{i}]") for i, each in enumerate(value))
