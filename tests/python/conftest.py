import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# The tests of the benchmarks, which are for Linux.
collect_ignore = (
    [] if sys.platform == "linux" else ["test_calibrate.py", "test_compare.py", "pytorch/test_torch_models.py"]
)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Keeps the user's tuning file and the tests apart."""
    os.environ["TILEFOLD_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def _default_cuda_flags():
    """Undoes what a test set. The older flag of tf32, which torch.export reads, also resets the newer ones."""
    yield
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.benchmark = False
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture
def without_tf32():
    torch.backends.cudnn.allow_tf32 = False
