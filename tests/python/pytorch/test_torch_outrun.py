"""On a GPU whose fastest instructions tilefold does not use, wide layers stay with PyTorch."""

import copy

import pytest
import torch
from torch import nn

from helpers import assert_close, operators_in
from test_torch_training import devices
from tilefold.torch import convert, report
from tilefold.torch._model import report as _report
from tilefold.torch._ops import outrun


@pytest.fixture(autouse=True)
def _as_a_b200(monkeypatch):
    monkeypatch.setattr(outrun, "intensity_of", lambda device: 114.0)
    monkeypatch.setattr(_report, "_MODEL_ROUND_SECONDS", 1e-6)
    monkeypatch.setattr(_report, "_LAYER_ROUND_SECONDS", 1e-6)


def _model(device):
    layers = nn.Conv2d(3, 72, 3), nn.ReLU(), nn.Conv2d(72, 80, 3), nn.ReLU(), nn.ConvTranspose2d(80, 64, 2, 2)
    return nn.Sequential(*layers).to(device, torch.bfloat16), torch.randn(1, 3, 9, 9).to(device, torch.bfloat16)


@pytest.mark.parametrize(
    ("w", "stride", "groups", "expected"),
    [
        ((64, 64, 3, 3), 1, 1, True),
        ((512, 256, 16), (8,), 1, True),
        ((128, 64, 2, 2), 2, 1, False),  # bound by memory
        ((128, 128, 1, 1), (1, 1), 1, False),
        ((32, 32, 3, 3, 3), 1, 1, False),  # narrow
        ((512, 64, 3, 3), 1, 16, False),
    ],
)
def test_only_wide_layers_that_multiply_much_are_outrun(w, stride, groups, expected):
    assert outrun.is_outrun(torch.device("cpu"), torch.float16, torch.Size(w), stride, groups) is expected


def test_strict_float32_is_never_outrun(without_tf32):
    assert not outrun.is_outrun(torch.device("cpu"), torch.float32, torch.Size((512, 512, 3, 3)), 1, 1)


@devices
@pytest.mark.parametrize(("fuse", "grad"), [(True, False), (False, False), (True, True)])
def test_pytorch_runs_the_wide_layer_alone(device, fuse, grad):
    model, x = _model(device)
    ours = convert(copy.deepcopy(model), fuse=fuse)
    with torch.set_grad_enabled(grad):
        y, operators = operators_in(lambda: ours(x))
    assert_close(y, model(x), 2e-2)
    assert operators.split().count("aten::convolution") == 1


@devices
def test_the_report_says_why(device, capsys):
    assert [layer.reason for layer in report(*_model(device)).layers] == ["", outrun.REASON, ""]
    assert outrun.REASON in capsys.readouterr().out
