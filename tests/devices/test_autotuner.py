from functools import partial

import torch

from tests.autotuned import AddOneOnHost, Tuning
from tests.oracle import make_batch, sharded_pair


def test_two_threads_may_launch_one_autotuned_kernel_once_stages_have_run(devices):
    tuning, tensors = Tuning(AddOneOnHost()), [torch.zeros(size) for size in (8, 16)]
    sharded_pair("llama", devices[:2])[0].score(**make_batch())
    tuning.collide(*(partial(tuning.tuner[(1,)], x, len(x)) for x in tensors))
    assert all((x == 1).all() for x in tensors)
