"""Reads a model's code for its uses of exact classes, which conversion would change."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
# How far what is done with a class may lie from the instruction that asks for it.
_STEPS_OF_A_COMPARISON, _STEPS_OF_A_SUPER = 12, 4


def _own_members(kind: type) -> list[Any]:
    return [vars(each) for each in kind.__mro__ if not each.__module__.startswith("torch.nn.")]


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _code_of(method: Any) -> Iterator[CodeType]:
    if inspect.isfunction(method) and (code := getattr(inspect.unwrap(method), "__code__", None)):
        yield from _with_inner(code)


def _code_of_forward(kind: type) -> Iterator[CodeType]:
    """With that of each method that it calls."""
    waiting, seen, homes = {"forward"}, set(), _own_members(kind)
    while waiting:
        seen.add(name := waiting.pop())
        for code in (code for members in homes for code in _code_of(members.get(name))):
            yield code
            waiting |= set(code.co_names) - seen


def _questions(code: CodeType) -> Iterator[tuple[list[dis.Instruction], list[dis.Instruction]]]:
    """The instructions before and after each `type(x)` or `x.__class__`."""
    steps = list(dis.get_instructions(code)) if {"type", "__class__"} & set(code.co_names) else []
    for at, step in enumerate(steps):
        if (step.opname, step.argval) in (("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")):
            yield steps[max(at - _STEPS_OF_A_SUPER, 0) : at], steps[at : at + _STEPS_OF_A_COMPARISON]


@functools.cache
def _comparisons(kind: type) -> list[list[dis.Instruction]]:
    questions = (after for code in _code_of_forward(kind) for _, after in _questions(code))
    return [after for after in questions if any(step.opname in _COMPARISONS for step in after)]


def asks_for_classes(kind: type) -> bool:
    """Code such as `type(block) is Block` would not know a converted part."""
    return bool(_comparisons(kind))


def names_compared(kind: type) -> set[str]:
    """Among them is the `Conv2d` of `type(layer) is nn.Conv2d`."""
    return {step.argval for steps in _comparisons(kind) for step in steps if isinstance(step.argval, str)}


@functools.cache
def is_its_own_last_class(kind: type) -> bool:
    """A method that calls `super(type(self), self)` would call itself for ever under a subclass."""
    methods = (method for members in _own_members(kind) for name, method in members.items() if name != "__init__")
    questions = (before for method in methods for code in _code_of(method) for before, _ in _questions(code))
    return any((step.opname, step.argval) == ("LOAD_GLOBAL", "super") for before in questions for step in before)
