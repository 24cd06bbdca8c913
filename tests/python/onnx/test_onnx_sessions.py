"""Sessions: what they claim, their options and threads, bad input, and the report."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import onnx
import tilefold.onnx
from graphs import Graph, assert_close, compare, left, options, plain, regions

NAME = "TilefoldExecutionProvider"


def decoder(channels=16):
    g = Graph()
    x = g.conv(g.input([1, 4, "length"]), (channels, 4, 3), pads=[1, 1])
    for dilation in (1, 3):
        y = g.conv(g.op("LeakyRelu", x), (channels, channels, 3), dilations=[dilation], pads=[dilation] * 2)
        x = g.op("Add", x, y)
    return g, g.model(g.op("Tanh", g.conv(x, (1, channels, 3))))


def test_a_session_is_onnx_runtimes_own_from_a_path_or_from_bytes(tmp_path):
    g, model = decoder()
    (path := tmp_path / "vóice.onnx").write_bytes(model)
    inputs = {"x0": g.noise(1, 4, 50)}
    for given in (model, path, str(path)):
        session = tilefold.onnx.session(given)
        assert type(session) is onnxruntime.InferenceSession
        assert session.get_providers() == [NAME, "CPUExecutionProvider"]
        assert_close(session.run(None, inputs)[0], plain(model).run(None, inputs)[0])


def test_weights_may_lie_in_another_file(tmp_path):
    g, model = decoder()
    onnx.save(onnx.load_from_string(model), tmp_path / "a.onnx", save_as_external_data=True, size_threshold=200)
    assert not left(compare(str(tmp_path / "a.onnx"), [g.noise(1, 4, 50)]))


def test_any_session_can_use_the_registered_provider():
    tilefold.onnx.register()
    tilefold.onnx.register()
    assert os.path.isfile(tilefold.onnx.library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == NAME]
    model, settings = decoder()[1], options()
    settings.add_provider_for_devices(devices, {"threads": "3"})
    assert onnxruntime.InferenceSession(model, settings).get_providers()[0] == NAME
    for bad, message in (({"threads": "0"}, 'threads is "0", but'), ({"colour": "1"}, 'option is "colour", but')):
        settings = options()
        settings.add_provider_for_devices(devices, bad)
        with pytest.raises(Exception, match=message):
            onnxruntime.InferenceSession(model, settings, enable_fallback=False)


def test_bad_options_are_refused(tmp_path):
    model, saving = decoder()[1], options()
    saving.optimized_model_filepath = str(tmp_path / "saved.onnx")
    with pytest.raises(ValueError, match="optimized_model_filepath"):
        tilefold.onnx.session(model, saving)
    with pytest.raises(TypeError, match="sess_options is"):
        tilefold.onnx.session(model, {})
    with pytest.raises(TypeError, match="memory_limit is '1G'"):
        tilefold.onnx.session(model, memory_limit="1G")
    with pytest.raises(ValueError, match="memory_limit is 0"):
        tilefold.onnx.session(model, memory_limit=0)
    assert not list(tmp_path.iterdir())


def test_a_memory_limit_is_kept_or_refused():
    g, model = decoder(channels=64)
    x = g.noise(1, 4, 40_000)  # each inner tensor has 10 MB
    compare(model, [x], memory_limit=4 << 20)
    with pytest.raises(Exception, match=r"memory_limit is 1000 bytes, but must be at least \d+"):
        tilefold.onnx.session(model, options(), memory_limit=1000).run(None, {"x0": x})


def test_regions_go_around_what_is_not_claimed():
    g = Graph()
    x = g.conv(g.input([1, 4, 9]), (4, 4, 1))
    y = g.conv(g.op("Add", x, g.op("Softmax", g.op("Relu", x))), (4, 4, 1))
    nodes = compare(g.model(g.op("Exp", g.op("Softsign", y))), [g.noise(1, 4, 9)])
    assert (regions(nodes), left(nodes)) == (2, ["Exp", "Softmax", "Softsign"])


def test_layers_that_gain_nothing_are_claimed_only_beside_one_that_does():
    for kernel, stride, claimed in ((1, 1, 0), (2, 2, 0), (3, 1, 1)):
        g = Graph()
        y = g.conv(g.conv(g.input([1, 8, 9, 9]), (8, 1, 3, 3), group=8), (8, 8, kernel, kernel), strides=[stride] * 2)
        nodes = compare(g.model(y), [g.noise(1, 8, 9, 9)])
        assert (regions(nodes), left(nodes)) == (claimed, [] if claimed else ["Conv", "Conv"])


def test_other_types_and_ranks_stay_with_onnx_runtime():
    g = Graph()
    x = g.op("Unsqueeze", g.conv(g.input([1, 4, 9]), (4, 4, 1)), list(range(6)))
    wide = g.op("Conv", g.input([1, 1, 2, 2, 2, 2]), g.noise(1, 1, 1, 1, 1, 1))
    y = g.op("Relu", g.op("Cast", x, to=onnx.TensorProto.DOUBLE))
    nodes = compare(g.model(y, wide), [g.noise(1, 4, 9), g.noise(1, 1, 2, 2, 2, 2)])
    assert left(nodes) == ["Cast", "Conv", "Relu", "Unsqueeze"]


def test_branches_read_values_from_outside():
    g, then, otherwise = Graph(), Graph(1, "a"), Graph(2, "b")
    x, w = g.conv(g.input([1, 4, "w"]), (4, 4, 1)), g.constant(g.noise(4, 4, 1))
    branches = {"then_branch": then.graph(then.op("Relu", then.op("Conv", x, w)))}
    branches["else_branch"] = otherwise.graph(otherwise.op("Add", otherwise.conv(x, (4, 4, 1)), x))
    y = g.conv(g.op("Add", g.op("If", g.input([], bool), **branches), x), (2, 4, 3))
    nodes = compare(g.model(y), *([g.noise(1, 4, 9), np.array(way)] for way in (True, False)))
    oldest = onnxruntime.__version__.startswith(("1.23.", "1.24."))
    assert (regions(nodes), left(nodes)) == ((2, ["Add", "Conv", "Conv", "If", "Relu"]) if oldest else (4, ["If"]))


def test_an_initializer_that_a_run_overrides_is_not_kept():
    g = Graph()
    x, w = g.input([1, 4, 9]), g.constant(g.noise(4, 4, 3))
    g.inputs.append(onnx.helper.make_tensor_value_info(w, onnx.TensorProto.FLOAT, [4, 4, 3]))
    model = g.model(g.op("Conv", x, w))
    session = tilefold.onnx.session(model, options())
    for more in ({}, {w: g.noise(4, 4, 3)}, {}):
        inputs = {x: g.noise(1, 4, 9), **more}
        assert_close(session.run(None, inputs)[0], plain(model).run(None, inputs)[0])


def test_bad_shapes_are_errors_and_the_session_lives_on():
    g = Graph()
    y = g.op("Add", g.conv(g.input(["n", "c", "w"]), (4, 4, 3)), g.input(None))
    model = g.model(g.op("Reshape", y, g.input(["rank"], np.int64)))
    session, good = tilefold.onnx.session(model, options()), [g.noise(1, 4, 9), g.noise(7), np.array([2, -1])]
    for at, bad, message in [
        (0, g.noise(1, 5, 9), "Conv node"),
        (0, g.noise(1, 4, 2), "Conv node"),
        (1, g.noise(8), "must broadcast"),
        (1, g.noise(*[1] * 9), "8"),
        (2, np.array([3, -1]), "cannot take the shape"),
        (2, np.array([2**62 + 7, 4]), "cannot take the shape"),
        (2, np.array([-1, -1]), "cannot take the shape"),
    ]:
        with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument, match=message):
            session.run(None, {f"x{i}": bad if i == at else value for i, value in enumerate(good)})
    inputs = {f"x{i}": value for i, value in enumerate(good)}
    assert_close(session.run(None, inputs)[0], plain(model).run(None, inputs)[0])


def test_inputs_and_bound_outputs_need_no_alignment():
    g, model = decoder()
    session, x, y = tilefold.onnx.session(model, options()), g.noise(201)[1:].reshape(1, 4, 50), np.zeros(50, "f")
    binding = session.io_binding()
    binding.bind_cpu_input("x0", x)
    binding.bind_output(session.get_outputs()[0].name, "cpu", 0, np.float32, (1, 1, 48), y[1:].ctypes.data)
    session.run_with_iobinding(binding)
    assert_close(y[None, None, 1:-1], plain(model).run(None, {"x0": x})[0])
    assert y[0] == y[-1] == 0


def test_concurrent_runs_of_many_lengths_give_what_single_ones_do():
    g, model = decoder()
    session = tilefold.onnx.session(model, options(threads=3))
    inputs = [{"x0": g.noise(1, 4, length)} for length in g.random.integers(3, 3000, 20)] * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: session.run(None, each)[0], inputs))
    for each, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result, session.run(None, each)[0])


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_it_starts_no_threads_and_the_process_ends_cleanly(tmp_path):
    (path := tmp_path / "a.onnx").write_bytes(decoder()[1])
    code = """if True:
        import os, sys, numpy, tilefold.onnx
        session = tilefold.onnx.session(sys.argv[1])
        before = len(os.listdir("/proc/self/task"))
        session.run(None, {"x0": numpy.ones((1, 4, 100000), "f")})
        assert len(os.listdir("/proc/self/task")) == before"""
    subprocess.run([sys.executable, "-c", code, path], check=True)


def test_the_report_names_what_was_claimed_and_why_the_rest_was_not():
    g = Graph()
    y = g.op("Relu", g.op("Softmax", g.op("Tanh", g.conv(g.input([1, 4, 9]), (4, 4, 3)))))
    g.nodes[0].name = name = json.dumps('a"\n\\é') + "\n é"
    report = tilefold.onnx.report(g.model(y), {"x0": g.noise(1, 4, 9)})
    assert [(node.op, node.name) for node in report.claimed] == [("Conv", name), ("Tanh", "v1_0")]
    assert report.difference < 1e-5
    assert min(report.seconds, report.onnxruntime_seconds) > 0
    for line in (
        "2 nodes, in 1 region",
        "does not have this operator: 1 Softmax",
        "no convolution runs with it: 1 Relu",
    ):
        assert line in str(report)
    with pytest.raises(TypeError, match="inputs is a list"):
        tilefold.onnx.report(g.model(y), [])
