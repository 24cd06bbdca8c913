"""Makes the classes that converted modules have, so that a program hardly notices them.

Each derives from the module's own class. No `__init_subclass__` or metaclass of the user's hears of it, since those
register classes, wrap their methods and reset their settings. One that is made from a class of PyTorch's also compares
equal to that, and finds its entries in tables.
"""

import abc
import functools
from typing import Any


def _stands_for(kind: Any) -> Any:
    """A class that others derive from one of these stands only for itself."""
    return vars(kind).get("_tilefold_original", kind)


def _equal_of(kind: Any) -> Any:
    """Not a user's class, whose `super()` `torch.compile` follows by searching the resolution order for an equal."""
    original = _stands_for(kind)
    return original if original.__module__.startswith("torch.nn.") else kind


class _Alias(type):
    def __eq__(cls, other: object) -> bool:
        return isinstance(other, type) and _equal_of(cls) is _equal_of(other)

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return type.__hash__(_equal_of(cls))

    def __setattr__(cls, name: str, value: Any) -> None:
        """Data goes where the model's code reads it. A new method stays here, since it may call the one before it."""
        is_data = not (callable(value) or hasattr(value, "__get__") or name.startswith(("__", "_abc_")))
        if is_data and name not in vars(cls) and _stands_for(cls) is not cls:
            setattr(_stands_for(cls), name, value)
        else:
            super().__setattr__(name, value)


class _Unannounced:
    def __init_subclass__(cls, **keywords: Any) -> None:
        if _stands_for(cls) is cls:
            super().__init_subclass__(**keywords)


@functools.cache
def _metaclass_for(theirs: type) -> type:
    if issubclass(theirs, _Alias):
        return theirs
    return _Alias if theirs is type else type(theirs.__name__, (_Alias, theirs), {})


def derive(original: type, bases: tuple[type, ...], attributes: dict[str, Any]) -> type:
    """It has the original's names, since libraries keep tables by those, and torch.fx tells leaves by their module."""
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "__doc__": original.__doc__}
    make: Any = abc.ABCMeta.__new__ if isinstance(original, abc.ABCMeta) else type.__new__
    attributes = {**attributes, **names, "_tilefold_original": original}
    made: type = make(_metaclass_for(type(original)), original.__name__, (_Unannounced, *bases), attributes)
    return made
