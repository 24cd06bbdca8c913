"""Builds small ONNX models, and holds tilefold's results against ONNX Runtime's."""

import numpy as np
import onnxruntime

import onnx
from onnx import helper, numpy_helper
from tilefold.onnx._report import recorded_session

OPSET = 21


class Graph:
    def __init__(self, seed=0, prefix="v"):
        self.random = np.random.default_rng(seed)
        self.prefix, self.nodes, self.inputs, self.constants = prefix, [], [], []

    def input(self, shape, dtype=np.float32):
        name = f"x{len(self.inputs)}"
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, value):
        value = np.asarray(value, np.float32 if np.asarray(value).dtype == float else None)
        self.constants.append(numpy_helper.from_array(value, f"{self.prefix}c{len(self.constants)}"))
        return self.constants[-1].name

    def noise(self, *shape, scale=1.0):
        return (scale * self.random.standard_normal(shape)).astype(np.float32)

    def op(self, op, *inputs, outputs=1, **attributes):
        """Inputs that are not names become constants."""
        names = [f"{self.prefix}{len(self.nodes)}_{i}" for i in range(outputs)]
        inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, inputs, names, name=names[0], **attributes))
        return names[0] if outputs == 1 else names

    def conv(self, x, shape, **attributes):
        w = self.noise(*shape, scale=np.prod(shape[1:]) ** -0.5)
        return self.op("Conv", x, w, self.noise(shape[0]), **attributes)

    def graph(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        return helper.make_graph(self.nodes, self.prefix, self.inputs, results, self.constants)

    def model(self, *outputs, opset=OPSET):
        sets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(self.graph(*outputs), opset_imports=sets, ir_version=10).SerializeToString()


def options(threads=1):
    made = onnxruntime.SessionOptions()
    made.intra_op_num_threads, made.log_severity_level = threads, 4
    return made


def plain(model):
    """Without ONNX Runtime's rewrites, some of which saturate 8-bit sums on AVX2."""
    settings = options()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])


def assert_close(ours, theirs, bound=1e-5):
    """The worst element's bound in docs/operators.md, relative to the largest value or to 1."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if theirs.dtype != np.float32:
        return np.testing.assert_array_equal(ours, theirs)
    largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=10 * bound * largest)


def compare(model, *feeds, **settings):
    """Each feed is a list of the inputs. Returns what became of each node."""
    ours, nodes = recorded_session(model, options(2), **settings)
    theirs = plain(model)
    for feed in feeds:
        inputs = {each.name: value for each, value in zip(theirs.get_inputs(), feed, strict=True)}
        for got, wanted in zip(ours.run(None, inputs), theirs.run(None, inputs), strict=True):
            assert_close(got, wanted)
    return nodes


def left(nodes):
    return sorted(node.op for node in nodes if node.region is None)


def regions(nodes):
    return len({node.region for node in nodes} - {None})
