"""bench/compare.py: its suites, its checks and its reports."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import compare
import zoo.results
from harness import cpu, operands
from harness.report import markdown
from harness.results import Results, Row
from harness.suite import read_suite

WORKLOADS = Path(compare.__file__).with_name("workloads")
LINES = [
    {"name": "up", "op": "conv_transpose", "x": [1, 4, 9], "w": [4, 2, 4], "stride": 2, "output_padding": [1]},
    {"name": "down", "op": "conv", "x": [1, 4, 6, 7], "w": [8, 2, 3, 2], "padding": [1, 0], "groups": 2},
]


@pytest.fixture
def suite(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "TURN_SECONDS", 1e-4)
    monkeypatch.setattr(cpu, "ROUNDS", 1)
    monkeypatch.setattr(cpu, "keep_freed_memory", lambda: None)
    path = tmp_path / "suite.jsonl"
    path.write_text("\r\n\r\n".join(map(json.dumps, LINES)), encoding="utf-8-sig")
    return path


def run(suite, *options):
    status = compare.main([str(suite), "--device", "cpu", "--json", str(suite.with_name("new.json")), *options])
    return status, Results.load(suite.with_name("new.json"))


def test_carafe_is_timed_beside_the_unfold_form(suite, capsys):
    suite.write_text(json.dumps({"name": "neck", "op": "carafe", "x": [1, 4, 6, 7], "kernel_size": 3, "groups": 2}))
    status, results = run(suite, "--peers", "pytorch")
    (row,) = results.rows
    assert (status, row.flops, list(row.peers)) == (0, 2 * 4 * 12 * 14 * 9, ["PyTorch unfold"])
    assert row.error is not None and row.error < 1e-5
    assert "| CARAFE " in capsys.readouterr().out


def test_run_reuse_and_redraw(suite, capsys):
    pytest.importorskip("onnxruntime"), pytest.importorskip("matplotlib")
    status, results = run(suite, "--peers", "pytorch", "onnxruntime", "--packing", "--dtype", "fp32/channels-first")
    assert status == 0
    assert [row.flops for row in results.rows] == [2 * 9 * 32, 2 * 36 * 96]
    for row in results.rows:
        assert set(row.peers) == {"PyTorch channels-first", "ONNX Runtime"}
        assert min(row.seconds, row.packing_seconds) > 0
    tables, saved, chart = capsys.readouterr().out, suite.with_name("old.json"), suite.with_name("chart.svg")
    results.save(saved)
    assert compare.main(["--redraw", str(saved), "--chart", str(chart)]) == 0
    assert capsys.readouterr().out == tables
    assert "down" in ElementTree.parse(chart).getroot().itertext()

    _, again = run(suite, "--peers", "--layout", "channels-first", "--reuse-peers", str(saved), "--reuse-for", "up")
    assert [row.peers for row in again.rows] == [results.rows[0].peers, {}]
    assert "from an earlier run: up." in capsys.readouterr().out


def test_a_wrong_output_is_not_timed_and_the_run_goes_on(suite, monkeypatch):
    right = operands.Ours.prepared
    monkeypatch.setattr(operands.Ours, "prepared", lambda self, x, y: right(self, x, y) + (x.dim() == 3))
    status, results = run(suite, "--peers", "pytorch")
    wrong, good = results.rows
    assert (status, wrong.seconds, good.failure) == (1, None, "")
    assert "wrong output" in wrong.failure


@pytest.mark.parametrize("value", [1.005, float("nan")])
def test_one_wrong_element_fails_the_check(value):
    y = torch.ones(10**6)
    y[-1] = value
    with pytest.raises(ArithmeticError, match="wrong output"):
        operands.check(y, torch.ones(10**6), 1e-5)


def test_means_are_against_each_set_of_peers():
    peers = [{"PyTorch channels-last": 2, "PyTorch channels-first": 5, "ncnn": 0.5}, {"ONNX Runtime": 8, "ncnn": 18}]
    names = ["a|<b>", "c"]
    rows = [Row(names[i], "conv", "fp32/channels-last", "", 1, 1, 0.5, 1, peers=peers[i]) for i in range(2)]
    text = " ".join(markdown(Results("", "", {}, {"fp32": 1}, 1, [], rows)).split())
    assert r"| PyTorch, ONNX Runtime | 2 of 2 | 4.00x | 2.00x a\|\<b> | 2.00x |" in text
    assert "| PyTorch, ncnn, ONNX Runtime | 2 of 2 | 2.00x | 0.50x" in text


def test_a_suite_is_read_as_the_command_reads_it(tmp_path):
    path = tmp_path / "suite.jsonl"
    path.write_text('# one\n // two\n{"OP": "Conv", "x": [1, 1, 4], "w": [1, 1, 2], "Stride": 2}', encoding="utf-8-sig")
    assert [(layer.name, layer.y) for layer in read_suite(path)] == [("line3", (1, 1, 2))]


def test_a_suite_may_be_a_table_saved_as_json(tmp_path):
    path = tmp_path / "suite.jsonl"
    line = {"name": None, "op": "conv", "x": [1, 1, 4], "w": [1, 1, 2], "stride": 2.0, "kernel_size": None}
    path.write_text(json.dumps(line))
    assert [(layer.name, str(layer.y)) for layer in read_suite(path)] == [("line1", "(1, 1, 2)")]


def test_layer_filter():
    layers = read_suite(WORKLOADS / "gpu.jsonl", ["conv"])
    assert {layer.op for layer in layers} == {"conv"}
    layers = read_suite(WORKLOADS / "cpu.jsonl", ["UNET.up?", "fpn.p3"])
    assert [layer.name for layer in layers] == ["unet.up1", "unet.up4", "fpn.p3"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("[1]", "a line must be a JSON object"),
        ('{"name": "a", "op": "conv"}', "'x' is missing"),
        (json.dumps(LINES[1] | {"stride": [1, 0]}), "stride is"),
        (json.dumps(LINES[1] | {"residual": True}), "residual is given"),
        (json.dumps(LINES[1] | {"stride": 1.5}), "stride is 1.5"),
        (json.dumps(LINES[1] | {"scale_factor": 2}), "scale_factor is given"),
        (json.dumps(LINES[1] | {"op": "carafe"}), "padding is given"),
        (json.dumps(LINES[1] | {"Groups": 1}), "the key 'groups' is given twice"),
        (json.dumps(LINES[1] | {"name": "a\x1b"}), "name is .* no control characters"),
        ('{"op": "conv",}', "not valid JSON at column 1[45]"),
        (json.dumps(LINES[1] | {"version": 2}), "version is 2"),
        (json.dumps(LINES[1] | {"pass": "input_gradient"}), "pass is given"),
        (json.dumps(LINES[0]), "name is 'up'"),
    ],
)
def test_bad_suite(tmp_path, line, message):
    (tmp_path / "bad.jsonl").write_text(json.dumps(LINES[0]) + "\n" + line)
    with pytest.raises(ValueError, match=f"bad.jsonl:2: {message}"):
        read_suite(tmp_path / "bad.jsonl")


def test_a_suite_past_a_limit_is_refused(tmp_path):
    path = tmp_path / "large.jsonl"
    for text, message in [("\n" * 100_002, "more than 100000 lines"), ("1" * (2**20 + 1), "at most 1048576")]:
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            read_suite(path)
    with path.open("w") as file:
        file.truncate(4 << 30)
    with pytest.raises(ValueError, match="more than 67108864 bytes"):
        read_suite(path)


def test_results_of_version_1_open(capsys):
    assert compare.main(["--redraw", str(Path(__file__).with_name("stored") / "compare-v1.json")]) == 0
    assert "| up | direct | 1.0 | 2.0 | 6.0 (error 0.01) | 3.00x | 2.00x | 1.50x |" in " ".join(
        capsys.readouterr().out.split()
    )


@pytest.mark.parametrize(
    ("was", "damage", "words"),
    [
        ('"seconds": 2e-06', '"seconds": "fast"', "rows[0].seconds is 'fast', but must be a number"),
        ('last": 6e-06', 'last": "6e-06"', "rows[0].peers.PyTorch channels-last is '6e-06', but must be a number"),
        ("30000000000.0", "null", "bytes_per_second is None, but must be a number"),
        ("100000000000.0", "1" + "0" * 400, "peak_flops.int8 is too large"),
        ('"layer": "up"', '"layer": 1', "rows[0].layer is 1, but must be text"),
        ('"skipped": []', '"skipped": "up"', "skipped is 'up', but must be a list"),
        ('"detail"', '"details"', "rows[0].details is not a field"),
        ('"floor": 1e-06', '"floor": 0', "rows[0].floor is 0, but must be a positive time"),
        ('"int8/', '"int4/', "config is 'int4/channels-last', but must begin with a key of peak_flops"),
    ],
)
def test_a_damaged_field_is_named(tmp_path, capsys, was, damage, words):
    text = (Path(__file__).with_name("stored") / "compare-v1.json").read_text()
    (tmp_path / "a.json").write_text(text.replace(was, damage))
    with pytest.raises(SystemExit, match="2"):
        compare.main(["--redraw", str(tmp_path / "a.json")])
    assert words in capsys.readouterr().err


def test_results_of_whole_models_are_read_back_and_a_damaged_field_is_named(tmp_path):
    results, path = zoo.results.Results("here"), tmp_path / "a.json"
    results.add(zoo.results.Result("net", "inference", "eager", (1, 2), 0.25, kernels=[("add", 0.0, 0.125)]))
    results.save(path)
    assert vars(zoo.results.Results.load(path)) == vars(results)
    path.write_text(path.read_text().replace("0.25", '"slow"'))
    with pytest.raises(ValueError, match=r"results\[0\]\.seconds is 'slow'"):
        zoo.results.Results.load(path)


def test_results_of_another_version_are_refused(tmp_path):
    (tmp_path / "a.json").write_text('{"version": 99}')
    with pytest.raises(ValueError, match="version is 99"):
        Results.load(tmp_path / "a.json")


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"version": 1, "machine": "", "results": [{}]}'])
def test_damaged_results_of_whole_models_are_refused_by_name(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(ValueError, match=r"a\.json does not hold results of models\.py"):
        zoo.results.Results.load(tmp_path / "a.json")


def test_gradients_are_checked_and_timed_beside_pytorchs(suite, capsys):
    status, results = run(suite, "--peers", "pytorch", "--passes", "input_gradient", "weight_gradient", "gradients")
    assert (status, [row.flops for row in results.rows[:3]]) == (0, [576, 576, 1152])
    assert [row.algorithm.count("wgrad:") for row in results.rows] == [0, 1, 1] * 2
    for row in results.rows:
        assert set(row.peers) == {"PyTorch channels-last", "PyTorch channels-first"}
        assert row.error is not None and row.error < 1e-5
    assert "### fp32, channels-last, weight_gradient" in capsys.readouterr().out


def test_upsampling_is_timed_beside_interpolate_and_conv(suite):
    suite.write_text(json.dumps(LINES[1] | {"upsample": [2, 3]}))
    status, results = run(suite, "--peers", "pytorch", "--passes", "forward", "gradients")
    (row,) = results.rows
    assert (status, row.flops, len(row.peers)) == (0, 2 * 12 * 20 * 96, 2)
