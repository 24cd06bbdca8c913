"""What users have stored opens in every later release.

The files in stored/ were written by the release that began their version, with PyTorch 2.11, and are never written
again. A new version adds its own. models-v1.pt has the models, and an input and an output for each model and program.
fused-v2.pt has the same for fused models, and a report.
"""

import copy
import dataclasses
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tilefold
from helpers import assert_close, is_channels_last, needs_jit_trace, operators_in
from tilefold.torch import CARAFEPack, _stored, convert, functional, revert

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def stored(no_grad):
    return torch.load(STORED / "models-v1.pt", weights_only=False)


def names_in(value):
    """The classes and the functions of tilefold's that a pickle of this refers to."""
    names = set()

    class Listener(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Listener(io.BytesIO(pickle.dumps(value))).load()
    return {name for name in names if name.startswith("tilefold")}


@pytest.mark.parametrize("name", ["converted", "frozen", "quantised"])
def test_a_model_opens_as_it_was(stored, name):
    model, x, expected = stored[name]
    y, operators = operators_in(lambda: model(x))
    assert_close(y, expected)
    assert is_channels_last(y) == (name == "frozen")
    assert "convolution" not in operators
    assert ("batch_norm" in operators) == (name != "quantised")
    assert type(revert(model)[0]) is nn.Conv2d
    assert_close(model(x), stored["converted"][2])


def test_converted_norms_open():
    model, x, expected = torch.load(STORED / "norms-v1.pt", weights_only=False)
    assert_close(model(x), expected)
    assert names_in(model) == {"tilefold.torch._stored.load"}
    assert [type(each) for each in revert(model)] == [nn.Conv1d, nn.GroupNorm, nn.InstanceNorm1d]


@pytest.mark.parametrize("name", ["fused", "frozen", "handed back", "guarded"])
def test_a_fused_model_opens_as_it_was(name, no_grad):
    model, x, expected = torch.load(STORED / "fused-v2.pt", weights_only=False)[name]
    y, operators = operators_in(lambda: model(x))
    assert_close(y, expected)
    assert is_channels_last(y) == (name == "guarded")
    assert ("tilefold.graph" in operators) == (name != "guarded")
    assert ("aten::conv2d" in operators) == (name == "handed back")
    assert bool(model._tilefold.kept) == (name == "frozen")
    assert names_in(model) == {"tilefold.torch._stored.load"}
    assert type(revert(model)) is nn.Sequential
    assert_close(model(x), expected)


def test_a_report_on_graphs_opens_whole():
    found = torch.load(STORED / "fused-v2.pt", weights_only=False)["report"]
    graphs = ((2, 0.5, (("direct", "relu", (1, 4, 3, 3)), ("", "statistics", (1, 4)))),)
    breaks, costs = (("item", "a.py:3", 1),), (("aten::mm", 2, 0.125),)
    assert dataclasses.astuple(found)[3:] == (3e-7, graphs, 0.25, breaks, costs, ("0",), None, None)
    assert names_in(found) == {"tilefold.torch._stored.load"}


def test_carafe_modules_and_checkpoints_open(stored):
    for name in ("CARAFE", "CARAFEPack"):
        module, inputs, expected = stored[name]
        assert type(module) is getattr(tilefold.torch, name)
        assert_close(module(*inputs), expected)
    pack = CARAFEPack(2, 2, 3, compressed_channels=1)
    pack.load_state_dict(stored["state_dict"])
    assert_close(pack(*inputs), expected)


def test_a_report_opens_and_is_followed(stored):
    found = stored["report"]
    layers = ("0", 2.0, 1.0, 1e-7, "direct", ""), ("3", 1.0, 2.0, 2e-7, "direct", "")
    assert dataclasses.astuple(found) == (layers, (3.0, 4.0, 5), (6.0, 7.0, 8), 3e-7, (), None, (), (), (), None, None)
    model = convert(stored["converted"][0], report=found)
    assert type(model[0]) is not nn.Conv2d
    assert type(model[3]) is nn.ConvTranspose2d


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The given buffer is not writable")
@pytest.mark.parametrize(
    "name", ["exported-v1.pt2", "decomposed-v1.pt2", pytest.param("traced-v1.pt", marks=needs_jit_trace)]
)
def test_a_program_opens(stored, name):
    program = torch.export.load(STORED / name).module() if name.endswith("pt2") else torch.jit.load(STORED / name)
    x, expected = stored["program"]
    assert_close(program(x), expected)


def test_the_back_end_is_where_a_pickled_compiled_model_looks_for_it():
    assert pickle.loads(b"ctilefold.torch._compiler\nbackend\n.") is torch._dynamo.lookup_backend("tilefold")


def test_todays_pickles_name_nothing_that_may_move(stored):
    for name in ("converted", "frozen", "quantised"):
        model, x, _ = stored[name]
        model(x)
    public = {"tilefold.torch.CARAFE", "tilefold.torch.CARAFEPack", "tilefold.torch.functional.conv1d", "tilefold.conv"}
    assert names_in([stored, functional.conv1d, tilefold.conv]) == {"tilefold.torch._stored.load", *public}


def test_a_hook_that_refers_to_its_layer_survives():
    layer = convert(nn.Conv1d(1, 1, 1))
    layer.register_forward_hook(layer.register_buffer)
    twin = pickle.loads(pickle.dumps(layer))
    assert [hook.__self__ for hook in twin._forward_hooks.values()] == [twin]


@pytest.mark.parametrize("name", ["converted", "CARAFE", "CARAFEPack", "report"])
def test_a_later_version_is_refused(stored, name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_stored, "VERSION", 99)
        later = pickle.dumps(stored[name])
    with pytest.raises(ValueError, match=r"stored in version 99 .* upgrade tilefold"):
        pickle.loads(later)


def test_prepared_layers_and_streamers_refuse_to_be_stored():
    w = np.ones((1, 1, 1), np.float32)
    layer = tilefold.Conv(w)
    assert copy.copy(layer)(w) == 1
    for each in (layer, tilefold.QConvTranspose(w.astype(np.int8)), tilefold.Streamer(layer)):
        with pytest.raises(TypeError, match=f"a {type(each).__name__} cannot be pickled"):
            pickle.dumps(each)
