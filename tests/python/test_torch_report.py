"""`report` measures copies of a model, and `convert` can follow what it found."""

import copy
import dataclasses
import random

import pytest
import torch
from torch import nn

from test_torch_convert import Causal, OwnCode
from test_torch_training import devices
from tilefold.torch import convert, report
from tilefold.torch._model import report as _report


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
@pytest.mark.parametrize("options", [{}, {"frozen": True, "memory_format": torch.channels_last}, {"backward": True}])
def test_it_measures_each_layer_and_leaves_no_trace(device, options, capsys):
    model, x = Mixed().to(device), torch.randn(2, 2, 100, device=device)
    model.body[3].train("memory_format" not in options)  # the mask depends on the layout

    def state():
        tensors = [x, torch.get_rng_state(), *model.state_dict().values()]
        modules = [(type(module), set(vars(module)), len(module._forward_hooks)) for module in model.modules()]
        return [each.tolist() for each in tensors], modules, random.getstate(), [p.grad for p in model.parameters()]

    before = state()
    found = report(model, x, 1.5, **options)
    assert state() == before
    assert capsys.readouterr().out == f"{found}\n"

    first, twice, own, idle = found.layers
    for layer in (first, twice):
        assert layer.seconds > 0 < layer.pytorch_seconds
        assert layer.error < 1e-5
        assert f"{layer.error:.1e}  {layer.algorithm}\n" in str(found)
    assert first.error + twice.error > 0  # one of them may match PyTorch to the bit
    assert (own.name, own.seconds, own.reason) == ("own", None, "OwnCode does the convolution in its own code")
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
