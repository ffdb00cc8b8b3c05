import atexit
import gc
import os
import warnings

import pytest
import torch

import shardpipe
from tests.meddling import no_cycle_collector
from tests.virtual import own_process


def pytest_configure(config):
    config.addinivalue_line("markers", "virtual: needs the virtual devices' log, capacities or faults")
    # The count of threads changes the last bits, and with more threads than cores each tiny op waits for one.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    # TF32 keeps 10 bits of an fp32 product, far fewer than the tests compare.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    if not torch.cuda.is_available():
        config.pluginmanager.register(own_process.plugin(config.rootpath / "tests" / "devices"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a million objects that live until the end. Frozen, they no longer slow every pass of `gc`."""
    with no_cycle_collector():
        result = yield
        gc.freeze()
    gc.set_threshold(10_000)
    atexit.register(gc.unfreeze)  # Or Triton reports its objects as leaked.
    return result


@pytest.fixture(autouse=True)
def fallback_is_an_error():
    """No test may pass through the direct path unnoticed. One that means to says so with `pytest.warns`."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", shardpipe.DirectPathWarning)
        yield


@pytest.fixture
def direct_path_is_expected():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", shardpipe.DirectPathWarning)
        yield
