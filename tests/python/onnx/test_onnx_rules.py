"""The corners of each kind of operator, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import tilefold.onnx
from graphs import Graph, compare, left, options, plain, regions
from onnx import TensorProto
from tilefold.onnx._report import recorded_session


def after_a_convolution(rank=2):
    g = Graph()
    return g, g.op("ConvTranspose", g.input(["n", 3, *"dhw"[:rank]]), g.noise(3, 4, *[1] * rank))


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("auto_pad", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
def test_automatic_padding(op, auto_pad):
    for kernel, stride in itertools.product((1, 2, 3, 4), (1, 2, 3)):
        g = Graph()
        y = g.op(op, g.input([1, 2, "w"]), g.noise(2, 2, kernel), auto_pad=auto_pad, strides=[stride])
        nodes = compare(g.model(y), *([g.noise(1, 2, width)] for width in (6, 7, 8)))
        assert regions(nodes) == (kernel >= stride or "SAME" not in auto_pad)


def test_a_transposed_layer_with_an_output_shape():
    for extent in (9, 10, 11, 12):
        g = Graph()
        y = g.op("ConvTranspose", g.input([1, 2, 5]), g.noise(2, 3, 3), strides=[2], output_shape=[extent])
        assert regions(compare(g.model(y), [g.noise(1, 2, 5)])) == 1


def test_weights_and_biases_that_are_inputs_are_read_by_every_run():
    g = Graph()
    x, w, bias = g.input([1, 8, 9, 9]), g.input([8, 8, 3, 3]), g.input([8])
    y = g.op("Conv", g.op("Conv", x, w), g.noise(8, 8, 3, 3), bias)
    y = g.op("Add", g.conv(y, (8, 8, 3, 3)), g.op("Reshape", bias, [8, 1, 1]))
    assert not left(compare(g.model(y), *([g.noise(1, 8, 9, 9), g.noise(8, 8, 3, 3), g.noise(8)] for _ in range(3))))


def test_layers_that_share_weights_keep_their_own_biases():
    g = Graph()
    x, w = g.input([1, 4, 9]), g.constant(g.noise(4, 4, 3))
    compare(g.model(g.op("Add", g.op("Conv", x, w, g.noise(4)), g.op("Conv", x, w, g.noise(4)))), [g.noise(1, 4, 9)])


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_pooling(op):
    for kernel, stride, pad, ceil, counts in itertools.product((2, 3), (1, 2, 3), (0, 1), (0, 1), (0, 1)):
        g, x = after_a_convolution(rank=1)
        more = {"count_include_pad": counts} if op == "AveragePool" else {}
        y = g.op(op, x, kernel_shape=[kernel], strides=[stride], pads=[pad, pad], ceil_mode=ceil, **more)
        assert not left(compare(g.model(y), *([g.noise(2, 3, width)] for width in (3, 4, 5, 6, 7))))


@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
def test_linear_resizing_by_scales_and_by_sizes_of_each_run(coordinates):
    mode = {"mode": "linear", "coordinate_transformation_mode": coordinates}
    g, x = after_a_convolution()
    scaled = [g.op("Resize", x, "", [1, 1, a, b], **mode) for a, b in ((1.7, 0.4), (1.0, 2.0), (1.05, 1.05))]
    sizes = g.op("Concat", g.op("Shape", x, end=2), g.op("Shape", g.input(["a", "b"])), axis=0)
    feeds = [[g.noise(1, 3, 5, 7), g.noise(*size)] for size in ((1, 7), (13, 3), (5, 7))]
    assert not left(compare(g.model(*scaled, g.op("Resize", x, "", "", sizes, **mode)), *feeds))


def test_nearest_resizing_by_a_fraction_stays_with_onnx_runtime():
    g, x = after_a_convolution()
    assert left(compare(g.model(g.op("Resize", x, "", [1, 1, 7 / 3, 1])), [g.noise(1, 3, 30, 2)])) == ["Resize"]


def test_shapes_are_computed_inside_a_region():
    g, x = after_a_convolution()
    height, width = (g.op("Gather", g.op("Shape", x), np.int64(axis)) for axis in (2, -1))
    area = g.op("Unsqueeze", g.op("Cast", g.op("Mul", height, width), to=TensorProto.INT64), [0])
    half = g.op("Div", g.op("Add", area, [1]), [2])
    row = g.op("Slice", g.op("Reshape", x, g.op("Concat", [0, 4], area, axis=0)), [1], half, [2])
    y = g.conv(g.op("Add", row, g.op("ConstantOfShape", g.op("Shape", row))), (2, 4, 1))
    nodes = compare(g.model(y, half), [g.noise(1, 3, 4, 5)], [g.noise(2, 3, 3, 3)])
    assert (regions(nodes), left(nodes)) == (1, [])


def test_operands_that_change_between_runs_are_read_again():
    g, x = after_a_convolution(rank=1)
    y = g.op("Pad", g.op("Clip", x, g.input([]), g.input([])), g.input([6], np.int64), g.input([]))
    runs = [(-1, 1, [0, 0, 1, 0, 0, 2], 5), (1, 0, [0, 0, 1, 0, 0, 2], 6), (0, 2, [0, 1, -2, 0, -1, 2], 6)]
    feeds = [[g.noise(1, 3, 6), *map(np.array, run, ("f", "f", "i8", "f"))] for run in runs]
    assert not left(compare(g.model(y), *feeds))


@pytest.mark.parametrize("exponent", [0.5, 1, 2, 3, 4, -0.5, -1, -2, 2.5])
def test_powers(exponent):
    g, x = after_a_convolution()
    y = g.op("Pow", g.op("Add", g.op("Abs", x), 0.5), float(exponent))
    assert left(compare(g.model(y), [g.noise(1, 3, 4, 5)])) == ["Pow"] * (exponent == 2.5)


def test_a_pad_of_no_axes_changes_nothing():
    g, x = after_a_convolution()
    nothing = np.zeros(0, np.int64)
    assert not left(compare(g.model(g.op("Pad", x, nothing, "", nothing)), [g.noise(1, 3, 4, 5)]))


def test_a_convolution_of_padding_alone_gives_its_bias():
    g = Graph()
    y = g.conv(g.input(["n", 3, "w"]), (4, 3, 3), pads=[3, 1])
    assert not left(compare(g.model(y), *([g.noise(n, 3, w)] for n, w in ((2, 0), (0, 5), (1, 1)))))


def test_empty_tensors():
    g, x = after_a_convolution(rank=1)
    none = g.op("Slice", x, [3], [1], [2])
    joined = g.op("Concat", none, g.op("Relu", x), g.input(["n", 4, "cached"]), axis=2)
    outputs = g.op("Tanh", none), g.op("Pad", none, [0, 0, 1, 0, 0, 1], 2.0), g.op("ReduceMean", none, [2])
    model = g.model(g.conv(joined, (2, 4, 3)), *outputs)
    assert not left(compare(model, *([g.noise(n, 3, 5), g.noise(n, 4, c)] for n, c in ((1, 0), (1, 2), (0, 2)))))


def test_a_norm_in_small_operators_keeps_its_variance_at_a_large_mean():
    g = Graph()
    x = g.op("Conv", g.input([1, 2, 4096]), np.eye(2)[..., None])
    centred = g.op("Sub", x, g.op("ReduceMean", x, [2]))
    model = g.model(g.op("ReduceMean", g.op("Mul", centred, centred), [2]))
    data = g.noise(1, 2, 4096) + 1000
    [got] = tilefold.onnx.session(model, options()).run(None, {"x0": data})
    np.testing.assert_allclose(got, data.astype(float).var(2, keepdims=True), rtol=1e-5)


def levels(g, dtype, *shape):
    return g.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_8_bit_layers_are_exact(dtype):
    g = Graph()
    x, zero = g.input([1, 20, "d", "h", 2], dtype), dtype(3)
    # With both in one type, ONNX Runtime's sums saturate on no processor.
    w, scales, points = levels(g, dtype, 24, 20, 3, 3, 1), g.random.uniform(0.001, 0.002, 24), np.full(24, 5, dtype)
    bias = g.random.integers(-9999, 9999, 24).astype(np.int32)
    y = g.op("QLinearConv", x, 0.02, zero, w, scales, points, 0.05, dtype(7), bias, pads=[1, 0, 0, 1, 2, 0])
    y = g.op("MaxPool", y, kernel_shape=[2, 2, 1])
    sums = g.op(
        "ConvInteger", y, levels(g, np.uint8, 4, 24, 1, 3, 1), g.input([], dtype), np.uint8(100), pads=[0, 1, 0] * 2
    )
    outputs = (y, sums, g.op("Cast", sums, to=TensorProto.FLOAT)) if dtype == np.uint8 else (y,)
    if dtype == np.int8:
        g.nodes.pop()
    feeds = [[levels(g, dtype, 1, 20, size, 9, 2), np.array(size, dtype)] for size in (5, 12, 5)]
    assert not left(compare(g.model(*outputs), *feeds))


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("largest_bias", [999, 2**31 - 1])
def test_layers_between_quantising_pairs_are_within_a_level(op, largest_bias):
    g = Graph()
    x = g.op("DequantizeLinear", g.op("QuantizeLinear", g.input([1, 8, 81]), 0.03, np.uint8(131)), 0.03, np.uint8(131))
    scales = g.random.uniform(0.001, 0.002, 8).astype(np.float32)
    w = g.op("DequantizeLinear", levels(g, np.int8, 8, 8, 9), scales, np.zeros(8, np.int8), axis=int(op != "Conv"))
    bias = g.op("DequantizeLinear", np.array([largest_bias, *range(7)], np.int32), scales * np.float32(0.03), axis=0)
    model = g.model(g.op("QuantizeLinear", g.op(op, x, w, bias, pads=[4, 4]), 0.04, np.uint8(101)))
    inputs = {"x0": g.noise(1, 8, 81)}
    session, nodes = recorded_session(model, options())
    assert not left(nodes)
    [got], [wanted] = session.run(None, inputs), plain(model).run(None, inputs)
    assert np.abs(got.astype(int) - wanted).max() <= 1
    assert (got != wanted).mean() < 0.01


def test_8_bit_layers_run_in_tiles_under_a_memory_limit():
    g = Graph()
    y = g.input([1, 4, 20_000], np.uint8)
    for shape in ((64, 4, 3), (64, 64, 5), (1, 64, 3)):
        w, point = levels(g, np.uint8, *shape), np.uint8(120)
        y = g.op("QLinearConv", y, 0.02, point, w, 0.001, point, 0.02, point, pads=[2, 1])
    compare(g.model(y), [levels(g, np.uint8, 1, 4, 20_000)], memory_limit=1 << 20)


def test_quantising_takes_ties_to_even_before_the_zero_point():
    g = Graph()
    x = g.op("Conv", g.input([1, 1, 700]), np.ones((1, 1, 1)))
    outputs = [g.op("QuantizeLinear", x, 2.0, point) for point in (np.uint8(0), np.uint8(129), np.int8(-3))]
    assert not left(compare(g.model(*outputs), [np.arange(-350, 350, dtype=np.float32)[None, None]]))
