"""The operators on each kind of tensor, and the prepared layers."""

import copy
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilefold
from helpers import assert_close, channels_last, is_channels_last


class Foreign:
    """A tensor of a framework that tilefold knows only through DLPack."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(other):
        return Foreign(torch.from_dlpack(other))


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()


@pytest.fixture
def layer():
    x, w, bias = torch.randn(2, 5, 9, 8), torch.randn(6, 5, 3, 3), torch.randn(6)
    return x, w, bias, F.conv2d(x.double(), w.double(), bias.double(), padding=1)


def test_output_is_of_the_inputs_framework(layer):
    x, w, bias, expected = layer
    for first, rest in [(x, (w, bias)), (x.numpy(), (w, bias)), (x, (w.numpy(), Foreign(bias)))]:
        y = tilefold.conv(first, *rest, padding=1)
        assert type(y) is type(first)
        assert_close(y, expected)


@pytest.mark.parametrize("kind", [Foreign, OldForeign])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_dlpack_tensor(layer, kind, dtype):
    x, w, bias = (tensor.to(dtype) for tensor in layer[:3])
    x = channels_last(x)
    for y in (tilefold.conv(kind(x), kind(w), kind(bias)), tilefold.Conv(kind(w), kind(bias))(kind(x))):
        assert isinstance(y, Foreign)
        assert is_channels_last(y.tensor)
        assert torch.equal(y.tensor, tilefold.conv(x, w, bias))


def test_dlpack_out_must_say_that_it_is_writable(layer):
    x, w, bias, expected = layer
    out = torch.zeros(expected.shape)
    with pytest.raises(ValueError, match="out is read-only"):
        tilefold.conv(x, w, bias, padding=1, out=OldForeign(out))
    tilefold.conv(x, w, bias, padding=1, out=Foreign(out))
    assert_close(out, expected)


def test_numpy_bfloat16(layer):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    x, w = (tensor.numpy().astype(ml_dtypes.bfloat16) for tensor in layer[:2])
    y = tilefold.conv(x, w, layer[2].numpy())
    assert y.dtype == ml_dtypes.bfloat16
    assert_close(y, F.conv2d(layer[0].bfloat16().double(), layer[1].bfloat16().double(), layer[2].double()), 5e-3)


def test_read_only_negative_and_zero_strides(layer):
    x, w, bias = (tensor.numpy() for tensor in layer[:3])
    x, w, bias = np.broadcast_to(x[:1, ::-1, ::2, ::-1], (3, 5, 5, 8)), w[::-1, :, ::-1], bias[::-1]
    w.flags.writeable = False
    expected = F.conv2d(*(torch.from_numpy(array.copy()).double() for array in (x, w, bias)))
    assert_close(tilefold.conv(x, w, bias), expected)
    assert_close(tilefold.Conv(w, bias)(x), expected)


def test_lazily_negated_tensor(layer):
    x, w, bias, expected = layer
    negated = torch.complex(x, -x).conj().imag
    assert negated.is_neg()
    assert_close(tilefold.conv(negated, w, bias, padding=1), expected)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_layout_follows_the_input_and_then_the_weights(rank):
    x, w = torch.randn(2, 4, *[5] * rank), torch.randn(4, 3, *[2] * rank)
    assert tilefold.conv_transpose(x, channels_last(w)).is_contiguous()
    assert is_channels_last(tilefold.conv_transpose(channels_last(x), w))
    assert is_channels_last(torch.from_numpy(tilefold.conv_transpose(channels_last(x).numpy(), w.numpy())))
    assert is_channels_last(tilefold.conv_transpose(x[:, :1], channels_last(w[:1])))


@pytest.mark.parametrize(
    "padding", [1, np.int64(1), [1], (1, 1), np.array([1, 1]), ((1, 1), (1, 1)), [1, (1, 1)], "same", "same_lower"]
)
def test_ways_to_write_padding(layer, padding):
    assert_close(tilefold.conv(*layer[:3], padding=padding), layer[3])


def test_output_shape_crops_or_grows():
    x, w = torch.randn(1, 2, 4), torch.randn(2, 3, 3)
    full = F.conv_transpose1d(x, w, stride=2)
    assert_close(tilefold.conv_transpose(x, w, stride=2, output_shape=6), full[..., 2:-1])
    assert_close(tilefold.ConvTranspose(w, stride=2, output_shape=[10])(x), F.pad(full, (0, 1)))


def test_empty_batch(layer):
    assert tilefold.conv(layer[0][:0], layer[1]).shape == (0, 6, 7, 6)
    assert tilefold.conv(layer[0][:0].numpy(), layer[1].numpy()).shape == (0, 6, 7, 6)


def test_out_may_be_a_slice_and_the_residual(layer):
    x, w, bias, expected = layer
    whole = torch.randn(2, 10, 9, 8)
    before, out = whole.clone(), whole[:, 2:8]
    assert tilefold.conv(x, w, bias, padding=1, residual=out, out=out) is out
    assert_close(out, expected + before[:, 2:8])
    assert torch.equal(whole[:, :2], before[:, :2])
    assert torch.equal(whole[:, 8:], before[:, 8:])


def test_autograd_sees_a_write_to_out(layer):
    out, factor = torch.zeros(2, 6, 7, 6), torch.ones((), requires_grad=True)
    loss = (out * factor).sum()
    tilefold.conv(*layer[:2], out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_function_sees_changed_weights_and_layer_does_not(layer):
    x, w, bias, expected = layer
    prepared = copy.deepcopy(tilefold.Conv(w, bias, padding=1))
    tilefold.conv(x, w, bias, padding=1)
    w.mul_(2), bias.mul_(2)
    assert_close(tilefold.conv(x, w, bias, padding=1), 2 * expected)
    assert_close(prepared(x), expected)


def test_one_layer_from_many_threads_at_many_sizes():
    w = torch.randn(8, 16, 4)
    prepared = tilefold.ConvTranspose(w, stride=2)
    inputs = [torch.randn(1 + i % 3, 8, 1 + 7 * i) for i in range(32)]
    given = [(x, channels_last(x), x.numpy())[i // 3 % 3] for i, x in enumerate(inputs)]
    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(inputs, pool.map(prepared, given), strict=True):
            assert_close(y, F.conv_transpose1d(x.double(), w.double(), stride=2))


def test_result_does_not_depend_on_the_thread_count():
    x, w = torch.randn(1, 16, 40, 40), torch.randn(16, 16, 3, 3)
    expected, before = tilefold.conv(x, w, algorithm="direct"), torch.get_num_threads()
    try:
        for threads in (1, 3):
            tilefold.set_num_threads(threads)
            torch.set_num_threads(threads)
            assert np.array_equal(tilefold.conv(x.numpy(), w.numpy(), algorithm="direct"), expected.numpy())
            assert torch.equal(tilefold.conv(x, w, algorithm="direct"), expected)
    finally:
        tilefold.set_num_threads(before)
        torch.set_num_threads(before)


def test_other_python_threads_run_during_a_call():
    x, w = np.ones((1, 16, 48, 48)), np.ones((16, 16, 3, 3))
    tilefold.conv(x[..., :3, :3], w)
    state, seen = ["before"], set()

    def watch():
        while state[0] != "after":
            seen.add(state[0])
            time.sleep(0.0005)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so the watcher runs only when this thread lets go
    try:
        watcher = threading.Thread(target=watch)
        watcher.start()
        state[0] = "during"
        for _ in range(200):
            if "during" not in seen:
                tilefold.conv(x, w)
    finally:
        state[0] = "after"
        sys.setswitchinterval(interval)
    watcher.join()
    assert "during" in seen


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_call_after_fork():
    x, w = torch.randn(1, 16, 64, 64), torch.randn(16, 16, 3, 3)
    expected = [tilefold.conv(x, w).numpy(), tilefold.conv(x.numpy(), w.numpy())]

    def child():
        results = [tilefold.conv(x, w).numpy(), tilefold.conv(x.numpy(), w.numpy())]
        sys.exit(not all(map(np.array_equal, results, expected)))

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_tuning_is_kept_and_followed():
    x, w = channels_last(torch.randn(1, 16, 13, 11)), torch.randn(24, 16, 3, 3)
    prepared = tilefold.Conv(w)
    prepared(x)
    times = prepared.tune(x)
    assert times["direct"] > 0
    assert list(times.values()) == sorted(times.values())
    kept = Path(os.environ["TILEFOLD_CACHE_DIR"], "tuning.json").read_text()
    (winner,) = [name for name in times if f'"{name}"' in kept]
    assert torch.equal(prepared(x), tilefold.Conv(w, algorithm=winner)(x))


def test_pytorch_lends_its_threads():
    from tilefold._frameworks.torch import TORCH

    assert TORCH.openmp == torch.backends.openmp.is_available()


def test_numpy_users_need_no_pytorch():
    code = """import sys, numpy, tilefold
assert tilefold.conv(numpy.ones((1, 2, 3)), numpy.ones((1, 2, 3))).item() == 6
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)
