"""Thread counts, floating-point modes, forks and the cache folder, each in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, the CPUs of a thread, or XDG's folders")

PRELUDE = """
import os, numpy as np, psutil, tilefold
def threads():
    return {thread.id for thread in psutil.Process().threads()}
def new_threads():
    before = threads()
    tilefold.conv(np.ones((4, 32, 64, 64), "f4"), np.ones((32, 32, 3, 3), "f4"))
    return threads() - before
"""


def output_of(script, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "TILEFOLD_CACHE"))}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment | variables, cwd=cwd, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(("value", "helpers"), [("1", "0"), ("3,2", "2")])
def test_the_pool_follows_omp_num_threads(value, helpers):
    assert output_of("print(len(new_threads()))", OMP_NUM_THREADS=value) == [helpers]


@linux_only
def test_binding_openmp_leaves_the_pool_all_cpus():
    pytest.importorskip("torch")
    script = """
        made = new_threads()
        for _ in range(1000):  # until each has started
            if all(len(os.sched_getaffinity(thread)) > 1 for thread in made):
                break
            __import__("time").sleep(0.01)
        print(len(made), *(len(os.sched_getaffinity(thread)) for thread in made))
    """
    free = output_of(script)
    assert free[1:] == [str(len(os.sched_getaffinity(0)))] * int(free[0])
    assert output_of("import torch\n" + textwrap.dedent(script), OMP_PROC_BIND="true") == free


def test_calls_on_pytorchs_tensors_start_no_threads():
    script = """
        import torch
        torch.set_num_threads(3)
        x, w = torch.rand(4, 32, 64, 64) + 1, torch.ones(32, 32, 3, 3)
        before = threads()
        tilefold.conv(x, w)
        print(len(threads() - before))
    """
    assert output_of(script, OMP_NUM_THREADS="3") == ["0"]


def test_flushing_denormals_gives_the_same_bits_on_any_threads():
    pytest.importorskip("torch")
    script = """
        import torch
        x, w = torch.rand(2, 16, 48, 48) * 1e-20, torch.rand(16, 16, 3, 3) * 1e-20
        tiny = torch.full((1 << 18,), 1e-20)
        torch.set_num_threads(4)
        print(bool(tilefold.conv(x, w).all()))  # the threads start in the usual mode
        torch.set_flush_denormal(True)
        print(any(tilefold.conv(x, w).view(torch.int32).any() for _ in range(20)))
        torch.set_flush_denormal(False)
        print(bool((tiny * tiny).all()))
    """
    assert output_of(script) == ["True", "False", "True"]


@linux_only
def test_a_forked_child_shares_one_team_with_pytorch():
    pytest.importorskip("torch")
    script = """
        import torch
        torch.set_num_threads(3)
        x, w = torch.randn(4, 32, 64, 64), torch.randn(32, 32, 3, 3)
        y = tilefold.conv(x, w)
        if (child := os.fork()) == 0:
            same = torch.equal(tilefold.conv(x, w) + 0, y)
            print(same, len(threads()), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        print(torch.equal(tilefold.conv(x, w), y))
    """
    assert output_of(script) == ["True", "3", "True"]


@linux_only
def test_a_relative_xdg_cache_home_is_ignored(tmp_path):
    script = 'tilefold.Conv(np.ones((1, 1, 1), "f4")).tune(np.ones((1, 1, 4), "f4"))'
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    output_of(script, cwd=tmp_path, HOME=str(tmp_path / "home"), XDG_CACHE_HOME="relative", PYTHONPATH=paths)
    assert (tmp_path / "home/.cache/tilefold/tuning.json").exists()
    assert not (tmp_path / "relative").exists()


@pytest.mark.skipif(sys.platform != "win32", reason="the cache folder of Windows")
def test_the_cache_is_in_local_app_data_as_python_has_set_it(tmp_path):
    script = """
        os.environ["LOCALAPPDATA"] = os.path.abspath("Zoë 木")
        tilefold.Conv(np.ones((1, 1, 1), "f4")).tune(np.ones((1, 1, 4), "f4"))
    """
    output_of(script, cwd=tmp_path)
    assert (tmp_path / "Zoë 木/tilefold/tuning.json").exists()
