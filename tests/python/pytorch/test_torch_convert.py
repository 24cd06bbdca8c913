"""A converted model computes what it did, on tilefold's kernels, and is otherwise the same model."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import assert_close, channels_last, is_channels_last, operators_in
from tilefold.torch import convert, revert

pytestmark = pytest.mark.usefixtures("no_grad")
both_ways = pytest.mark.parametrize("frozen", [False, True])


def norm(kind, channels, **options):
    module = kind(channels, **options)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return module


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        norm(nn.BatchNorm2d, 8),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(8, 6, 4, stride=2, padding=1, groups=2),
        norm(nn.BatchNorm2d, 6, affine=False),
        nn.LeakyReLU(0.2),
        nn.Conv2d(6, 2, 1),
        nn.Tanh(),
    ).eval()


def image():
    return torch.randn(2, 3, 6, 7)


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x, (2, 0)))


class Modulated(nn.Conv1d):
    def forward(self, x):
        return self._conv_forward(x, self.weight * x.mean(), self.bias)


class Shifted(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x + 1, weight, bias)


class OwnCode(nn.Conv1d):
    def forward(self, x):
        return F.conv1d(x, self.weight.flip(2))


LAYERS = {
    "same": lambda: nn.Conv1d(4, 4, 4, padding="same", dilation=3),
    "reflect": lambda: nn.Conv2d(4, 4, 3, padding=(1, 2), padding_mode="reflect"),
    "circular": lambda: nn.Conv3d(4, 4, 3, padding=1, padding_mode="circular", groups=4),
    "transposed": lambda: nn.ConvTranspose3d(4, 2, 3, stride=2, output_padding=1),
    "causal": lambda: Causal(4, 4, 3),
    "modulated": lambda: Modulated(4, 4, 3),
    "shifted": lambda: Shifted(4, 4, 3),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(4, 4, 3)),
    "weight_norm hook": lambda: nn.utils.weight_norm(nn.Conv1d(4, 4, 3)),
}


@both_ways
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_kinds_of_layer(name, frozen):
    model = nn.Sequential(LAYERS[name](), nn.SiLU())
    extents = [5] * len(model[0].kernel_size)
    inputs = [torch.randn(2, 4, *extents), torch.randn(4, *extents)]
    expected = [model(x) for x in inputs]
    convert(model, frozen=frozen)
    y, operators = operators_in(lambda: [model(x) for x in inputs])
    assert "convolution" not in operators
    for each in zip(y, expected, strict=True):
        assert_close(*each)
    assert torch.equal(revert(model)(inputs[0]), expected[0])


@both_ways
def test_output_size_and_changed_attributes(frozen):
    layer = nn.ConvTranspose2d(3, 2, 3, stride=2)
    ours, x = convert(copy.deepcopy(layer), frozen=frozen), image()
    assert_close(ours(x, output_size=(14, 15)), layer(x, output_size=(14, 15)))
    assert_close(ours(x[0], output_size=(2, 14, 15)), layer(x[0], output_size=(2, 14, 15)))
    layer.stride = ours.stride = [3, 1]
    assert_close(ours(x), layer(x))


@both_ways
def test_convert_and_revert_keep_the_model(frozen):
    model, x = network(), image()
    expected, parameters, keys, text = model(x), list(model.parameters()), list(model.state_dict()), repr(model)
    before = [(type(module), set(vars(module))) for module in model.modules()]
    assert convert(convert(model), frozen=frozen) is model
    assert_close(model(x), expected)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert (list(model.state_dict()), repr(model)) == (keys, text)
    assert isinstance(model[0], nn.Conv2d)
    assert revert(model) is model
    assert [(type(module), set(vars(module))) for module in model.modules()] == before


@both_ways
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d, nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize(("channels", "kernel"), [(1, 1), (1, 3), (4, 1), (4, 3)])
def test_the_output_has_pytorchs_strides_so_that_view_works(kind, channels, kernel, frozen):
    for weights_last in (False, True):
        layer = kind(channels, 6, kernel)
        x = torch.randn(2, channels, *[5] * len(layer.kernel_size))
        layer = layer.to(memory_format=torch.channels_last) if weights_last else layer
        ours = convert(copy.deepcopy(layer), frozen=frozen)
        for each in (x, channels_last(x), channels_last(x)[0], channels_last(x).transpose(2, -1), x[..., ::2]):
            assert ours(each).stride() == layer(each).stride()


def test_a_layer_follows_its_attributes_and_pytorchs_flags_from_call_to_call():
    plain, x = nn.Conv2d(4, 4, 3), torch.randn(1, 4, 9, 9)
    ours, padding = convert(copy.deepcopy(plain)), [1, 1]
    changes = [
        lambda layer: None,
        lambda layer: setattr(layer, "stride", (2, 1)),
        lambda layer: setattr(layer, "dilation", 2),
        lambda layer: setattr(layer, "padding", padding),
        lambda layer: padding.__setitem__(0, 3),
        lambda layer: setattr(layer, "padding", (0, 1)),
        lambda layer: setattr(layer, "bias", None),
        lambda layer: layer.bfloat16(),
        lambda layer: layer.double(),
        lambda layer: layer.float().to(memory_format=torch.channels_last),
        lambda layer: setattr(layer, "padding_mode", "reflect"),
    ]
    for change in changes:
        change(plain), change(ours)
        given = x.to(plain.weight.dtype)
        for _ in range(2):
            torch.testing.assert_close(ours(given), plain(given), check_stride=True)
    ours.padding_mode = "zeros"
    assert ours(x).dtype is torch.float32
    with torch.autocast("cpu"):
        assert ours(x).dtype is torch.bfloat16
    with torch.enable_grad():
        assert ours(x).requires_grad


def test_weights_are_read_on_every_call():
    layer, x = convert(nn.Conv2d(3, 4, 3)), image()
    layer(x)
    layer.weight.data.add_(1)
    assert_close(layer(x), F.conv2d(x, layer.weight, layer.bias))


def test_the_class_of_a_converted_layer_makes_layers():
    layer, x = type(convert(nn.Conv2d(1, 1, 1), frozen=True))(3, 2, 3), image()
    assert_close(layer(x), F.conv2d(x, layer.weight, layer.bias))


@both_ways
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_converted_and_independent(frozen, duplicate):
    model, x = convert(nn.Sequential(Causal(2, 2, 3, bias=False), nn.ReLU()), frozen=frozen), torch.randn(1, 2, 6)
    expected = model(x)
    twin = duplicate(model)
    twin[0].weight.mul_(2)
    y, operators = operators_in(lambda: twin(x))
    assert "convolution" not in operators
    assert_close(y, 2 * expected)
    assert_close(model(x), expected)
    assert type(revert(twin)[0]) is Causal


def test_weight_norm_can_be_removed_after_converting():
    layer, x = LAYERS["weight_norm"](), torch.randn(1, 4, 5)
    ours = convert(copy.deepcopy(layer))
    nn.utils.parametrize.remove_parametrizations(ours, "weight")
    y, operators = operators_in(lambda: ours(x))
    assert "convolution" not in operators
    assert_close(y, layer(x))


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose2d, nn.Conv3d])
def test_memory_format(kind):
    layer = kind(3, 4, 2)
    x = torch.randn(2, 3, *[5] * len(layer.kernel_size))
    expected = layer(x)
    y = convert(layer, memory_format=torch.channels_last)(x)
    assert is_channels_last(y)
    assert_close(y, expected)
    assert convert(layer, memory_format=torch.contiguous_format)(y[:, :3]).is_contiguous()


@both_ways
def test_autocast_and_inference_mode(frozen):
    model, x = network(), image()
    expected = model(x)
    convert(model, frozen=frozen)
    with torch.inference_mode(), torch.autocast("cpu", torch.float16):
        y = model(x)
    assert y.dtype == torch.float16
    assert_close(y, expected, 3e-3)  # three layers
    assert_close(model(x), expected)


@both_ways
def test_torch_compile_takes_the_whole_model(frozen):
    model, x = network(), image()
    expected = model(x)
    compiled = torch.compile(convert(model, frozen=frozen), backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), expected)


def test_layers_left_to_pytorch_are_reported():
    model = nn.ModuleDict(
        {"own": OwnCode(1, 1, 1), "complex": nn.Conv1d(1, 1, 1, dtype=torch.complex64), "lazy": nn.LazyConv1d(1, 1)}
    )
    before = [type(module) for module in model.modules()]
    with pytest.warns(UserWarning, match="(?s)own: OwnCode does.*complex: .*complex64.*lazy: .*not run yet"):
        convert(model, fuse=False)
    assert [type(module) for module in model.modules()] == before


@pytest.mark.parametrize("method", ["forward", "_conv_forward"])
@pytest.mark.parametrize("on_class", [False, True])
def test_a_patched_layer_is_left_to_its_patch(method, on_class, monkeypatch):
    layer = nn.Conv2d(3, 4, 3)
    monkeypatch.setattr(nn.Conv2d if on_class else layer, method, lambda *_: "patched")
    with pytest.warns(UserWarning, match=f"its {method} has been replaced"):
        assert convert(layer, frozen=True)(image()) == "patched"


def test_bad_arguments():
    with pytest.raises(TypeError, match="model is of type dict"):
        convert({})
    with pytest.raises(TypeError, match="memory_format is 'channels_last'"):
        convert(network(), memory_format="channels_last")
