"""`convert(model, precision="fp8")`."""

import copy
import pickle

import pytest
import torch
from torch import nn

import tilefold
from tilefold.torch import convert, report

needs_fp8 = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="the choices are Hopper's"
)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.last = nn.Conv2d(4, width, 3, padding=1), nn.Conv2d(width, 3, 3, padding=1)
        self.body = nn.Sequential(nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))

    def forward(self, x):
        return self.last(self.body(self.first(x)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "FP8"}, "precision is 'FP8', but must be \"fp8\" or None"),
        ({"precision": "tf32"}, "precision is 'tf32'"),
        ({"precision": "fp8", "fuse": False}, "precision is 'fp8', but .* fuse is False"),
    ],
)
def test_a_precision_that_cannot_be_kept_is_refused_with_nothing_changed(options, message):
    model = Block(8)
    with pytest.raises(ValueError, match=message):
        convert(model, **options)
    assert type(model) is Block


def test_the_cpu_says_that_it_has_no_fp8():
    x, plain = torch.randn(1, 4, 6, 6), Block(8)
    with pytest.raises(Exception, match=r"precision is fp8, but cpu .* has no fp8 products"):
        tilefold.conv(x.half(), plain.first.weight.detach().half(), precision="fp8")
    model = convert(copy.deepcopy(plain), precision="fp8")
    with torch.no_grad():
        for each in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
            with pytest.raises(Exception, match="has no fp8 products"):
                each(x)
        torch.testing.assert_close(convert(model)(x), plain(x))


def test_a_part_keeps_its_own_precision_and_training_takes_none():
    x, plain = torch.randn(1, 4, 6, 6), Block(8)
    model = convert(copy.deepcopy(plain))
    convert(model.body, precision="fp8")
    with torch.no_grad(), pytest.raises(Exception, match="has no fp8 products"):
        model(x)
    torch.testing.assert_close(model(x), plain(x))


@needs_fp8
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_only_the_wide_layer_runs_in_fp8_on_cuda(dtype):
    model, x = Block(512).to("cuda", dtype), torch.randn(1, 4, 128, 128, device="cuda", dtype=dtype)
    found = report(model, x, precision="fp8")
    steps = [step for graph in found.graphs for step in graph.steps]
    assert [algorithm == "halo:fp8" for algorithm, *_ in steps if algorithm] == [False, True, False]
    assert any("rounding to fp8" in work for _, work, _ in steps)
    assert found.plain_error < found.error < 0.06
    assert "Without fp8" in str(found)
