"""`report` measures copies of a model, and `convert` can follow what it found."""

import copy
import dataclasses
import linecache
import pickle
import random

import pytest
import torch
from torch import nn

from helpers import assert_close, operators_in
from test_torch_convert import Causal, OwnCode
from test_torch_training import devices
from tilefold.torch import convert, report
from tilefold.torch._model import report as _report
from tilefold.torch._model.findings import LayerReport, ModelReport, Report


@pytest.fixture(autouse=True)
def _briefly(monkeypatch, without_tf32):
    monkeypatch.setattr(_report, "_MODEL_ROUND_SECONDS", 1e-6)
    monkeypatch.setattr(_report, "_LAYER_ROUND_SECONDS", 1e-6)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(Causal(2, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.5))
        self.twice = nn.utils.weight_norm(nn.ConvTranspose1d(8, 8, 3, 2))
        self.own, self.idle = OwnCode(8, 1, 1), nn.Conv1d(1, 1, 1)

    def forward(self, x, gain):
        y = self.twice(self.body(x.mul_(gain * random.random())))
        return {"y": self.own(self.twice(y, output_size=[2 * y.shape[-1] + 2]))}


@devices
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "options", [{}, {"fuse": False}, {"frozen": True, "memory_format": torch.channels_last}, {"backward": True}]
)
def test_it_measures_each_layer_and_leaves_no_trace(device, options, capsys):
    model, x = Mixed().to(device), torch.randn(2, 2, 100, device=device)
    model.body[3].train("memory_format" not in options)  # the mask depends on the layout

    def state():
        tensors = [x, torch.get_rng_state(), *model.state_dict().values()]
        modules = [(type(module), set(vars(module)), len(module._forward_hooks)) for module in model.modules()]
        return [each.tolist() for each in tensors], modules, random.getstate(), [p.grad for p in model.parameters()]

    before = state()
    found = report(model, x, gain=1.5, **options)
    assert state() == before
    assert capsys.readouterr().out == f"{found}\n"

    first, twice, own, idle = found.layers
    for layer in (first, twice):
        assert layer.seconds > 0 < layer.pytorch_seconds
        assert layer.error < 1e-5
        assert layer.algorithm not in ("", "PyTorch's")
        assert f"{layer.error:.1e}  {layer.algorithm}" in str(found)
    assert first.error + twice.error > 0  # one of them may match PyTorch to the bit
    recorded = options.get("fuse", True) and "backward" not in options
    assert bool(found.graphs) == recorded
    note = ("in a graph", "") if recorded else ("", "OwnCode does the convolution in its own code")
    assert (own.name, own.seconds, own.algorithm, own.reason) == ("own", None, *note)
    assert own.pytorch_seconds > 0
    assert (idle.pytorch_seconds, idle.reason) == (None, "the model did not call it")
    assert 0 < found.error < 1e-5
    for side in (found.pytorch, found.tilefold):
        assert side.seconds > 0 < side.first_call_seconds
        assert side.peak_bytes >= 2 * 8 * (404 + 201) * 4  # the input and the output of the widest call


def test_convert_leaves_the_layers_that_pytorch_ran_faster():
    model = nn.Sequential(*[nn.Conv1d(2, 2, 1) for _ in range(3)])
    found = report(convert(copy.deepcopy(model)), torch.ones(1, 2, 4))
    times = [{"pytorch_seconds": 1.0, "seconds": each} for each in (0.5, 2.0, 1.01)]
    layers = [dataclasses.replace(layer, **each) for layer, each in zip(found.layers, times, strict=True)]
    convert(convert(model), report=dataclasses.replace(found, layers=layers))
    assert [type(layer) is nn.Conv1d for layer in model] == [False, True, False]
    with pytest.raises(ValueError, match="only one of the two has the layer '2'"):
        convert(model[:2], report=found)
    with pytest.raises(TypeError, match="report is of type str"):
        convert(model, report=str(found))


def nameless(method):
    return lambda *args, **kwargs: method(*args, **kwargs)


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(4, 4, 3, padding=1), nn.Conv1d(4, 4, 1)

    @nameless
    def decode(self, z, *, skip):
        y = (self.first(z) + skip).relu()
        return self.second(y.cumsum(-1)).tanh()


@devices
@pytest.mark.parametrize("converted", [False, True])
def test_a_method_shows_its_graphs_its_breaks_and_its_time(converted, device):
    model, z = Codec().to(device), torch.randn(1, 4, 50, device=device)
    found = report((convert(model) if converted else model).decode, z, skip=z)
    assert found.error < 1e-5
    fused = [[work for algorithm, work, _ in graph.steps if algorithm] for graph in found.graphs]
    assert fused == [["residual, relu"], ["tanh"]]
    assert all(graph.runs == 1 and graph.seconds > 0 for graph in found.graphs)
    assert found.outside_seconds > 0
    ((call, place, count),) = map(dataclasses.astuple, found.breaks)
    assert (call, count) == ("cumsum", 1)
    assert "y.cumsum" in linecache.getline(__file__, int(place.removeprefix(f"{__file__}:")))
    assert found.costs[0].seconds > 0
    assert device == "cuda" or "aten::cumsum" in [each.name for each in found.costs]
    for text in ("residual, relu", place, "Graph 2", "Outside the graphs"):
        assert text in str(found)
    assert pickle.loads(pickle.dumps(found)) == found


def test_what_is_no_modules_method_is_refused():
    with pytest.raises(TypeError, match=r"model is of type function, but must be a torch\.nn\.Module or one of its"):
        report(lambda x: x, torch.ones(1))


def test_frozen_weights_count_towards_the_peak():
    model, x = nn.Sequential(nn.Conv1d(64, 64, 3), nn.ReLU()), torch.ones(1, 64, 3)
    for fuse in (False, True):
        assert report(model, x, fuse=fuse, frozen=True).tilefold.peak_bytes >= model[0].weight.nbytes


@devices
def test_a_graphs_inner_tensors_count_towards_the_peak(device):
    model = nn.Sequential(nn.Conv1d(1, 64, 3), nn.Conv1d(64, 1, 3)).to(device)
    assert report(model, torch.ones(1, 1, 1002, device=device)).tilefold.peak_bytes >= 64 * 1000 * 4


def made_up(*seconds):
    """PyTorch takes a second for each layer."""
    layers = tuple(LayerReport(str(i), 1.0, each, 0.0, "direct", "") for i, each in enumerate(seconds))
    return Report(layers, ModelReport(len(seconds), 9, 9), ModelReport(sum(seconds), 9, 9), 0.0)


def test_a_name_stays_on_its_line():
    found = made_up(1.0)
    odd = dataclasses.replace(found.layers[0], name="a\nb", reason="\x1b[2J has its own")
    text = str(dataclasses.replace(found, layers=(odd,)))
    assert all(line.isprintable() for line in text.split("\n"))
    assert text.count("\n") == str(found).count("\n")


@pytest.mark.parametrize(
    ("times", "expected"), [((9, 9.5, 10), ()), ((9, 8.8, 10), ()), ((9, 7, 8), ("2",)), ((9, 8, 7), ("2", "0"))]
)
def test_a_layer_is_handed_back_only_if_the_whole_model_gains(times, expected):
    assert _report._worth_handing_back(made_up(2.0, 0.5, 3.0), lambda names: times[len(names)]) == expected


def test_no_time_goes_on_layers_that_lose_too_little():
    assert _report._worth_handing_back(made_up(1.06, *[0.9] * 9), pytest.fail) == ()


@pytest.mark.parametrize("handed_back", [(), ("1",)])
def test_a_graph_is_broken_only_for_a_layer_that_is_handed_back(handed_back, no_grad):
    model, x = nn.Sequential(*[nn.Conv1d(2, 2, 1) for _ in range(3)]), torch.randn(1, 2, 4)
    found = dataclasses.replace(made_up(0.5, 2.0, 2.0), handed_back=handed_back)
    ours = convert(copy.deepcopy(model), report=found)
    y, operators = operators_in(lambda: ours(x))
    assert_close(y, model(x))
    assert operators.split().count("aten::conv1d") == len(handed_back)
