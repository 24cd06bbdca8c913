"""A converted module has a class of its own. Programs that look at classes must do what they did."""

import abc
import copy
import inspect
import typing

import pytest
import torch
from torch import nn

from helpers import operators_in
from tilefold.torch import convert, revert

pytestmark = pytest.mark.usefixtures("no_grad")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4).eval(), nn.ReLU(), nn.Conv2d(4, 4, 1)])

    def forward(self, x, gain=1):
        for layer in self.layers:
            x = layer(x)
        return x * gain


def assert_converts(model):
    x = torch.randn(1, 4, 6, 6)
    want = model(x)
    got, operators = operators_in(lambda: convert(model)(x))
    torch.testing.assert_close(got, want)
    assert "aten::convolution" not in operators


@pytest.mark.parametrize(("base", "arguments"), [(Net, ()), (nn.Conv2d, (4, 4, 3))])
@pytest.mark.parametrize("metaclass", [type, abc.ABCMeta])
def test_the_hooks_of_a_class_run_only_for_the_users_classes(metaclass, base, arguments):
    heard = []

    class Meta(metaclass):
        def __new__(cls, name, bases, members, gain=1):
            return super().__new__(cls, name, bases, {**members, "gain": gain})

    class Registered(base, metaclass=Meta):
        def __init_subclass__(cls):
            heard.append(cls)

        def forward(self, x):
            return super().forward(x) * self.gain

    class Model(Registered, gain=3):
        pass

    assert_converts(model := Model(*arguments))
    assert isinstance(model, Model)
    assert not isinstance(Model(*arguments), type(model))
    later = type("Later", (type(model),), {})
    assert heard == [Model, later]


class Callable(typing.Protocol):
    def forward(self, x): ...


@pytest.mark.parametrize(("base", "arguments"), [(Net, ()), (nn.Conv2d, (4, 4, 3))])
@pytest.mark.parametrize("first", [abc.ABC, typing.Generic[typing.TypeVar("T")], Callable])
def test_the_first_base_need_not_be_a_module(first, base, arguments):
    heard = []

    class Model(first, base):
        def __init__(self):
            base.__init__(self, *arguments)

        def __init_subclass__(cls):
            heard.append(cls)

        def forward(self, x):
            return base.forward(self, x) if base is Net else self._conv_forward(x, self.weight, self.bias)

    assert_converts(model := Model())
    assert isinstance(copy.deepcopy(model), type(model))
    assert not heard
    assert type(revert(model)) is Model


def test_what_a_model_stores_on_its_class_goes_to_that():
    class Counting(Net):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            return super().forward(x)

    assert_converts(Counting())
    assert Counting.calls == 2


def test_a_method_may_be_patched_through_the_converted_class():
    class Patched(Net):
        pass

    model, x = convert(Patched()), torch.randn(1, 4, 6, 6)
    want, before = model(x) + 1, type(model).forward
    type(model).forward = lambda self, x: before(self, x) + 1
    assert torch.equal(model(x), want)


def test_tables_of_pytorchs_classes_know_a_converted_layer():
    plain, x = Net().eval(), torch.randn(1, 4, 6, 6)
    ours = convert(copy.deepcopy(plain))
    assert [{nn.Conv2d: 1}.get(type(layer)) for layer in ours.layers] == [1, None, None, 1]
    assert [type(layer) != nn.Conv2d for layer in ours.layers] == [False, True, True, False]  # noqa: E721
    torch.testing.assert_close(ours(x), plain(x))


class Shifted(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) + 1


class Doubled(Net):
    def __init__(self):
        super().__init__()
        self.last = Shifted(4, 4, 1)

    def forward(self, x):
        x = x + (type(self.last) == Shifted)  # noqa: E721
        return self.last(super().forward(x)) * GAINS.get(type(self), 1) * GAINS.get(type(self.last), 1)


GAINS = {Doubled: 2, Shifted: 3}


def test_tables_of_the_users_classes_know_a_converted_module():
    assert_converts(model := Doubled())
    assert [GAINS[type(each)] for each in (model, model.last)] == [2, 3]
    assert type(model) not in {Net, type("Later", (type(model),), {})}


def test_the_compiler_follows_super_and_tables_as_python_does():
    model, x = Doubled().eval(), torch.randn(1, 4, 6, 6)
    want = model(x)
    torch.testing.assert_close(torch.compile(convert(model), backend="eager", fullgraph=True)(x), want)


def test_a_model_may_test_its_layers_for_their_exact_class(recwarn):
    class Picky(Net):
        def forward(self, x):
            for layer in self.layers:
                x = layer(x).tanh() if type(layer) is nn.Conv2d else layer(x)
            return x

    assert_converts(model := Picky())
    assert not recwarn.list
    with pytest.warns(UserWarning, match="layers.0: the model's code needs its exact class"):
        convert(model, fuse=False)


def test_super_may_be_given_the_class_of_the_instance():
    class Layer(nn.Conv2d):
        def forward(self, x):
            return super(type(self), self).forward(x) + 1

    class Model(Net):
        def forward(self, x):
            return super(self.__class__, self).forward(x) * 2

    assert_converts(nn.Sequential(Layer(4, 4, 1), Model()))
    assert_converts(Model())


def test_methods_keep_their_arguments_and_their_kind():
    class Streaming(Net):
        async def stream(self, x):
            yield self(x)

    model = convert(Streaming())
    assert inspect.getfullargspec(model.forward) == inspect.getfullargspec(Net().forward)
    assert inspect.isasyncgenfunction(model.stream)


def test_a_model_may_refuse_new_attributes():
    class Sealed(Net):
        def __setattr__(self, name, value):
            if hasattr(self, "layers"):
                raise AttributeError(name)
            super().__setattr__(name, value)

    assert_converts(Sealed())
