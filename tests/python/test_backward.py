"""The backward pass against PyTorch's autograd in float64."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilefold
from helpers import ACTIVATIONS, BOUNDS, DEVICES, assert_close, cases, channels_last
from tilefold import _core
from tilefold._frameworks.torch import TORCH
from tilefold._options import make_options

NEED_PREACTIVATION = ("silu", "gelu", "hardswish")
DX = (True, False, False, False)


def backward(options, *args, **kwargs):
    return _core.backward(options, TORCH, *args, **kwargs)


@settings(max_examples=120)
@given(case=cases(torch.float64), use_output=st.booleans())
def test_float64_matches_autograd(case, use_output):
    inputs = [case.x, case.w, case.bias, case.residual]
    leaves = [None if each is None else each.clone().requires_grad_() for each in inputs]
    y = dataclasses.replace(case, **dict(zip(("x", "w", "bias", "residual"), leaves, strict=True))).expected()
    dy = torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(0))
    y.backward(dy)
    if use_output and case.options["activation"] not in NEED_PREACTIVATION:
        saved = {"y": y.detach()}
    else:
        saved = {"preactivation": dataclasses.replace(case, options=case.options | {"activation": None}).expected()}
    wanted = tuple(each is not None for each in inputs)
    gradients = backward(make_options(case.transposed, **case.options), case.x, case.w, dy, wanted, **saved)
    for gradient, leaf in zip(gradients, leaves, strict=True):
        assert (gradient is None) == (leaf is None)
        if leaf is not None:
            assert_close(gradient, leaf.grad, BOUNDS[torch.float64])
    assert gradients[1].stride() == case.w.stride()


@pytest.mark.parametrize(
    ("transposed", "options"),
    [
        (False, {"padding": "same", "stride": 3}),
        (False, {"padding": "same_lower", "stride": 2, "dilation": 2}),
        (True, {"padding": "same", "stride": 2}),
        (True, {"output_shape": (14, 40), "stride": 2}),
    ],
)
def test_automatic_padding_gives_the_adjoint(transposed, options):
    x, w = torch.randn(2, 3, 7, 8, dtype=torch.float64), torch.randn(3, 3, 4, 3, dtype=torch.float64)
    y = (tilefold.conv_transpose if transposed else tilefold.conv)(x, w, **options)
    dy = torch.randn_like(y)
    dx, dw, _, _ = backward(make_options(transposed, **options), x, w, dy, (True, True, False, False))
    assert_close(torch.stack([(dx * x).sum(), (dw * w).sum()]), (y * dy).sum().repeat(2), 1e-12)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("activation", ["relu", "relu6", ("leaky_relu", 0.25), "hardswish"])
def test_slopes_at_the_kinks_are_pytorchs(activation, dtype, device):
    z = torch.tensor([[[-3.0, -0.0, 0.0, 3.0, 6.0]]], dtype=dtype, device=device, requires_grad=True)
    dy = torch.ones_like(z)
    ACTIVATIONS[activation](z).backward(dy)
    dx = backward(make_options(False, activation=activation), z, dy[..., :1], dy, DX, preactivation=z)[0]
    assert_close(dx, z.grad)


@pytest.mark.parametrize("device", DEVICES)
def test_a_clamp_is_seen_in_an_output_whose_type_lacks_its_bounds(device):
    x = torch.tensor([[[-1.0, 0.5, 1.0]]], dtype=torch.bfloat16, device=device)
    w, activation = torch.ones_like(x[..., :1]), ("clamp", 0.1, 0.7)
    y = tilefold.conv(x, w, activation=activation)
    assert y[0, 0, 0].item() > 0.1 and y[0, 0, 2].item() < 0.7
    dx = backward(make_options(False, activation=activation), x, w, torch.ones_like(y), DX, y)[0]
    assert dx.flatten().tolist() == [0, 1, 0]


@pytest.mark.parametrize("device", DEVICES)
def test_float32_parameter_gradients_of_a_half_layer_with_a_broadcast_dy(device):
    x = channels_last(torch.randn(2, 8, 9, 9, device=device).half())
    w = torch.randn(6, 16, 3, 3, device=device).half()[:, ::2]
    dy = torch.ones((), dtype=torch.half, device=device).expand(2, 6, 7, 7)
    dx, dw, dbias, _ = backward(make_options(False), x, w, dy, (True, True, True, False), float32=(True, True))
    assert (dx.stride(), dw.is_contiguous(), dw.dtype, dbias.dtype) == (x.stride(), True, torch.float32, torch.float32)
    assert_close(dx, torch.nn.grad.conv2d_input(x.shape, w.double(), dy.double()), BOUNDS[torch.float16])
    assert_close(dw, torch.nn.grad.conv2d_weight(x.double(), w.shape, dy.double()))
    assert dbias.tolist() == [98] * 6
