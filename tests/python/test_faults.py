"""Ctrl-C and a cap on memory, each in a process of its own."""

import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a timer's signal, and a cap on memory")


def output_of(script):
    prelude = "import os, resource, signal\nimport numpy as np, tilefold\n"
    done = subprocess.run([sys.executable, "-c", prelude + textwrap.dedent(script)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_ctrl_c_stops_tuning_and_keeps_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEFOLD_CACHE_DIR", str(tmp_path))
    lines = output_of("""
        layer, x = tilefold.Conv(np.ones((16, 16, 3, 3), "f4")), np.ones((1, 16, 20, 20), "f4")
        layer(x)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            layer.tune(x)
        except KeyboardInterrupt:
            print(layer(x).min())
    """)
    assert lines == ["144.0"]
    assert not (tmp_path / "tuning.json").exists()


def test_memory_runs_out_and_the_process_lives_on():
    lines = output_of("""
        def ones(*shape):
            return np.broadcast_to(np.float32(1), shape)

        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, resource.RLIM_INFINITY))
        for call in (
            lambda: tilefold.conv(ones(1, 1, 40000, 40000), ones(1, 1, 1, 1)),
            lambda: tilefold.conv(ones(1, 40000, 1), ones(40000, 40000, 1)),
            lambda: tilefold.Conv(ones(40000, 40000, 1))(ones(1, 40000, 1)),
            lambda: tilefold.carafe(ones(1, 64, 4000, 4000), ones(1, 1, 8000, 8000), 1, 1, 2),
            lambda: tilefold.to_layout(ones(1, 1, 9000, 9000), "NC1HWC0"),
            lambda: tilefold.conv_transpose(ones(1, 1, 9, 9), ones(1, 1, 1, 1), stride=2**27),
        ):
            try:
                call()
            except (MemoryError, ValueError) as error:
                print("memory" if isinstance(error, MemoryError) else "limit")
        print(tilefold.conv(ones(1, 3, 4), ones(1, 3, 4)).item())
    """)
    assert lines == ["memory"] * 5 + ["limit", "12.0"]
