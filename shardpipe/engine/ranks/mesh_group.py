"""Calls on a language model whose stages are the ranks of a mesh."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import TypedDict
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from shardpipe.engine.assembly import Assembly
from shardpipe.engine.call import Options, loss_output
from shardpipe.engine.decision import Declines, Watching
from shardpipe.engine.ends import embed
from shardpipe.engine.fast_paths import FastPaths
from shardpipe.engine.generation.across_ranks import generate_across
from shardpipe.engine.generation.start import Generation
from shardpipe.engine.joiner import LossOutput
from shardpipe.engine.language_model import LanguageRunner, RowNotFinite
from shardpipe.engine.observers.capture import captures_in
from shardpipe.engine.preparing import prepare
from shardpipe.engine.ranks.agreement import Fingerprint, check_same, fingerprint
from shardpipe.engine.ranks.assembly import RankAssembly
from shardpipe.engine.ranks.communicator import Communicator
from shardpipe.engine.ranks.link import rank_links
from shardpipe.engine.ranks.sums import RankGradients
from shardpipe.engine.ranks.totals import Totals, anyone
from shardpipe.engine.ranks.weights import save_stages
from shardpipe.engine.runtime.clipping import gradient_norms
from shardpipe.engine.runtime.executor import rank_virtual_links
from shardpipe.engine.runtime.gradients import Replicas
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.engine.runtime.workers import Workers
from shardpipe.engine.work import Prepared, Work
from shardpipe.partition.layout.micro_batch import Layout, MicroBatch
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.planning.plan import Plan
from shardpipe.partition.weights.saving import Folder, SaveOptions


class _Opening(TypedDict):
    """What a rank tells the others at the start of a call."""

    call: dict[str, Fingerprint]
    watch: Sequence[bool]
    has_head: bool
    seeds: list[int] | None
    is_new: bool


class _LayoutNote(TypedDict):
    micro_batches: Sequence[Sequence[object]]
    lookahead: int
    recompute: bool
    parks: bool
    wave: int
    declines: Declines


class RankRunner(LanguageRunner):
    """No graph spans ranks, so there is neither a `forward` nor a direct path."""

    assembly: RankAssembly
    gradients_type = RankGradients

    def __init__(
        self, model: nn.Module, anatomy: Anatomy, plan: Plan, fast_paths: FastPaths, communicator: Communicator
    ) -> None:
        self.communicator = communicator
        self._replicated: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        placement = replace(plan.placement, devices=(communicator.device,) * communicator.stages)
        super().__init__(model, anatomy, plan, fast_paths, placement, communicator.stage)
        self.workers = Workers([communicator.device])

    def _new_assembly(self, anatomy: Anatomy) -> RankAssembly:
        self._has_shared_weights = False
        return RankAssembly(self.model, anatomy, self.placement, self.prefetchers, self.controls, self.communicator)

    def fall_back(self, reason: str, *, is_expected: bool) -> None:
        raise RuntimeError(f"across ranks there is no direct path, which this call needs because {reason}.")

    def _losses(self, inputs: dict[str, object], options: Options, *, backward: bool) -> LossOutput:
        communicator = self.communicator
        with self.calling() as turn, ExitStack() as stack:
            with communicator.together("forward_backward" if backward else "score") as start:
                if options.grad_scaler is not None:
                    raise ValueError("a GradScaler would skip a step on some ranks and not on others: use bf16.")
                gradients = stack.enter_context(self.all_or_nothing(False)) if backward else None
                stack.enter_context(torch.set_grad_enabled(backward))
                prepared = stack.enter_context(prepare(self, inputs, options, turn, gradients))
                replicated = list(self._replicated.values()) if backward else []
                start.mine = self._opening_note(prepared, replicated)
            prepared = self._agreed(prepared, start.everyone)
            # The last stage lays out for all: a rank that has replaced one of its modules would choose otherwise.
            with communicator.together("laying out") as layouts:
                work, is_spare = self._own_work(prepared, backward, start.everyone)
                if communicator.stage == communicator.stages - 1:
                    layouts.mine = _as_note(*self._layout(prepared, work))
            with communicator.together("the stages") as end, rank_links(communicator) as links:
                job = self._job(prepared, work, *_from_note(layouts.everyone[communicator.pipeline[-1]]), gradients)
                self.execute(
                    job, rank_virtual_links(self.owning_stages, communicator.stage, communicator.device, links)
                )
                captures = captures_in(turn.observers)
                totals = Totals(communicator, self.assembly, job, prepared.batch, replicated, captures, is_spare)
                end.mine = totals.note() | {"is_finite": job.are_mixed_rows_finite()}
            if not all(note["is_finite"] for note in end.everyone):
                raise RowNotFinite(prepared.call.seeds)
            totals.add_up(end.everyone)
            losses = job.losses().detach().type(torch.float32) * (not is_spare)
            for group in (communicator.along_dp, communicator.along_pp):  # The first stage has those of lent heads.
                communicator.sum_(losses, group)
            return loss_output(losses, prepared.counts, prepared.divisor, prepared.output_device)

    def turn(self) -> AbstractContextManager[bool]:  # type: ignore[override]
        if self.is_nested:
            raise RuntimeError("across ranks the model cannot be called from inside one of its own calls.")
        return super().turn()

    def current(self) -> Assembly:
        return self.assembly if self.is_nested else super().current()

    def _opening_note(self, prepared: Prepared, replicated: list[Tensor]) -> _Opening:
        batch, options, seeds = prepared.batch, prepared.options, prepared.call.seeds
        must_match = {
            "`input_ids`": batch.ids,
            "`inputs_embeds`": batch.embeds,
            "`attention_mask`": batch.real,
            "`position_ids`": batch.positions,
            "`labels`": batch.labels,
            "`labels_are_shifted`": batch.labels_are_shifted,
            "the prompt": batch.prompt,
            "`prompt_at`": batch.splice.at,
            "`groups`": prepared.groups,
            "`logits_to_keep`": batch.kept,
            "`row_seeds`": options.row_seeds,
            "`num_items_in_batch`": prepared.divisor,
            "their settings": (
                options.micro_batch_size,
                options.loss_fn is None,
                self.controls.recompute,
                self.fast_paths,
            ),
            "the tensors given to `replicate`": [tuple(x.shape) for x in replicated],
            "train or eval mode": seeds is None,
            "which weights are trained": np.array(self.state.trained),
        }
        return {
            "call": {name: fingerprint(value) for name, value in must_match.items()},
            "watch": prepared.watching,
            "has_head": self.assembly.anatomy.is_head_the_embedding and self.assembly.probes.head_form is not None,
            "seeds": None if seeds is None or self.communicator.rank else seeds.tolist(),
            "is_new": not self._has_shared_weights,
        }

    def _agreed(self, prepared: Prepared, notes: list[_Opening]) -> Prepared:
        check_same([note["call"] for note in notes])
        if any(note["is_new"] for note in notes):
            self.assembly.share_weights()
            self._has_shared_weights = True
        if notes[0]["seeds"] is not None:
            prepared.call.seeds = torch.tensor(notes[0]["seeds"], device="cpu")
        return replace(prepared, watching=Watching(*anyone(note["watch"] for note in notes)))

    def _own_work(self, prepared: Prepared, backward: bool, notes: list[_Opening]) -> tuple[Work, bool]:
        """Replicas divide the tree. One that is left nothing repeats a part at no weight, to keep in step."""
        communicator = self.communicator
        work = Work.of(self.assembly, prepared, self._loss_readout(prepared, backward), self.fast_paths)
        if not notes[communicator.pipeline[0]]["has_head"]:
            work = replace(work, declines={"lend_head": "the first stage does not hold the head"} | work.declines)
        own = work.forest.part(communicator.replica, communicator.replicas)
        if own is not None:
            return replace(work, forest=own), False
        gradient = work.readout.loss_gradient
        readout = replace(work.readout, loss_gradient=None if gradient is None else gradient * 0)
        return replace(work, forest=work.forest.part(0, len(work.forest.tree)) or work.forest, readout=readout), True

    def replicate(self, tensor: Tensor) -> Replicas:
        if tensor.requires_grad and not self.is_nested:  # Then every rank gets here, and in the same order.
            self._replicated[id(tensor)] = tensor
        return super().replicate(tensor)

    def generate(self, asked: Generation) -> Tensor | ModelOutput:
        return generate_across(self, self.communicator, asked)

    def save(self, folder: Folder, options: SaveOptions) -> None:
        save_stages(self, self.communicator, folder, **options)

    def gradient_norms(self, order: float) -> list[Tensor]:
        """The norms of all the model's gradients, each once, and the same on every rank."""
        communicator = self.communicator
        with self.turn(), communicator.together("clip_grad_norm_") as notes:
            # The first stage also counts what several hold: tied weights, and a PEFT model's prompt.
            weights = self.assembly.own_weights if communicator.stage else self.model.parameters()
            norms = gradient_norms(weights, order, self.devices[0])
            notes.mine = torch.stack(norms).tolist() if norms else []
        return list(
            torch.tensor(
                [norm for rank in communicator.grid[0] for norm in notes.everyone[rank]], device=communicator.device
            )
        )

    def embed(self, ids: Tensor, output_device: torch.device | None) -> Tensor:
        """The first stage's result, on every rank."""
        communicator = self.communicator
        with self.turn(), communicator.together("embed") as notes:
            anatomy = self.refresh().anatomy
            if torch.is_grad_enabled() and any(w.requires_grad for w in anatomy.module(anatomy.embedding).parameters()):
                raise RuntimeError(
                    "across ranks `embed` gives no gradient to the embedding: pass `input_ids` to the call, "
                    "or use `embed` under `torch.no_grad()`."
                )
            if communicator.stage == 0:
                embeds = arrive(embed(self, ids, output_device), communicator.device).detach().contiguous()
            else:
                embeds = torch.empty((*ids.shape, anatomy.width), dtype=anatomy.dtype, device=communicator.device)
            notes.mine = {"the ids": fingerprint(ids)}
        check_same(notes.everyone)
        communicator.broadcast_(embeds, communicator.pipeline[0], communicator.along_pp)
        return arrive(embeds, self.output_device(output_device, ids))


def _as_note(layout: Layout, declines: Declines) -> _LayoutNote:
    micro_batches = [each._replace(leaves=tuple(each.leaves)) for each in layout.micro_batches]
    return _LayoutNote(
        micro_batches=micro_batches,
        lookahead=layout.lookahead,
        recompute=layout.recompute,
        parks=layout.parks,
        wave=layout.wave,
        declines=declines,
    )


def _from_note(note: _LayoutNote) -> tuple[Layout, Declines]:
    """From JSON, in which tuples have become lists."""
    listed = note["micro_batches"]
    micro_batches = (MicroBatch._make(tuple(x) if isinstance(x, list) else x for x in fields) for fields in listed)
    layout = Layout(tuple(micro_batches), note["lookahead"], note["recompute"], parks=note["parks"], wave=note["wave"])
    return layout, note["declines"]
