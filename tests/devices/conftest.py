"""Tests in this folder run on real GPUs where there are any, and otherwise on the virtual devices.

The virtual devices appear only once a test starts: at import, name them by string.
"""

import os

import pytest

from tests import virtual
from tests.devices.pairs import GPUS, PAIRS


@pytest.fixture(scope="session", autouse=True)
def devices():
    """Four device names. With fewer than four real GPUs, some are the same."""
    if GPUS:
        return tuple(f"cuda:{index % GPUS}" for index in range(4))
    try:
        return tuple(virtual.install(4))
    except virtual.NoCompilerError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def no_races(devices):
    """A test that races on purpose takes its races itself."""
    yield
    if not GPUS and (races := virtual.take_races()):
        pytest.fail("streams race:\n" + "\n".join(races[:20]), pytrace=False)


@pytest.fixture(params=PAIRS, ids=",".join)
def pair(request):
    return request.param


def pytest_runtest_setup(item):
    if GPUS and item.get_closest_marker("virtual"):
        pytest.skip("needs the virtual devices, which are not installed beside real GPUs")
