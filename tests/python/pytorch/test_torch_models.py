"""bench/models.py: its processes take turns, and only checked results count."""

import os
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from zoo import measure, networks, turns
from zoo.results import Result, Results


def work(job, channel):
    name, path = job
    if name == "crashes in its turn":
        with channel.turn():
            os._exit(1)
    while name == "never ends":
        with path.open("a") as file:
            file.write(".")
        time.sleep(0.001)
    while not path.exists():
        time.sleep(0.001)
    with channel.turn():
        time.sleep(0.05)  # for the signal to arrive
        before = path.read_text()
        time.sleep(0.05)
        quiet = path.read_text() == before
    channel.send((name, quiet))


def test_others_stop_for_a_turn_and_no_job_holds_up_the_rest(tmp_path):
    class Finished(Exception):
        pass

    def receive(message):
        raise Finished(message)

    jobs = [(name, tmp_path / "ticks") for name in ("never ends", "crashes in its turn", "measures")]
    with pytest.raises(Finished, match=r"\('measures', True\)"):
        turns.run(work, jobs, receive, "fork", 2, 60)
    turns.run(work, jobs[:1], receive, "fork", 1, 0.05)


def test_the_table_takes_the_best_sound_layout(tmp_path):
    results = Results("machine")
    for model, variant, seconds, error in [
        ("a", "eager/first", 0.008, 1e-3),
        ("a", "eager/last", 0.004, 1e-3),
        ("a", "convert/first", 0.002, 2e-3),
        ("a", "convert/last", 0.001, 4e-3),
        ("b", "eager/first", 0.008, 0.0),
        ("b", "convert/first", 0.001, float("nan")),
    ]:
        results.add(Result(model, "inference", variant, (1, 2), seconds, errors=[error]))
    results.save(tmp_path / "results.json")
    results = Results.load(tmp_path / "results.json")
    assert results.markdown("inference", ["a", "b"]).splitlines()[2:] == [
        "| a | 1x2 | 4.00 L | 2.00 | 2.00x |",
        "| b | 1x2 | 8.00 |  |  |",
        "| Geometric mean |  |  |  | 2.00x of 1 |",
    ]
    assert results.faults() == [
        "a, inference, convert/last: its error is 4.0e-03, above 3.0e-03",
        "b, inference, convert/first: its error is nan, above 1.0e-04",
    ]


@pytest.mark.parametrize("mode", ["inference", "training"])
def test_a_model_is_checked_and_timed(mode, tmp_path, monkeypatch):
    monkeypatch.setitem(networks.NETWORKS, "piper", networks.NETWORKS["piper"]._replace(on_cpu=(1, 192, 2)))
    monkeypatch.setitem(measure._ROUND_SECONDS, "cpu", 1e-6)
    monkeypatch.setattr(measure, "keep_freed_memory", lambda: None)  # it would outlast the test
    sent = []
    job = measure.Job("piper", mode, ("convert/last",), "cpu", tmp_path, profile=False)
    measure.work(job, SimpleNamespace(turn=nullcontext, send=sent.append))
    result = sent[-1]
    assert not result.failure
    assert result.seconds > 0
    assert len(result.errors) == 1 + (mode == "training")
    assert all(0 < error < 1e-4 for error in result.errors)
