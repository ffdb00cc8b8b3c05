"""Choosing the micro-batches of a call."""

from shardpipe.partition.anatomy import Anatomy
from shardpipe.partition.layout import Demand, Layout, group_rows, lay_out
from shardpipe.partition.plan import Plan


class Sizer:
    def __init__(self, anatomy: Anatomy, plan: Plan) -> None:
        self._stages = len(plan.stages)

    def layout(self, demand: Demand, *, micro_batch_size: int | None, recompute: bool) -> Layout:
        if micro_batch_size is not None:
            return Layout(lay_out(demand, group_rows(demand, max_rows=micro_batch_size)))
        tokens = sum(length - demand.shared for length in demand.lengths if length)
        return Layout(lay_out(demand, group_rows(demand, max_tokens=min(max(tokens // (3 * self._stages), 64), 512))))
