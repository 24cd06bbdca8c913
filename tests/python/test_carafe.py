"""CARAFE against an unfold form in float64, and as a stand-in for mmcv's."""

import io

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional

import onnx
import tilefold
from helpers import BOUNDS, DEVICES
from tilefold.torch import CARAFE, CARAFEPack, carafe


def unfolded(x, mask, k, g, s, logits=False):
    n, c, h, w = x.shape
    if logits:
        mask = functional.pixel_shuffle(mask, s).unflatten(1, (g, k * k)).softmax(2)
    windows = functional.unfold(x, k, padding=k // 2).view(n, g, c // g, k * k, h, w)
    windows = windows.repeat_interleave(s, -2).repeat_interleave(s, -1)
    return (windows * mask.reshape(n, g, 1, k * k, h * s, w * s)).sum(3).flatten(1, 2)


def unfolded_pack(pack, x):
    logits = pack.content_encoder(pack.channel_compressor(x))
    return unfolded(x, logits, pack.up_kernel, pack.up_group, pack.scale_factor, True)


def assert_close(got, expected, bound):
    assert got.shape == expected.shape
    assert (got.double().cpu() - expected.cpu()).norm() <= bound * expected.cpu().norm()


def inputs(k, g, s, logits=False, channels=6, size=(9, 11)):
    h, w = size
    mask = (2, g * k * k * s * s, h, w) if logits else (2, g * k * k, h * s, w * s)
    return torch.randn(2, g * channels, h, w), torch.randn(mask), torch.randn(2, g * channels, h * s, w * s)


def lively_pack(kind=CARAFEPack):
    pack = kind(8, 2, up_kernel=3, up_group=2, compressed_channels=4)
    torch.nn.init.normal_(pack.content_encoder.weight, std=0.3)
    return pack


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("k", "g", "s", "logits", "dtype", "last"),
    [
        (5, 1, 2, False, torch.float16, True),
        (5, 16, 2, False, torch.float32, False),
        (3, 2, 1, False, torch.bfloat16, False),
        (7, 2, 3, False, torch.float64, True),
        (1, 1, 4, False, torch.float32, True),
        (3, 2, 3, True, torch.float64, False),
        (5, 2, 2, True, torch.float32, True),
    ],
)
def test_result_and_gradients_match_the_unfold_form(device, k, g, s, logits, dtype, last):
    memory_format = torch.channels_last if last else torch.contiguous_format
    x, mask, dy = (each.to(device, dtype, memory_format=memory_format) for each in inputs(k, g, s, logits))
    exact = [each.double().cpu().requires_grad_() for each in (x.clone(), mask.clone())]
    y = unfolded(*exact, k, g, s, logits)
    expected = y, *torch.autograd.grad(y, exact, dy.double().cpu())
    got = (
        tilefold.carafe(x, mask, k, g, s, logits=logits),
        *tilefold.carafe_backward(x, mask, dy, k, g, s, logits=logits),
    )
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.dtype == dtype
        assert ours.is_contiguous(memory_format=memory_format)
        assert_close(ours, theirs, BOUNDS[dtype])


def test_numpy_views_and_an_empty_batch():
    x, mask, _ = inputs(3, 1, 2)
    y = tilefold.carafe(x.numpy()[:, ::-2], np.broadcast_to(mask.numpy()[:1], mask.shape), 3, 1, 2)
    expected = unfolded(x.flip(1)[:, ::2].double(), mask[:1].expand_as(mask).double(), 3, 1, 2)
    assert_close(torch.from_numpy(y), expected, 1e-5)
    assert tilefold.carafe(x.numpy()[:0], mask.numpy()[:0], 3, 1, 2).shape == (0, 6, 18, 22)


@pytest.mark.parametrize("logits", [False, True])
def test_gradcheck_and_opcheck(logits):
    x, mask, _ = (each[:1].double().requires_grad_() for each in inputs(3, 2, 2, logits, channels=1, size=(4, 5)))
    assert torch.autograd.gradcheck(torch.ops.tilefold._carafe, (x, mask, 3, 2, 2, logits), fast_mode=True)
    last = x.detach().contiguous(memory_format=torch.channels_last)
    torch.library.opcheck(
        torch.ops.tilefold._carafe, (last, mask, 3, 2, 2, logits), test_utils=("test_schema", "test_faketensor")
    )


@pytest.mark.parametrize("shape", [(2, 25, 27, 28), (2, 24, 28, 28), (1, 25, 28, 28)])
def test_a_wrong_mask_is_named_with_both_shapes(shape):
    with pytest.raises(ValueError, match="mask has shape") as error:
        CARAFE(5, 1, 2)(torch.zeros(2, 8, 14, 14), torch.zeros(shape))
    assert str(shape) in str(error.value)
    assert "(2, 25, 28, 28)" in str(error.value)


def test_other_bad_arguments():
    x, mask, dy = inputs(3, 1, 2)
    with pytest.raises(ValueError, match="kernel_size is 4, but must be odd"):
        carafe(x, mask, 4, 1, 2)
    with pytest.raises(ValueError, match="up_kernel is 4, but must be odd"):
        CARAFEPack(8, 2, up_kernel=4)
    with pytest.raises(TypeError, match=r"scale_factor is 2\.0"):
        carafe(x, mask, 3, 1, 2.0)
    with pytest.raises(TypeError, match="mask is float16, but x is float32"):
        carafe(x, mask.half(), 3, 1, 2)
    with pytest.raises(TypeError, match="x is int8"):
        carafe(x.char(), mask.char(), 3, 1, 2)
    with pytest.raises(TypeError, match="mask is of type NoneType"):
        tilefold.carafe(x, None, 3, 1, 2)
    with pytest.raises(ValueError, match="dy has shape"):
        tilefold.carafe_backward(x, mask, dy[:1], 3, 1, 2)


def test_derivatives_that_are_not_computed_are_errors():
    x, mask, _ = (each.requires_grad_() for each in inputs(3, 1, 2))
    (dx,) = torch.autograd.grad(carafe(x, mask, 3, 1, 2).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="first-order"):
        dx.sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        carafe(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()), mask.detach(), 3, 1, 2)


def test_pack_has_the_checkpoint_keys_and_the_initial_weights_of_mmcv():
    pack = CARAFEPack(256, 2)
    assert {key: tuple(value.shape) for key, value in pack.state_dict().items()} == {
        "channel_compressor.weight": (64, 256, 1, 1),
        "channel_compressor.bias": (64,),
        "content_encoder.weight": (100, 64, 3, 3),
        "content_encoder.bias": (100,),
    }
    assert pack.content_encoder.weight.std().item() == pytest.approx(0.001, rel=0.05)
    assert pack.channel_compressor.weight.max().item() == pytest.approx((6 / 320) ** 0.5, rel=0.01)
    assert not pack.content_encoder.bias.any()


def test_pack_is_fused_unless_a_step_is_overridden():
    class Doubling(CARAFEPack):
        def kernel_normalizer(self, mask):
            return 2 * super().kernel_normalizer(mask)

    x, pack, doubling = torch.randn(2, 8, 5, 7), lively_pack(), lively_pack(Doubling)
    doubling.load_state_dict(pack.state_dict())
    with torch.profiler.profile() as profile:
        y = pack(x)
    assert not any("softmax" in event.name for event in profile.events())
    assert_close(doubling(x), 2 * y, 1e-5)
    pack.feature_reassemble = lambda x, mask: mask
    assert pack(x).shape == (2, 18, 10, 14)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["eager", "autocast", "compiled"])
def test_pack_trains(device, mode):
    pack, exact = lively_pack().to(device), lively_pack().double()
    exact.load_state_dict(pack.state_dict())
    run = torch.compile(pack, fullgraph=True, dynamic=True, backend="aot_eager") if mode == "compiled" else pack
    x, dy = torch.randn(2, 8, 5, 7, dtype=torch.float64, requires_grad=True), torch.randn(2, 8, 10, 14)
    ours = x.detach().to(device, torch.float32).requires_grad_()
    with torch.autocast(device, torch.bfloat16, enabled=mode == "autocast"):
        y = run(ours)
    assert y.dtype == (torch.bfloat16 if mode == "autocast" else torch.float32)
    expected = unfolded_pack(exact, x)
    got = y, *torch.autograd.grad(y, [ours, *pack.parameters()], dy.to(y))
    wanted = expected, *torch.autograd.grad(expected, [x, *exact.parameters()], dy.double())
    # The convolutions are PyTorch's: bfloat16 under autocast, and tf32 on CUDA.
    bound = 3e-2 if mode == "autocast" else 5e-3 if device == "cuda" else 1e-5
    for a, b in zip(got, wanted, strict=True):
        assert_close(a, b, bound)


class Both(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pack, self.plain = lively_pack(), CARAFE(3, 1, 2)

    def forward(self, x, mask):
        return self.pack(x) + self.plain(x, mask)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_runs_in_onnx_runtime_at_another_size(dynamo):
    model, example = Both().eval(), inputs(3, 1, 2, channels=8)[:2]
    if dynamo:
        free = dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)
        proto = torch.onnx.export(model, example, dynamic_shapes=(free, free), verbose=False).model_proto
    else:
        file, axes = io.BytesIO(), {"x": [2, 3], "mask": [2, 3]}
        torch.onnx.export(model, example, file, dynamo=False, input_names=list(axes), dynamic_axes=axes)
        proto = onnx.load_from_string(file.getvalue())
    assert {node.domain for node in proto.graph.node} == {""}
    x, mask, _ = inputs(3, 1, 2, channels=8, size=(6, 13))
    mask[:, 0, 0] = torch.nan  # a tap above the image
    (y,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x.numpy(), "mask": mask.numpy()})
    assert_close(torch.from_numpy(y), model(x, mask).double(), 1e-5)
