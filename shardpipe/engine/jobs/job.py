"""What runs a call's tokens through the stages. It hands pieces to a readout, and knows nothing of losses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch

from shardpipe.compat.calls import has_forward_hooks
from shardpipe.engine.inputs.rows import Rows
from shardpipe.engine.observers.observer import Observer, observing
from shardpipe.engine.ranks.group import Outcome
from shardpipe.engine.readouts.readout import Readout
from shardpipe.engine.runtime.frames import Execution
from shardpipe.engine.runtime.gradients import Gradients
from shardpipe.engine.runtime.precise_sums import Aliases
from shardpipe.engine.runtime.runtime import Runtime
from shardpipe.engine.runtime.ties import Ties
from shardpipe.partition.layout.micro_batch import MOST_HALF_PRECISION_TERMS, Layout


class Job(Protocol):
    def run(self, readout: Readout[object], gradients: Gradients | None) -> Outcome:
        """With `gradients`, it also runs the backward from the roots that the readout gives it."""


@contextmanager
def executing(
    runtime: Runtime,
    rows: Rows,
    ties: Ties,
    layout: Layout | None,
    gradients: Gradients | None,
    own_observers: Sequence[Observer] = (),
) -> Iterator[Execution]:
    """Around a job's forwards: observers are on their modules, and tied weights on their way to the stages.

    The direct path has no `layout`. `own_observers` are the engine's, which come after the caller's.
    """
    call = rows.call
    has_hooks = runtime.state.hooked or any(map(has_forward_hooks, runtime.stages.values()))
    joins_many = layout is not None and len(layout.micro_batches) > MOST_HALF_PRECISION_TERMS and gradients is None
    with (
        observing(runtime.model, ties, [*call.observers, *own_observers], rows.count, rows.output_device) as acts,
        ties.for_call(runtime.stages, None if layout is None else gradients) as tied_weights,
    ):
        yield Execution(
            ties,
            tied_weights,
            recompute=runtime.controls.recompute or (layout is not None and layout.recompute),
            parks=layout is not None and layout.parks,
            seeds=rows.seeds,
            restores_generators=layout is None,
            observers=acts,
            has_user_code=bool(call.observers or call.loss_fn or has_hooks or rows.is_hand_built),
            loop=call.loop,
            trusts_by_token=not call.needs_whole_rows and rows.seeds is None,
            aliases=Aliases() if joins_many and torch.is_grad_enabled() else None,
        )
