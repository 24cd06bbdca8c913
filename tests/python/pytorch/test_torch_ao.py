"""PyTorch's own quantisation makes of a converted model what it makes of the plain one, in any order with `convert`."""

import copy

import pytest
import torch
from torch import nn

from tilefold.torch import convert

ao = pytest.importorskip("torch.ao.quantization")
dynamic = pytest.importorskip("torch.ao.nn.quantized.dynamic")
pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore")]
X = torch.randn(2, 4, 8, 8, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = ao.QuantStub(), ao.DeQuantStub()
        self.block = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.up, self.head = nn.ConvTranspose2d(8, 4, 2, 2), nn.Linear(12, 3)

    def forward(self, x):
        return self.leave(self.head(self.up(self.block(self.enter(x)))))


def fuse(model):
    return ao.fuse_modules(model, ["block.0", "block.1", "block.2"])


def prepare(model):
    model.qconfig = ao.default_qconfig
    return ao.prepare(model)


def prepare_for_training(model):
    model.qconfig = ao.default_qat_qconfig
    return ao.prepare_qat(ao.fuse_modules_qat(model.train(), ["block.0", "block.1", "block.2"]))


def calibrate(model):
    model(X)
    return model.eval()


def quantize_dynamically(model):
    return ao.quantize_dynamic(model, {nn.Conv2d: ao.default_dynamic_qconfig}, mapping={nn.Conv2d: dynamic.Conv2d})


WAYS = [
    [fuse],
    [prepare, calibrate, ao.convert],
    [fuse, prepare, calibrate, ao.convert],
    [prepare_for_training, calibrate, ao.convert],
    [ao.quantize_dynamic],
    [quantize_dynamically],
]


@pytest.mark.parametrize("memory_format", [None, torch.channels_last])
@pytest.mark.parametrize(("steps", "converted_at"), [(steps, at) for steps in WAYS for at in range(len(steps))])
def test_quantisation_gives_the_same_model(steps, converted_at, memory_format):
    torch.manual_seed(0)
    plain = Net().eval()
    ours = copy.deepcopy(plain)
    for at, step in enumerate(steps):
        plain, ours = step(plain), step(convert(ours, memory_format=memory_format) if at == converted_at else ours)
    assert list(map(type, ours.modules())) == list(map(type, plain.modules()))
    torch.testing.assert_close(ours(X), plain(X))
