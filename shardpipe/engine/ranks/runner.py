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

from shardpipe.engine.causal_lm.assembly import Assembly
from shardpipe.engine.causal_lm.declines import Declines, Watching
from shardpipe.engine.causal_lm.decoding.start import Generation
from shardpipe.engine.causal_lm.ends import embed
from shardpipe.engine.causal_lm.preparing import prepare
from shardpipe.engine.causal_lm.runner import LanguageRunner, RowNotFinite
from shardpipe.engine.causal_lm.work import Prepared, Work
from shardpipe.engine.fast_paths import FastPaths
from shardpipe.engine.outputs import LossOutput
from shardpipe.engine.ranks.agreement import Fingerprint, check_same, fingerprint
from shardpipe.engine.ranks.assembly import RankAssembly
from shardpipe.engine.ranks.generation import generate_across
from shardpipe.engine.ranks.link import rank_links
from shardpipe.engine.ranks.sums import RankGradients
from shardpipe.engine.ranks.team import Team
from shardpipe.engine.ranks.totals import Totals, anyone
from shardpipe.engine.ranks.weights import save_stages
from shardpipe.engine.request import Options, loss_output
from shardpipe.engine.runtime.capture import captures_in
from shardpipe.engine.runtime.clipping import gradient_norms
from shardpipe.engine.runtime.executor import rank_leg_links
from shardpipe.engine.runtime.gradients import Replicas
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.engine.runtime.workers import Workers
from shardpipe.partition.anatomy import Anatomy
from shardpipe.partition.checkpoints.saving import Folder, SaveOptions
from shardpipe.partition.layout.micro_batch import Layout, MicroBatch
from shardpipe.partition.planning.plan import Plan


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

    def __init__(self, model: nn.Module, anatomy: Anatomy, plan: Plan, fast_paths: FastPaths, team: Team) -> None:
        self.team = team
        self._replicated: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        placement = replace(plan.placement, devices=(team.device,) * team.stages)
        super().__init__(model, anatomy, plan, fast_paths, placement, team.stage)
        self.workers = Workers([team.device])

    def _new_assembly(self, anatomy: Anatomy) -> RankAssembly:
        self._has_shared_weights = False
        return RankAssembly(self.model, anatomy, self.placement, self.doors, self.controls, self.team)

    def fall_back(self, reason: str, *, is_expected: bool) -> None:
        raise RuntimeError(f"across ranks there is no direct path, which this call needs because {reason}.")

    def _losses(self, inputs: dict[str, object], options: Options, *, backward: bool) -> LossOutput:
        team = self.team
        with self.calling() as turn, ExitStack() as stack:
            with team.together("forward_backward" if backward else "score") as start:
                if options.grad_scaler is not None:
                    raise ValueError("a GradScaler would skip a step on some ranks and not on others: use bf16.")
                gradients = stack.enter_context(self.all_or_nothing(False)) if backward else None
                stack.enter_context(torch.set_grad_enabled(backward))
                prepared = stack.enter_context(prepare(self, inputs, options, turn, gradients))
                replicated = list(self._replicated.values()) if backward else []
                start.mine = self._opening_note(prepared, replicated)
            prepared = self._agreed(prepared, start.everyone)
            # The last stage lays out for all: a rank that has replaced one of its modules would choose otherwise.
            with team.together("laying out") as layouts:
                work, is_spare = self._own_work(prepared, backward, start.everyone)
                if team.stage == team.stages - 1:
                    layouts.mine = _as_note(*self._layout(prepared, work))
            with team.together("the stages") as end, rank_links(team) as links:
                job = self._job(prepared, work, *_from_note(layouts.everyone[team.pipeline[-1]]), gradients)
                self.execute(job, rank_leg_links(self.stage_of_legs, team.stage, team.device, links))
                captures = captures_in(turn.watchers)
                totals = Totals(team, self.assembly, job, prepared.batch, replicated, captures, is_spare)
                end.mine = totals.note() | {"is_finite": job.are_mixed_rows_finite()}
            if not all(note["is_finite"] for note in end.everyone):
                raise RowNotFinite(prepared.call.seeds)
            totals.add_up(end.everyone)
            losses = job.losses().detach().type(torch.float32) * (not is_spare)
            for group in (team.along_dp, team.along_pp):  # The first stage has those of lent heads.
                team.sum_(losses, group)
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
            "which weights are trained": np.array(self.survey.trained),
        }
        return {
            "call": {name: fingerprint(value) for name, value in must_match.items()},
            "watch": prepared.watching,
            "has_head": self.assembly.anatomy.is_head_the_embedding and self.assembly.probes.head_form is not None,
            "seeds": None if seeds is None or self.team.rank else seeds.tolist(),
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
        team = self.team
        work = Work.of(self.assembly, prepared, self._loss_readout(prepared, backward), self.fast_paths)
        if not notes[team.pipeline[0]]["has_head"]:
            work = replace(work, declines={"lend_head": "the first stage does not hold the head"} | work.declines)
        own = work.forest.part(team.replica, team.replicas)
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
        return generate_across(self, self.team, asked)

    def save(self, folder: Folder, options: SaveOptions) -> None:
        save_stages(self, self.team, folder, **options)

    def gradient_norms(self, order: float) -> list[Tensor]:
        """The norms of all the model's gradients, each once, and the same on every rank."""
        team = self.team
        with self.turn(), team.together("clip_grad_norm_") as notes:
            # The first stage also counts what several hold: tied weights, and a PEFT model's prompt.
            weights = self.assembly.own_weights if team.stage else self.model.parameters()
            norms = gradient_norms(weights, order, self.devices[0])
            notes.mine = torch.stack(norms).tolist() if norms else []
        return list(torch.tensor([norm for rank in team.grid[0] for norm in notes.everyone[rank]], device=team.device))

    def embed(self, ids: Tensor, output_device: torch.device | None) -> Tensor:
        """The first stage's result, on every rank."""
        team = self.team
        with self.turn(), team.together("embed") as notes:
            anatomy = self.refresh().anatomy
            if torch.is_grad_enabled() and any(w.requires_grad for w in anatomy.module(anatomy.embedding).parameters()):
                raise RuntimeError(
                    "across ranks `embed` gives no gradient to the embedding: pass `input_ids` to the call, "
                    "or use `embed` under `torch.no_grad()`."
                )
            if team.stage == 0:
                embeds = arrive(embed(self, ids, output_device), team.device).detach().contiguous()
            else:
                embeds = torch.empty((*ids.shape, anatomy.width), dtype=anatomy.dtype, device=team.device)
            notes.mine = {"the ids": fingerprint(ids)}
        check_same(notes.everyone)
        team.broadcast_(embeds, team.pipeline[0], team.along_pp)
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
