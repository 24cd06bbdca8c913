"""bench/sweep.py: its layers and its report."""

import math

import pytest
import torch

import sweep
import tilefold
from harness import cpu, operands
from harness.plausible import KINDS, Traits, plausible_layers
from harness.results import Results, Row
from harness.suite import LAYOUTS, Config, read_suite


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_layers_are_seeded_and_cover_every_class(device):
    layers = plausible_layers(500, 0, device)
    assert layers[:20] == plausible_layers(20, 0, device) != plausible_layers(20, 1, device)
    traits = [Traits.of(layer.name) for layer in layers]
    assert len({(each.op, each.kind, each.layout) for each in traits}) == 2 * len(KINDS) * 2
    assert len({(each.op, each.rank, each.size) for each in traits}) == 2 * 3 * 3


def test_no_layer_is_left_to_the_reference():
    for layer in plausible_layers(500, 0, "cpu"):
        last = Traits.of(layer.name).layout == LAYOUTS[0]
        x, w = (operands.empty(shape, torch.float32, "cpu", last) for shape in (layer.x, layer.w))
        kind = tilefold.ConvTranspose if layer.transposed else tilefold.Conv
        ours = kind(w, **layer.geometry)
        plan = ours._plan(x)
        assert plan.algorithm != "reference", layer
        assert plan.output[0] == layer.y


def test_a_run_times_each_layer_in_its_own_layout(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cpu, "TURN_SECONDS", cpu.TURN_SECONDS)  # so that it is put back
    monkeypatch.setattr(cpu, "ROUNDS", 1)
    monkeypatch.setattr(cpu, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(cpu, "best_turn", lambda call: 1.0)
    saved = tmp_path / "sweep.json"
    assert sweep.main(["--count", "30", "--json", str(saved), "--peers", "pytorch", "--layers", "depthwise"]) == 0
    assert read_suite(saved.with_suffix(".jsonl")) == plausible_layers(30, 0, "cpu")
    layouts = [Config.parse(row.config, "").layout for row in Results.load(saved).rows]
    assert layouts == ["channels-last", "channels-last", "channels-first"]
    assert "| conv, depthwise | 2 |" in capsys.readouterr().out


def test_report_names_weak_layers_and_those_on_the_reference(tmp_path, capsys):
    rows = [
        Row(f"conv.2d.dense.tiny.channels-last.{i}", "conv", "", "", 1, 1, 1, 1, algorithm=name, peers={"A": seconds})
        for i, (name, seconds) in enumerate([("direct", 8), ("reference", 0.25)])
    ]
    Results("", "", {}, {}, 1, rows=rows).save(tmp_path / "sweep.json")
    assert sweep.main(["--redraw", str(tmp_path / "sweep.json")]) == 1
    printed = capsys.readouterr().out
    assert f"| conv, dense | 2 | {math.sqrt(2):.2f}x | 0.25x | 1 |" in printed
    assert "- on the reference: conv.2d.dense.tiny.channels-last.1" in printed
