import pytest
import torch


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    """A plan for "cuda:0" must not depend on the GPUs of the machine that runs these tests."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
