"""Layouts for tiny models, which gain too little from chunks, packs or lent heads for the sizer to choose them."""

from contextlib import contextmanager
from unittest import mock

from shardpipe.partition.layout.arranging import Limits, arrange
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.planning.sizing import Sizer


def single_rows(demand):
    return arrange(demand, Limits(8, lines=1))


def chunks_of_three(demand):
    assert demand.may_chunk
    micro_batches = arrange(demand, Limits(8, lines=2), lambda start, stop, _: range(start, stop, 3))
    return tuple(
        each._replace(late_head=i % 2 == 1 and not demand.loss_fn_columns) for i, each in enumerate(micro_batches)
    )


def one_pack(demand):
    return arrange(demand, Limits(demand.tree.tokens, packs=demand.pack_limit > 0))


def two_packs(demand):
    return arrange(demand, Limits(demand.tree.tokens * 2 // 3, packs=demand.pack_limit > 0))


@contextmanager
def forced(make_micro_batches, lend=False):
    """With `lend`, two heads in three are lent where the call allows it. Yields the layouts that are given out."""
    used = []

    def layout(_self, demand, **_settings):
        micro_batches = list(make_micro_batches(demand))
        for i, each in enumerate(micro_batches):
            if lend and demand.may_lend and not each.is_shared_prefix and i % 3 != 2:
                micro_batches[i] = each._replace(lent_head=True, late_head=False)
        used.append(Layout(tuple(micro_batches), 1))
        return used[-1]

    with mock.patch.object(Sizer, "layout", layout):
        yield used
