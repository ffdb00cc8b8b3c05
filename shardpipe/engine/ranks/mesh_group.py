"""The ranks of a mesh as a group: each runs one stage, and they compare notes before and after the stages run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypedDict, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

from shardpipe.engine.inputs.rows import Rows
from shardpipe.engine.observers.capture import captures_in
from shardpipe.engine.observers.controls import Controls
from shardpipe.engine.ranks.agreement import Fingerprint, check_same, fingerprint
from shardpipe.engine.ranks.assembly import RankAssembly
from shardpipe.engine.ranks.communicator import Communicator
from shardpipe.engine.ranks.group import LayOut, Linked, NeedsT, Outcome, RankGroup, RowsT
from shardpipe.engine.ranks.link import rank_links
from shardpipe.engine.ranks.sums import RankGradients
from shardpipe.engine.ranks.totals import Totals, anyone
from shardpipe.engine.runtime.clipping import gradient_norms
from shardpipe.engine.runtime.executor import rank_virtual_links
from shardpipe.engine.runtime.prefetcher import Prefetchers
from shardpipe.partition.decision import Decision, decide
from shardpipe.partition.facts import Watching
from shardpipe.partition.layout.micro_batch import Layout, MicroBatch
from shardpipe.partition.layout.tree import Forest
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.placement import Placement
from shardpipe.partition.rules import PIPELINE

_Note = TypeVar("_Note")


class _Opening(TypedDict):
    """What a rank tells the others at the start of a step."""

    call: dict[str, Fingerprint]
    watching: Sequence[bool]
    has_head: bool
    seeds: list[int] | None
    is_new: bool


class _LayoutNote(TypedDict):
    micro_batches: Sequence[Sequence[object]]
    lookahead: int
    recompute: bool
    parks: bool
    wave: int
    reasons: Mapping[str, str]


class MeshGroup(RankGroup):
    """No graph spans ranks, so there is neither `model(...)` nor a direct path."""

    spans_processes = True
    gradients_type = RankGradients

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self._replicated: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._summed: list[Tensor] = []  # The replicated tensors whose gradients the present step sums.
        self._is_awaited = False  # Other ranks will wait for another note from this one.
        self._depth = 0  # Of `stepping`.

    def local_stages(self, count: int) -> Sequence[int]:
        return (self.communicator.stage,)

    def placed(self, placement: Placement) -> Placement:
        return replace(placement, devices=(self.communicator.device,) * self.communicator.stages)

    def assemble(
        self, model: nn.Module, anatomy: Anatomy, placement: Placement, prefetchers: Prefetchers, controls: Controls
    ) -> RankAssembly:
        self._has_shared_weights, self._controls = False, controls
        self._assembly = RankAssembly(model, anatomy, placement, prefetchers, controls, self.communicator)
        return self._assembly

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """`generate` has one around all of its steps, and its last note is in `check_same`."""
        self._is_awaited, self._depth = True, self._depth + 1
        try:
            yield
            self._is_awaited = self._depth > 1
        except BaseException as error:
            if self._is_awaited:
                self._is_awaited = False
                self.communicator.tell_of(error)
            raise
        finally:
            self._summed, self._depth = [], self._depth - 1

    def _compare(self, doing: str, note: _Note, *, is_last: bool = False) -> list[_Note]:
        """Everyone's note. If this raises, it does so on all ranks."""
        self._is_awaited = False
        notes = self.communicator.compare(doing, note)
        self._is_awaited = not is_last
        return notes

    def agree(self, rows: RowsT, decision: Decision) -> tuple[RowsT, Decision]:
        if rows.call.grad_scaler is not None:
            raise ValueError("a GradScaler would skip a step on some ranks and not on others: use bf16.")
        if decision.is_direct:
            reason = decision.reasons[PIPELINE]
            raise RuntimeError(f"across ranks there is no direct path, which this call needs because {reason}.")
        self._summed = list(self._replicated.values()) if rows.call.method == "forward_backward" else []
        notes = self._compare(rows.call.method, self._opening(rows, decision))
        check_same([note["call"] for note in notes])
        if any(note["is_new"] for note in notes):
            self._assembly.share_weights()
            self._has_shared_weights = True
        if notes[0]["seeds"] is not None:
            rows = rows.with_seeds(torch.tensor(notes[0]["seeds"], device="cpu"))
        watching = Watching(*anyone(note["watching"] for note in notes))
        lacks_head = not notes[self.communicator.pipeline[0]]["has_head"]
        return rows, decide(replace(decision.facts, watching=watching, first_stage_lacks_head=lacks_head))

    def _opening(self, rows: Rows, decision: Decision) -> _Opening:
        call, facts, assembly = rows.call, decision.facts, self._assembly
        must_match = {
            **rows.contents(),
            "their settings": (call.micro_batch_size, not call.loss_fn, self._controls.recompute, facts.switched_off),
            "the tensors given to `replicate`": [tuple(x.shape) for x in self._summed],
            "which weights are trained": facts.state and np.array(facts.state.trained),
        }
        return {
            "call": {name: fingerprint(value) for name, value in must_match.items()},
            "watching": facts.watching,
            "has_head": assembly.anatomy.is_head_the_embedding and assembly.probes.head_form is not None,
            "seeds": None if rows.seeds is None or self.communicator.rank else rows.seeds.tolist(),
            "is_new": not self._has_shared_weights,
        }

    def own_part(self, tree: Forest) -> Forest:
        """A replica that is left nothing repeats a part with a weight of 0, to keep in step."""
        own = tree.part(self.communicator.replica, self.communicator.replicas)
        self.weight = 0.0 if own is None else 1.0
        return own or tree.part(0, len(tree.tree)) or tree

    def choose(
        self, lay_out: LayOut[RowsT, NeedsT], rows: RowsT, needs: NeedsT, tree: Forest, decision: Decision
    ) -> tuple[Layout, Decision]:
        """The last stage does: a rank that has replaced one of its modules would choose otherwise."""
        communicator = self.communicator
        is_last = communicator.stage == communicator.stages - 1
        notes = self._compare("laying out", _as_note(*lay_out(rows, needs, tree, decision)) if is_last else None)
        note = cast(_LayoutNote, notes[communicator.pipeline[-1]])
        return _layout_in(note), replace(decision, reasons=note["reasons"])

    @contextmanager
    def links(self, owners: Sequence[int], devices: Sequence[torch.device]) -> Iterator[Linked]:
        """A rank sees at its next action that it is cancelled, and so needs no waking."""
        communicator = self.communicator
        with rank_links(communicator) as links:
            yield rank_virtual_links(owners, communicator.stage, communicator.device, links), lambda: None

    def add_up(self, rows: Rows, outcome: Outcome) -> None:
        captures = captures_in(rows.call.observers)
        totals = Totals(self.communicator, self._assembly, outcome, self._summed, captures, is_spare=not self.weight)
        notes = self._compare("the stages", totals.note(), is_last=True)
        super().add_up(rows, Outcome(is_finite=all(note["is_finite"] for note in notes)))
        totals.add_up(notes)

    def summed(self, x: Tensor) -> Tensor:
        x = x.detach().type(torch.float32) * self.weight  # Ranks that read no piece do not know its dtype.
        for group in (self.communicator.along_dp, self.communicator.along_pp):
            self.communicator.sum_(x, group)
        return x

    def everyone(self, doing: str, value: int) -> list[int]:
        return self._compare(doing, value)

    def of_first_rank(self, doing: str, x: Tensor) -> Tensor:
        return torch.tensor(self._compare(doing, x.tolist())[0], dtype=x.dtype, device=x.device)

    def check_same(self, doing: str, values: Mapping[str, object]) -> None:
        check_same(self._compare(doing, {name: fingerprint(value) for name, value in values.items()}, is_last=True))
        self._is_awaited = True

    def note_replicated(self, tensor: Tensor) -> None:
        self._replicated[id(tensor)] = tensor

    def gradient_norms(self, model: nn.Module, order: float, device: torch.device) -> list[Tensor]:
        """The same on every rank."""
        communicator = self.communicator
        with communicator.together("clip_grad_norm_") as notes:
            # The first stage also counts what several hold: tied weights, and a PEFT model's prompt.
            weights = self._assembly.own_weights if communicator.stage else model.parameters()
            norms = gradient_norms(weights, order, device)
            notes.mine = torch.stack(norms).tolist() if norms else []
        return list(torch.tensor([x for rank in communicator.grid[0] for x in notes.everyone[rank]], device=device))


def _as_note(layout: Layout, decision: Decision) -> _LayoutNote:
    return _LayoutNote(
        micro_batches=[each._replace(leaves=tuple(each.leaves)) for each in layout.micro_batches],
        lookahead=layout.lookahead,
        recompute=layout.recompute,
        parks=layout.parks,
        wave=layout.wave,
        reasons=decision.reasons,
    )


def _layout_in(note: _LayoutNote) -> Layout:
    """From JSON, in which tuples have become lists."""
    listed = note["micro_batches"]
    micro_batches = (MicroBatch._make(tuple(x) if isinstance(x, list) else x for x in fields) for fields in listed)
    return Layout(tuple(micro_batches), note["lookahead"], note["recompute"], parks=note["parks"], wave=note["wave"])
