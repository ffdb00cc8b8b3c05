import math
from collections import Counter
from itertools import combinations, pairwise

import numpy as np
import pytest

from shardpipe.partition.planning.cuts import best_cuts


def table(per_block):
    """[stage, start, stop] from each stage's cost of each block."""
    sums = np.pad(np.cumsum(per_block, axis=1), ((0, 0), (1, 0))).astype(float)
    return sums[:, None, :] - sums[:, :, None]


def slowest(blocks, seconds, memory, devices, budgets):
    used = Counter()
    for stage, each in enumerate(blocks):
        used[devices[stage]] += memory[stage, each.start, each.stop]
    if any(size > budgets[device] for device, size in used.items()):
        return math.inf
    return max(seconds[stage, each.start, each.stop] for stage, each in enumerate(blocks))


def every_cut(count, stages):
    for cuts in combinations(range(1, count), stages - 1):
        yield [range(*ends) for ends in pairwise([0, *cuts, count])]


@pytest.mark.parametrize("repeats_devices", [False, True])
def test_the_cut_equals_brute_force(repeats_devices):
    outcomes = Counter()
    for seed in range(300):
        rng = np.random.default_rng(seed)
        stages = int(rng.integers(1, 6))
        count = int(rng.integers(stages, 12))
        devices = rng.integers(0, 3, stages).tolist() if repeats_devices else list(range(stages))
        seconds, memory = table(rng.random((stages, count))), table(rng.integers(1, 10, (stages, count)))
        budgets = {each: rng.uniform(3.5, 9) * count * devices.count(each) / stages for each in devices}
        problem = seconds, memory, devices, budgets

        best = min(slowest(blocks, *problem) for blocks in every_cut(count, stages))
        found = best_cuts(*problem)
        if best == math.inf:
            assert found is None
        else:
            assert list(found) in list(every_cut(count, stages))
            assert slowest(found, *problem) == best
        is_free = found == best_cuts(seconds, 0 * memory, devices, budgets)
        outcomes["refused" if found is None else "free" if is_free else "bound"] += 1
    assert min(outcomes[kind] for kind in ("refused", "free", "bound")) >= 30


def test_stages_that_do_not_set_the_pace_are_even():
    per_block = np.ones((4, 10))
    per_block[:, -1] = 100
    blocks = best_cuts(table(per_block), table(0 * per_block), range(4), dict.fromkeys(range(4), 1))
    assert [len(each) for each in blocks] == [3, 3, 3, 1]
