"""A row's dropout masks do not depend on the devices."""

import torch

from shardpipe.engine.runtime.transfer import arrive
from shardpipe.kernels.dropout import DropoutKeys
from tests.cases import each_value
from tests.keyed_rows import assert_batch_equals_rows, with_dropout


@each_value(model_type=["gpt2", "llama"], seeded=[True, False])
def test_eight_rows_on_four_stages_equal_eight_calls_on_one(devices, model_type, seeded):
    whole = with_dropout(model_type, 0.1, [devices[i] for i in (3, 0, 1, 2)], recompute=seeded, micro_batch_size=3)
    assert_batch_equals_rows(whole, with_dropout(model_type, 0.1, devices[:1]), seeded=seeded)


def test_a_device_draws_the_cpu_s_masks(devices):
    keys, x = DropoutKeys(torch.tensor([0, -1, 2**62]), arrive, site="h.0"), torch.ones(3, 4, 33, 33)
    assert keys.mask(x.to(devices[1]), 0.3).cpu().equal(keys.mask(x, 0.3))
