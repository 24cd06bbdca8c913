"""ONNX's own node tests, for every operator that the provider claims.

A node is claimed only beside a convolution, so each result also feeds one that copies it.
"""

import contextlib
import functools
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from onnx.backend.test.case.node import collect_testcases

import onnx
from graphs import options, plain
from onnx import helper, numpy_helper
from tilefold.onnx._report import recorded_session

RULES = Path(__file__).parents[3] / "src/onnx/rules"
OPERATORS = sorted(
    {op for file in RULES.glob("*.cpp") for op in re.findall(r'\{"([A-Z]\w+)",\s+"[a-z-]+",', file.read_text())}
)
# ONNX's tests of these have nothing that is claimed. test_onnx_rules.py covers them.
UNTESTED = {"Cast", "Gather", "Pow"}


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]


def beside_a_convolution(case, constant):
    """The model, its inputs, and the expected results. All inputs but the first may become constants.

    None if ONNX Runtime alone cannot load it.
    """
    model, (inputs, outputs) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    graph, [opset] = model.graph, [each.version for each in model.opset_import]
    model.ir_version = min(max(model.ir_version, 4), 10)
    if graph.node[0].op_type == "LayerNormalization":  # its statistics are for training
        del graph.node[0].output[1:], graph.output[1:]
        outputs = outputs[:1]
    if graph.node[0].op_type == "Shape":  # or else it is folded
        graph.input[0].type.tensor_type.ClearField("shape")
    feed = {each.name: np.asarray(value) for each, value in zip(graph.input, inputs, strict=True)}
    for each in list(graph.input)[1:] if constant else []:
        graph.initializer.append(numpy_helper.from_array(feed.pop(each.name), each.name))
        graph.input.remove(each)
    constants = {"one": np.ones((1, 1, 1), np.float32), "row": np.array([1, 1, -1])}
    graph.initializer.extend(numpy_helper.from_array(value, f"_{name}") for name, value in constants.items())
    y, dtype, nodes = graph.output[0].name, np.asarray(outputs[0]).dtype, []
    if dtype == np.int64:
        nodes.append(helper.make_node("ConstantOfShape", [y], [y := "_filled"]))
    elif dtype != np.float32:
        nodes.append(helper.make_node("Cast", [y], [y := "_float"], to=onnx.TensorProto.FLOAT))
    nodes.append(helper.make_node("Reshape", [y, "_row"], ["_flat"]))
    nodes.append(helper.make_node("Concat", ["_one", "_flat"], ["_never_empty"], axis=2))
    graph.node.extend([*nodes, helper.make_node("Conv", ["_never_empty", "_one"], ["_copy"])])
    graph.output.append(onnx.ValueInfoProto(name="_copy"))
    # The newest operator sets mostly add types, and ONNX Runtime lags behind them.
    for version in (max(opset, 9), 21):
        model.opset_import[0].version = version
        with contextlib.suppress(Exception):
            plain(model.SerializeToString())
            return model.SerializeToString(), feed, outputs
    return None


def is_plain(case):
    arrays = [each for group in case.data_sets[0] for each in group]
    return all(isinstance(each, np.ndarray | np.generic) and each.dtype.kind in "fiu" for each in arrays)


@pytest.mark.parametrize("op", OPERATORS)
def test_each_claimed_case_gives_what_onnx_expects(op):
    claimed = loaded = 0
    for case in (case for case in all_cases() if case.model.graph.node[0].op_type == op and is_plain(case)):
        for constant in (False, True):
            if not (made := beside_a_convolution(case, constant)):
                continue
            model, feed, expected = made
            loaded += 1
            session, nodes = recorded_session(model, options())
            kept = any(node.region is None and node.op == op for node in nodes) and op != "DequantizeLinear"
            if kept or not any(node.region is not None and node.op == op for node in nodes):
                continue
            claimed += 1
            *results, copy = session.run(None, feed)
            # ONNX Runtime gives the convolution a DequantizeLinear of its own, which only the copy shows.
            if op == "DequantizeLinear":
                results = [copy[0, 0, 1:].reshape(expected[0].shape)]
            if case.name == "test_resize_downsample_scales_linear_align_corners":  # which ONNX corrected in 1.24
                expected = [np.array([[[[1, 4]]]], np.float32)]
            for got, wanted in zip(results, expected, strict=True):
                assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), case.name
                np.testing.assert_allclose(got, wanted, rtol=case.rtol, atol=max(case.atol, 1e-6), err_msg=case.name)
    if not loaded:
        pytest.skip("this ONNX Runtime loads none of the cases")
    assert claimed or op in UNTESTED
