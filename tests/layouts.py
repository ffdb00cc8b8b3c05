"""Layouts for tiny models, which gain too little from chunks, packs or lent heads for the sizer to choose them."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from shardpipe.partition.planning.layout import Layout, even_packs, group_rows, lay_out, pack
from shardpipe.partition.planning.sizing import Sizer


def single_rows(demand):
    return lay_out(demand, group_rows(demand, max_rows=1))


def chunks_of_three(demand):
    assert demand.may_chunk
    pieces = lay_out(demand, group_rows(demand, max_rows=2), lambda start, stop: range(start, stop, 3))
    return tuple(replace(each, late_head=i % 2 == 1) for i, each in enumerate(pieces))


def one_pack(demand):
    return _if_allowed(demand, (pack(demand, even_packs(demand, 1)[0], ()),))


def two_packs(demand):
    shared = lay_out(demand, [])
    return _if_allowed(demand, (*shared, *(pack(demand, rows, (0,) * len(shared)) for rows in even_packs(demand, 2))))


def _if_allowed(demand, pieces):
    longest = max(2 * max(demand.lengths), *(each.stop for each in pieces))
    return pieces if longest <= demand.pack_limit else single_rows(demand)


@contextmanager
def forced(make_pieces, lend=False):
    """With `lend`, two heads in three are lent where the call allows it. Yields the layouts that are given out."""
    used = []

    def layout(_self, demand, **_settings):
        pieces = list(make_pieces(demand))
        for i, each in enumerate(pieces):
            if lend and demand.may_lend and each.rows and i % 3 != 2:
                pieces[i] = replace(each, lent_head=True, late_head=False)
        used.append(Layout(tuple(pieces), 1))
        return used[-1]

    with mock.patch.object(Sizer, "layout", layout):
        yield used
