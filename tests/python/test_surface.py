"""The public names and their signatures. Programs depend on each, so this list may only grow."""

import ast
import graphlib
import inspect
from pathlib import Path

import numpy as np
import pytest
import torch

import tilefold.onnx
import tilefold.torch

GEOMETRY = "stride=1, padding=0, dilation=1, groups=1, upsample=1"
TRANSPOSED = "stride=1, padding=0, output_padding=0, output_shape=None, dilation=1, groups=1"
REST = (
    "output_scale=1.0, activation=None, precision=None, algorithm=None, workspace_limit=None, layout=None, "
    "weight_layout=None, buffers=None"
)
CALL = f"input_activation=None, residual=None, {REST}, out=None, stream=None"
LAYER = f"input_activation=None, {REST}, stream=None"
SCALES = (
    "x_zero_point=0, w_zero_point=0, x_scale=None, w_scale=None, y_scale=None, y_zero_point=0, rounding='half_even'"
)
CARAFE = "kernel_size, groups, scale_factor, *, logits=False, algorithm=None, stream=None"
FUNCTIONAL = "input, weight, bias=None, stride=1, padding=0"

SURFACE = {
    "conv": f"x, w, bias=None, *, {GEOMETRY}, {CALL}",
    "conv_transpose": f"x, w, bias=None, *, {TRANSPOSED}, {CALL}",
    "Conv": f"w, bias=None, *, {GEOMETRY}, {LAYER}",
    "ConvTranspose": f"w, bias=None, *, {TRANSPOSED}, {LAYER}",
    "qconv": f"x, w, bias=None, *, {SCALES}, residual=None, out=None, stream=None, **options",
    "qconv_transpose": f"x, w, bias=None, *, {SCALES}, residual=None, out=None, stream=None, **options",
    "QConv": f"w, bias=None, *, {SCALES}, stream=None, **options",
    "QConvTranspose": f"w, bias=None, *, {SCALES}, stream=None, **options",
    **{
        f"{layer}.{method}": signature
        for layer in ("Conv", "ConvTranspose", "QConv", "QConvTranspose")
        for method, signature in [
            ("__call__", "self, x, *, residual=None, out=None, stream=None"),
            ("tune", "self, x, *, residual=None, out=None"),
        ]
    },
    "Streamer": "layer",
    "Streamer.push": "self, x, *, residual=None",
    "Streamer.flush": "self, x=None, *, residual=None",
    "Streamer.reset": "self",
    "carafe": f"x, mask, {CARAFE}",
    "carafe_backward": f"x, mask, dy, {CARAFE}",
    "to_layout": "a, layout, *, c0=None, groups=1, out=None, stream=None",
    "from_layout": "a, layout, shape, *, groups=1, channels_last=False, out=None, stream=None",
    "set_num_threads": "n",
    "onnx.session": "model, sess_options=None, *, memory_limit=None",
    "onnx.report": "model, inputs, sess_options=None, **options",
    "onnx.register": "",
    "onnx.library_path": "",
    "torch.convert": "model, *, fuse=True, memory_limit=None, precision=None, frozen=False, "
    "memory_format=None, report=None",
    "torch.revert": "model",
    "torch.report": "model, *inputs, fuse=True, precision=None, frozen=False, "
    "memory_format=None, backward=False, **keywords",
    "torch.quantize": "model, calibration_batches, *, skip=(), memory_format=None",
    "torch.carafe": "features, masks, kernel_size, group_size, scale_factor",
    "torch.CARAFE": "kernel_size, group_size, scale_factor",
    "torch.CARAFE.forward": "self, features, masks",
    "torch.CARAFEPack": (
        "channels, scale_factor, up_kernel=5, up_group=1, encoder_kernel=3, encoder_dilation=1, compressed_channels=64"
    ),
    "torch.CARAFEPack.forward": "self, x",
    "torch.CARAFEPack.init_weights": "self",
    "torch.CARAFEPack.kernel_normalizer": "self, mask",
    "torch.CARAFEPack.feature_reassemble": "self, x, mask",
    **{
        f"torch.functional.{name}{rank}d": f"{FUNCTIONAL}, {rest}, *, activation=None"
        for name, rest in [
            ("conv", "dilation=1, groups=1"),
            ("conv_transpose", "output_padding=0, groups=1, dilation=1"),
        ]
        for rank in (1, 2, 3)
    },
}


def public_names(value):
    return {name for name in dir(value) if not name.startswith("_")}


def signature_of(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))[1:-1]


def surface_of(owner, prefix=""):
    for name in public_names(owner) | ({"__call__"} if inspect.isclass(owner) else set()):
        value = inspect.getattr_static(owner, name)
        if inspect.isclass(owner) and value is inspect.getattr_static(torch.nn.Module, name, None):
            continue
        if name == "__call__" and not inspect.isfunction(value):
            continue
        if not inspect.ismodule(value):
            yield prefix + name, signature_of(value)
        if inspect.ismodule(value) or inspect.isclass(value):
            yield from surface_of(value, f"{prefix}{name}.")


def test_names_and_signatures():
    assert dict(surface_of(tilefold)) == SURFACE


@pytest.mark.parametrize("module", [tilefold, tilefold.onnx, tilefold.torch, tilefold.torch.functional])
def test_all_lists_each_name(module):
    assert set(module.__all__) - {"__version__"} == public_names(module) - {"onnx", "torch"}


def test_the_options_of_the_quantised_operators():
    x = np.ones((1, 1, 1), np.int8)
    for quantised, plain in [(tilefold.qconv, tilefold.conv), (tilefold.qconv_transpose, tilefold.conv_transpose)]:
        options = dict(plain.__kwdefaults__)
        for name in {"upsample", "buffers"} & set(options):
            with pytest.raises(TypeError, match=f"{name} is not an option"):
                quantised(x, x, **{name: options.pop(name)})
        assert quantised(x, x, **options) == 1


def test_the_attributes_of_what_calls_return():
    w, layer = np.ones((1, 1, 1), np.float32), torch.nn.Conv1d(1, 1, 1)
    assert public_names(tilefold.Conv(w)) == {"tune"}
    assert public_names(tilefold.Streamer(tilefold.Conv(w))) == {"push", "flush", "reset"}
    before = public_names(layer)
    assert public_names(tilefold.torch.convert(layer, frozen=True)) == before
    found = tilefold.torch.report(layer, torch.from_numpy(w))
    of_graphs = {"graphs", "outside_seconds", "breaks", "costs", "handed_back", "plain_seconds", "plain_error"}
    assert public_names(found) == {"layers", "pytorch", "tilefold", "error", *of_graphs}
    assert public_names(found.layers[0]) == {"name", "pytorch_seconds", "seconds", "error", "algorithm", "reason"}
    assert public_names(found.tilefold) == {"seconds", "first_call_seconds", "peak_bytes"}


def test_the_packages_imports_point_one_way():
    root = Path(tilefold.__file__).parent
    files = {".".join(path.relative_to(root.parent).with_suffix("").parts): path for path in root.rglob("*.py")}

    def imports(name):
        for node in ast.walk(ast.parse(files[name].read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                home = ".".join([*name.split(".")[: -node.level], *filter(None, [node.module])])
                named = [f"{home}.{each.name}" for each in node.names] + [home] * bool(node.module)
                yield from (found for each in named for found in (each, f"{each}.__init__") if found in files)

    order = list(graphlib.TopologicalSorter({name: set(imports(name)) for name in files}).static_order())
    assert order.index("tilefold.torch._ops.kernels") < order.index("tilefold.torch._modules.layers")
