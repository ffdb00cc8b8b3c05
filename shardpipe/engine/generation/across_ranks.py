"""Greedy generation across ranks: each runs transformers' own loop, on logits that come back from the last stage."""

import numpy as np
import torch
from torch import Tensor
from transformers.generation import GenerationMode
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput

from shardpipe.engine.generation.generate import prepare_after_prompt
from shardpipe.engine.generation.loop import looping_copy, run_loop, whole_rows
from shardpipe.engine.generation.progress import Progress
from shardpipe.engine.generation.start import Generation, Start, read_start
from shardpipe.engine.generation.step import Inputs
from shardpipe.engine.generation.window import Window
from shardpipe.engine.inputs.batch import Batch
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.observers.capture import check_captures
from shardpipe.engine.observers.observer import observing
from shardpipe.engine.ranks.agreement import check_same, fingerprint
from shardpipe.engine.ranks.communicator import Communicator, RankError
from shardpipe.engine.ranks.link import rank_links
from shardpipe.engine.runtime.block_wrapper import moved
from shardpipe.engine.runtime.executor import Links, rank_virtual_links
from shardpipe.engine.runtime.frames import Execution, Frame, upload
from shardpipe.engine.runtime.workers import Cancelled
from shardpipe.partition.model.stage_cache import StageCache, State


def generate_across(runner: LanguageRunner, communicator: Communicator, asked: Generation) -> Tensor | ModelOutput:
    ids, keywords = asked.ids, asked.keywords
    observers = runner.controls.observers()
    with runner.calling(observers), torch.no_grad():
        with communicator.together("generate") as notes:
            check_captures(observers, whole_model_for="`generate`", frees_graph=True)
            assembly = runner.refresh()
            start = read_start(assembly, ids, runner.prompt_for(asked.prompt), asked.prompt_at, keywords)
            batch, config = _checked_batch(start), start.config
            given = {
                "`input_ids`": batch.ids,
                "`attention_mask`": batch.real,
                "the prompt": batch.prompt,
                "`prompt_at`": batch.splice.at,
                "`use_cache`": config.use_cache,
                "when to stop": (config.max_new_tokens, config.max_length, config.eos_token_id),
            }
            notes.mine = {name: fingerprint(value) for name, value in given.items()}
        check_same(notes.everyone)
        assert ids is not None
        device = runner.output_device(asked.output_device, ids)
        with communicator.together("generating") as ends, rank_links(communicator) as links, runner.explained():
            progress = Progress(observers)
            step = _Step(runner, communicator, links, batch, config.use_cache, device, progress)
            model = looping_copy(assembly.anatomy, step, whole_rows, start, progress)
            try:  # The loop hands over whole rows: each stage keeps its own state.
                output = run_loop(
                    model, ids, keywords | {"use_cache": False, "synced_gpus": False}, communicator.device
                )
            except Cancelled:
                output = None  # Leaving the round names the rank that failed, if one did.
            ends.mine = fingerprint(getattr(output, "sequences", output))
        if any(end != ends.mine for end in ends.everyone):
            raise RankError("the ranks generated different tokens: give all the same processors and stopping criteria.")
        return moved(output, device)


def _checked_batch(start: Start) -> Batch:
    if start.mode != GenerationMode.GREEDY_SEARCH:
        raise ValueError("across ranks `generate` is greedy: pass do_sample=False and num_beams=1.")
    for name in start.needs_plain_loop:
        raise ValueError(f"across ranks `generate` cannot pass `{name}` to the model: leave it out.")
    if start.batch is None or start.batch.ids is None:
        raise ValueError("across ranks `generate` needs `input_ids`, and takes no `inputs_embeds`.")
    if start.config.max_time is not None:
        raise ValueError("`max_time` would stop the ranks at different steps: use `max_new_tokens`.")
    if start.is_apart:
        raise ValueError(
            "this model's results change with padding or other rows, or a row is padded on the right: "
            "across ranks, generate one row at a time, without padding."
        )
    return start.batch


class _Step:
    def __init__(
        self,
        runner: LanguageRunner,
        communicator: Communicator,
        links: Links,
        batch: Batch,
        use_cache: bool,
        output_device: torch.device,
        progress: Progress,
    ) -> None:
        self._progress = progress
        self._runner, self._links, self._batch, self._output_device = runner, links, batch, output_device
        self._assembly, self._stage, self._device = runner.assembly, communicator.stage, communicator.device
        self._virtual_stages = rank_virtual_links(runner.owning_stages, communicator.stage, communicator.device, links)
        self._stage_models = {
            virtual_stage: self._assembly.stage_model(virtual_stage) for virtual_stage in self._virtual_stages
        }
        self._after_head = self._assembly.model_after_blocks(after_head=True)
        self._keeps_state = use_cache and self._assembly.probes.sharing_objection is None
        self._prepare = prepare_after_prompt(self._assembly.anatomy, batch.prompt_length)
        self._done = 0  # How many of the caller's columns the state stands for.
        self._states: dict[int, list[State]] = {}  # By virtual stage.

    def __call__(self, inputs: Inputs) -> CausalLMOutputWithPast:
        ids, anatomy = inputs["input_ids"], self._assembly.anatomy
        if self._done and anatomy.rope_limit is not None and self._drops_cache(ids):
            self._done, self._states = 0, {}
        window, rows = Window(self._batch.splice, self._done, ids.shape[1]), np.arange(len(ids))
        window.check_positions(anatomy)
        logits: Tensor | None = None
        ties, acting = self._assembly.ties, self._progress.acting
        with observing(self._runner.model, ties, acting, len(ids), self._output_device) as acts:
            execution = Execution(ties, observers=acts, ended=self._progress.ended)
            own_ids = ids[:, window.start :]
            for virtual_stage, links in self._virtual_stages.items():
                if links.inputs is not None:
                    passed = tuple(x for x in links.inputs.receive() if x is not None)
                else:
                    with Frame(execution, self._stage, rows, window.token_columns, window.width).entered():
                        passed = (window.embeds(self._batch.prompt, anatomy.module(anatomy.embedding)(own_ids)),)
                with Frame(execution, self._stage, rows, window.columns, window.width).entered():
                    passed = self._blocks(virtual_stage, passed, own_ids, window)
                    if links.outputs is not None:
                        links.outputs.send(passed)
                    else:
                        (x,) = passed
                        logits = self._after_head(anatomy.module(anatomy.head or "")(x if acts else x[:, -1:]))[:, -1:]
        self._done = window.stop * self._keeps_state
        if self._links.outputs is not None:
            logits = self._links.outputs.receive()[0]
        if self._links.inputs is not None:
            self._links.inputs.send((logits,))
        return CausalLMOutputWithPast(logits=logits)

    def _drops_cache(self, ids: Tensor) -> bool:
        """Whether the model's own loop would start again from the first token."""
        cache = {self._assembly.anatomy.cache_keyword: StageCache(self._done + self._batch.prompt_length)}
        return self._prepare(ids, next_sequence_length=1, **cache)["input_ids"].shape[1] > 1

    def _blocks(
        self, virtual_stage: int, inputs: tuple[Tensor, ...], ids: Tensor, window: Window
    ) -> tuple[Tensor, ...]:
        placing = {}
        if self._assembly.probes.wiring.needs_ids:
            placing["input_ids"] = window.ids(ids, self._assembly.anatomy.filler_id)
        first = self._assembly.probes.wiring.first_position
        if not window.mask.all():
            placing["attention_mask"] = upload(window.mask.astype(np.int64), self._device)
        if (first is not None or not window.mask.all()) and "position_ids" in self._assembly.anatomy.keywords:
            placing["position_ids"] = upload(window.positions + (first or 0), self._device)
        if not self._keeps_state:
            return self._stage_models[virtual_stage](inputs, None, None, **placing)  # Whole rows, every step.
        stage_cache = StageCache(window.span.start, self._states.get(virtual_stage, ()), len(ids), keep=True)
        outputs = self._stage_models[virtual_stage](inputs, stage_cache, None, **placing)
        self._states[virtual_stage] = [stage_cache.take_all()]
        return outputs
