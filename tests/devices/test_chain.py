"""Hand-built stages on devices."""

import pytest

from tests.cases import each_value
from tests.chains import assert_like_sequential, assert_masks_ignore_the_split, awkward_modules, chained
from tests.devices.pairs import PAIRS


@each_value(pair=PAIRS, recompute=[False, True])
def test_tuples_and_in_place_starts(pair, recompute):
    modules = awkward_modules()
    assert_like_sequential(chained(pair * 2, modules, micro_batch_size=2, recompute=recompute), modules)


@pytest.mark.parametrize("recompute", [False, True])
def test_dropout_masks_ignore_the_devices(devices, recompute):
    assert_masks_ignore_the_split(devices[::-1], micro_batch_size=3, recompute=recompute)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_weight_that_three_stages_share(devices, recompute):
    modules = awkward_modules()
    modules[2].mix.weight = modules[1].left.weight = modules[0][0].weight
    assert_like_sequential(chained([devices[1], "cpu", devices[0], devices[1]], modules, recompute=recompute), modules)
