"""Finds the places where a module's own `forward` has been put aside.

Offloading libraries keep the bound method, set a wrapper on the instance, and later assign the method back.
A bound method knows nothing of a later change of class, so converting and reverting must replace it.
"""

import functools
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

_DEPTH = 4  # from the module, through a registry of hooks and its list, to one hook's attribute


def _children(value: Any) -> Iterator[tuple[Any, Callable[[Any], None] | None]]:
    """What the value holds, and how to replace each if that can be done."""
    if isinstance(value, CellType):
        if value != CellType():
            yield value.cell_contents, functools.partial(setattr, value, "cell_contents")
        return
    if isinstance(value, FunctionType):
        yield from ((cell, None) for cell in value.__closure__ or ())
    if isinstance(value, (list, dict)):
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        yield from ((each, functools.partial(value.__setitem__, key)) for key, each in items)
    elif type(attributes := getattr(value, "__dict__", None)) is dict:
        yield from _children(attributes)


def holders_of_forward(module: Any) -> list[Callable[[Any], None]]:
    """For each place that holds the bound `forward` of the module's class, the function that replaces it there."""
    if "forward" not in vars(module):
        return []
    kind: Any = type(module)
    found, level, seen = [], [module], {id(module)}
    for _ in range(_DEPTH):
        children, level = [child for value in level for child in _children(value)], []
        for value, replace in children:
            if isinstance(value, MethodType):
                if replace and value.__self__ is module and value.__func__ is kind.forward:
                    found.append(replace)
            elif id(value) not in seen and not isinstance(value, (nn.Module, Tensor, type, type(functools))):
                seen.add(id(value))
                level.append(value)
    return found
