"""Makes the classes that converted modules have, so that a program hardly notices them.

Each derives from the module's own class. No `__init_subclass__` or metaclass of the user's hears of it, since those
register classes, wrap their methods and reset their settings. It also compares equal to the module's own class,
and finds its entries in tables.
"""

import abc
import functools
import sys
from typing import Any

# In this function `torch.compile` searches a resolution order for an equal class, where `super()` wants the very one.
_FOLLOWS_SUPER = "_resolved_getattr_and_source"


def _stands_for(kind: Any) -> Any:
    """A class that others derive from one of these stands only for itself."""
    return vars(kind).get("_tilefold_original", kind)


@functools.cache
def _compare_keys_by_equality(variables: Any) -> None:
    """Older releases of `torch.compile` look a class up by its identity, or within its metaclass only."""
    of_class, key = variables.UserDefinedClassVariable, getattr(variables.ConstDictVariable, "_HashableTracker", None)
    if "is_python_equal" in vars(of_class):
        of_class.is_python_equal = lambda a, b: isinstance(b, of_class) and a.value == b.value
    elif key and (theirs := getattr(key, "_eq_impl", None)):
        key._eq_impl = staticmethod(lambda a, b: a == b if isinstance(a, type) else theirs(a, b))


class _Alias(type):
    def __eq__(cls, other: object) -> bool:
        if sys._getframe(1).f_code.co_name == _FOLLOWS_SUPER:
            return cls is other
        return isinstance(other, type) and _stands_for(cls) is _stands_for(other)

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        if hasattr(variables := sys.modules.get("torch._dynamo.variables"), "__all__"):  # it has been imported in full
            _compare_keys_by_equality(variables)
        return type.__hash__(cls) if _stands_for(cls) is cls else hash(_stands_for(cls))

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


class _Ordered(type):
    def mro(cls) -> list[type]:
        return [cls, *vars(cls)["_tilefold_order"]] if "_tilefold_order" in vars(cls) else super().mro()


@functools.cache
def _with_order(metaclass: type) -> type:
    return metaclass if issubclass(metaclass, _Ordered) else type(metaclass.__name__, (_Ordered, metaclass), {})


def _starts_from_slots(kind: Any) -> bool:
    """As `class Model(ABC, nn.Module)` does. Python gives its instances only a class that has it as the first base."""
    return _starts_from_slots(kind.__base__) if kind.__dictoffset__ else kind is not object


def derive(original: type, bases: tuple[type, ...], attributes: dict[str, Any]) -> type:
    """It has the original's names, since libraries keep tables by those, and torch.fx tells leaves by their module."""
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "__doc__": original.__doc__}
    make: Any = abc.ABCMeta.__new__ if isinstance(original, abc.ABCMeta) else type.__new__
    attributes = {**attributes, **names, "_tilefold_original": original}
    made: type = make(_metaclass_for(type(original)), original.__name__, (_Unannounced, *bases), attributes)
    if _starts_from_slots(original):
        attributes["_tilefold_order"] = made.__mro__[1:]
        made = make(_with_order(type(made)), original.__name__, (original,), attributes)
    return made
