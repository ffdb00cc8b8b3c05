"""One step of `generate` on the token tree, in one process or across ranks.

The first is an ordinary call, which computes the contexts and keeps their state. In each later one, the lines that
have not ended take one token. Without a state to go on from, each step is such a call on whole rows.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from shardpipe.engine.call import Call
from shardpipe.engine.generation.contexts import lines_after
from shardpipe.engine.generation.decoding import DecodingWork
from shardpipe.engine.generation.direct_step import own_prepare
from shardpipe.engine.generation.progress import Progress
from shardpipe.engine.generation.start import Inputs, Start, check_positions
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.observers.capture import captures_in
from shardpipe.engine.observers.observer import observing
from shardpipe.engine.ranks.group import Outcome
from shardpipe.engine.readouts.next_logits import NextLogits, on_every_rank
from shardpipe.engine.runtime.frames import Execution, upload
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.model.stage_cache import StageCache


class TreeStep:
    """Is given whole rows of ids, and none of the loop's masks, positions or cache."""

    def __init__(
        self, runner: LanguageRunner, start: Start, rows: TokenRows, progress: Progress, *, keeps_state: bool
    ) -> None:
        """`rows` are those of the call on the contexts."""
        self._runner, self._start, self._rows, self._progress = runner, start, rows, progress
        self._keeps_state = keeps_state and start.new_tokens > 1
        self._work: DecodingWork | None = None
        self._kept: NextLogits | None = None
        self._vocabulary = 0
        self.new = np.empty((0, 0), dtype=np.int64)  # [the loop's rows, steps]: what followed the input.

    def __call__(self, inputs: Inputs) -> CausalLMOutputWithPast:
        earlier, self.new = self.new, inputs["input_ids"][:, self._start.id_width :].cpu().numpy()
        runner, count = self._runner, len(self.new)
        if self._progress.has_ended:
            return CausalLMOutputWithPast(logits=torch.zeros(count, 1, self._vocabulary, device=runner.devices[0]))
        check_positions(runner.assembly.anatomy, self._rows.batch.longest + self.new.shape[1], self._rows.batch)
        if self._work is not None and self._must_start_again():
            self.close()
        logits = self._on_whole_rows() if self._work is None else self._on_new_tokens(self._work, earlier)
        logits = on_every_rank(logits, count, runner.group, runner.devices[0])
        self._vocabulary = logits.shape[1]
        return CausalLMOutputWithPast(logits=logits[:, None])

    def close(self) -> None:
        """Free the cache, even if an error's traceback still leads to it."""
        for lines in () if self._work is None else self._work.groups:
            lines.clear()
        if self._kept is not None:
            self._kept.states.clear()
        self._work = self._kept = None

    def _readout(self, rows: TokenRows) -> NextLogits:
        self._kept = NextLogits(rows, keeps_state=self._keeps_state)
        return self._kept

    def _on_whole_rows(self) -> Tensor | None:
        runner, progress, (count, steps) = self._runner, self._progress, self.new.shape
        call, copies = self._rows.call, 1 if steps else count // self._rows.count
        if steps:
            call = replace(call, inputs=self._whole_rows(call), loop=progress.loop(count, 0))
        kept = runner.run_within(call, self._readout)
        progress.count(int((kept.rows.lengths + kept.rows.batch.past_length).sum()) * (copies - 1), 0)
        for capture in captures_in(call.observers):
            capture.repeat_rows(copies)
        if kept.states:
            left, may_overlap = self._start.new_tokens - 1 - steps, runner.fast_paths.overlap and not call.observers
            groups, loop_rows = lines_after(runner, kept, copies, steps, left, may_overlap=may_overlap)
            in_place = runner.fast_paths.in_place and runner.assembly.probes.decoding.in_place
            self._work = DecodingWork(runner, groups, loop_rows, in_place=in_place and not runner.state.has_compiled)
            ties = runner.assembly.ties
            self._execution = Execution(ties, {stage: ties.weights_of(stage) for stage in runner.local_stages})
        return kept.logits if kept.logits is None or copies == 1 else kept.logits.repeat_interleave(copies, 0)

    def _whole_rows(self, call: Call) -> Inputs:
        """Each row's new tokens follow its last one, so that its input keeps its columns."""
        batch, anatomy, (count, steps) = self._rows.batch, self._runner.assembly.anatomy, self.new.shape
        rows, width = self._progress.loop(count, 0).callers_rows, batch.shape[1]
        index = np.arange(count)[:, None], width - batch.real[rows, ::-1].argmax(1)[:, None] + np.arange(steps)
        mask = np.pad(batch.real[rows], ((0, 0), (0, steps)))
        mask[index] = True
        inputs = {**call.inputs, "attention_mask": torch.from_numpy(mask), **batch.splice.of_rows(rows).arguments}
        if batch.ids is not None:
            ids = np.pad(batch.ids[rows], ((0, 0), (0, steps)))
            ids[index] = self.new
            return inputs | {"input_ids": torch.from_numpy(ids)}
        if self._runner.group.spans_processes:
            raise ValueError("across ranks this model cannot generate from `inputs_embeds`: pass `input_ids`.")
        on = partial(upload, device=self._runner.devices[0])
        new = anatomy.module(anatomy.embedding)(on(self.new))
        embeds = torch.cat([arrive(batch.finite_embeds(), new.device)[on(rows)].to(new.dtype), new], 1)
        return inputs | {"inputs_embeds": embeds.index_put(tuple(map(on, index)), new)}

    def _on_new_tokens(self, work: DecodingWork, earlier: np.ndarray) -> Tensor | None:
        runner, progress, count = self._runner, self._progress, len(self.new)
        self._follow_lines(work, earlier)
        lines = sum(len(each.lines) for each in work.groups)
        progress.count(lines, lines)
        loop = progress.loop(count, self._start.width + self.new.shape[1] - 1)
        with runner.group.stepping():
            with observing(runner.model, self._execution.ties, progress.acting, count, progress.output_device) as acts:
                work.begin(replace(self._execution, observers=acts, loop=loop), self.new[:, -1])
                overlaps = len(work.groups) > 1 and runner.fast_paths.overlap and not acts
                runner.execute(work, overlaps=overlaps, needs_threads=overlaps)
            runner.group.add_up(self._rows, Outcome())
        return work.end()

    def _follow_lines(self, work: DecodingWork, earlier: np.ndarray) -> None:
        """Drop the lines that have ended. A beam goes on from the line of its row whose tokens it has."""
        ended, beams = self._progress.ended, self._start.config.num_beams
        if ended is not None:
            going = [np.flatnonzero(~ended[work.loop_rows[each.lines]]) for each in work.groups]
            if not any(map(len, going)):  # Other replicas have some left, and this one keeps in step with them.
                going[0] = np.arange(1)
            for lines, index in zip(work.groups, going, strict=True):
                if 0 < len(index) < len(lines.lines):
                    lines.select(index)
            work.groups[:] = [lines for lines, index in zip(work.groups, going, strict=True) if len(index)]
        for lines in work.groups if beams > 1 else ():
            rows = work.loop_rows[lines.lines].tolist()
            places = {(row // beams, earlier[row].tobytes()): i for i, row in enumerate(rows)}
            lines.select(np.array([places[row // beams, self.new[row, :-1].tobytes()] for row in rows]))

    def _must_start_again(self) -> bool:
        """Whether the model treats a new id specially, or would drop its cache, as Phi-3 does at a longer table."""
        assembly, limit = self._runner.assembly, self._runner.assembly.anatomy.rope_limit
        going = self.new[:, -1] if self._progress.ended is None else self.new[~self._progress.ended, -1]
        if np.isin(going, assembly.odd_ids).any():
            self._keeps_state = False
            return True
        if limit is None or limit + 1 not in self._rows.batch.past_length + self._rows.lengths + self.new.shape[1]:
            return False
        ids = torch.zeros(1, limit + 1, dtype=torch.long, device="cpu")
        cache = {assembly.anatomy.cache_keyword: StageCache(limit)}
        return own_prepare(assembly.anatomy)(ids, next_sequence_length=1, **cache)["input_ids"].shape[1] > 1
