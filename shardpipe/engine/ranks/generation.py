"""Greedy generation across ranks: each runs transformers' own loop, on logits that come back from the last stage."""

from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import GenerationMode
from transformers.modeling_outputs import CausalLMOutputWithPast

from shardpipe.engine.causal_lm.batch import read_batch
from shardpipe.engine.causal_lm.direct import real_slots, with_prompt
from shardpipe.engine.ranks.agreement import check_same, fingerprint
from shardpipe.engine.ranks.runner import RankRunner
from shardpipe.engine.ranks.team import RankError
from shardpipe.engine.runtime.executor import Links
from shardpipe.engine.runtime.frames import Call, Frame, upload
from shardpipe.engine.runtime.gates import moved
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.engine.runtime.workers import Cancelled
from shardpipe.partition.copies import shallow_copy
from shardpipe.partition.past import KeysValues, Past


def generate_across(
    runner: RankRunner, ids: Tensor | None, prompt: Any, output_device: torch.device | None, keywords: dict[str, Any]
) -> Any:
    team = runner.team
    with runner.turn(), torch.no_grad():
        with team.together("generate") as notes:
            assembly = runner.refresh()
            anatomy, mask = assembly.anatomy, keywords.get("attention_mask")
            batch = read_batch(anatomy, input_ids=ids, attention_mask=mask, prompt_embeds=runner.prompt_for(prompt))
            config, others = anatomy.model._prepare_generation_config(
                keywords.get("generation_config"),
                **{name: value for name, value in keywords.items() if name != "generation_config"},
            )
            if config.get_generation_mode(keywords.get("assistant_model")) != GenerationMode.GREEDY_SEARCH:
                raise ValueError("across ranks `generate` is greedy: pass do_sample=False and num_beams=1.")
            asked = [name for name in ("output_hidden_states", "output_attentions") if getattr(config, name)]
            for name in (*asked, *(others.keys() & anatomy.keywords - {"attention_mask"})):
                raise ValueError(f"across ranks `generate` cannot pass `{name}` to the model: leave it out.")
            if config.max_time is not None:
                raise ValueError("`max_time` would stop the ranks at different steps: use `max_new_tokens`.")
            if not batch.real.all() and not assembly.probes.keeps_rows_apart("left"):
                raise ValueError("this model's results change with padding: generate one row at a time.")
            given = {"`input_ids`": batch.ids, "`attention_mask`": batch.real, "the prompt": batch.prompt}
            limits = (config.max_new_tokens, config.max_length, config.eos_token_id)
            notes.mine = {name: fingerprint(value) for name, value in (given | {"when to stop": limits}).items()}
        check_same(notes.everyone)
        assert ids is not None
        device = runner.output_device(output_device, ids)
        keywords = {name: arrive(x, team.device) if isinstance(x, Tensor) else x for name, x in keywords.items()}
        with team.together("generating") as ends, runner.links() as links, runner.explained():
            step = _Step(runner, links, batch.prompt, device)
            model: Any = shallow_copy(anatomy.model)
            vars(model)["forward"] = wraps(anatomy.model.forward)(lambda **inputs: step(inputs))
            vars(model).pop("prepare_inputs_for_generation", None)  # PEFT's, which would add its prompt again.
            try:  # The loop hands over whole rows: each stage keeps its own keys and values.
                output = model.generate(
                    arrive(ids, team.device), **keywords | {"use_cache": False, "synced_gpus": False}
                )
            except Cancelled:
                output = None  # Leaving the round names the rank that failed, if one did.
            ends.mine = fingerprint(getattr(output, "sequences", output))
        if any(end != ends.mine for end in ends.everyone):
            raise RankError("the ranks generated different tokens: give all the same processors and stopping criteria.")
        return moved(output, device)


class _Step:
    def __init__(self, runner: RankRunner, links: Links, prompt: Tensor | None, output_device: torch.device) -> None:
        self._runner, self._links, self._prompt, self._output_device = runner, links, prompt, output_device
        self._assembly, self._stage, self._device = runner.assembly, runner.team.stage, runner.team.device
        self._shell = self._assembly.shell(self._stage)
        self._after_head = self._assembly.shell_after_blocks(after_head=True)
        self._cached = 0  # Columns, the prompt's included.
        self._keys_values: list[KeysValues] = []

    def __call__(self, inputs: dict[str, Any]) -> Any:
        ids, mask, anatomy = inputs["input_ids"], inputs.get("attention_mask"), self._assembly.anatomy
        real = np.ones(ids.shape, dtype=bool) if mask is None else mask.bool().cpu().numpy()
        length = 0 if self._prompt is None else len(self._prompt)
        slots, done = real_slots(real, length), max(self._cached - length, 0)
        rows, width = np.arange(len(ids)), ids.shape[1] - done
        columns = np.where(real[:, done:], np.arange(width), -1)
        logits: Tensor | None = None
        with self._runner.taps(self._assembly.ties, len(ids), self._output_device) as taps:
            call = Call(self._assembly.ties, taps=taps)
            if self._links.inputs is not None:
                (x,) = self._links.inputs.receive()
            else:
                with Frame(call, self._stage, rows, columns, width).entered():
                    x = anatomy.module(anatomy.embedding)(ids[:, done:])
                x = x if self._prompt is None or self._cached else with_prompt(self._prompt, x, real.argmax(1))
            assert x is not None
            columns = np.pad(columns, ((0, 0), (x.shape[1] - width, 0)), constant_values=-1)
            with Frame(call, self._stage, rows, columns, width).entered():
                x = self._blocks(x, slots)
                if self._links.outputs is None:
                    logits = self._after_head(anatomy.module(anatomy.head or "")(x if taps else x[:, -1:]))[:, -1:]
        if self._links.outputs is not None:
            self._links.outputs.send((x,))
            logits = self._links.outputs.receive()[0]
        if self._links.inputs is not None:
            self._links.inputs.send((logits,))
        return CausalLMOutputWithPast(logits=logits)

    def _blocks(self, x: Tensor, slots: np.ndarray) -> Tensor:
        placing: dict[str, Any] = {}
        if not slots.all():
            placing["attention_mask"] = upload(slots.astype(np.int64), self._device)
            if "position_ids" in self._assembly.anatomy.keywords:
                placing["position_ids"] = upload((slots.cumsum(1) - 1).clip(0)[:, self._cached :], self._device)
        if self._assembly.probes.sharing_objection is not None:
            return self._shell(x, **placing)  # Whole rows, every step.
        past = Past(self._cached, self._keys_values, keep=True)
        x = self._shell(x, past, **placing)
        parts = [*self._keys_values, past.take()]
        joined = {
            i: tuple(torch.cat(each, -2) for each in zip(*(part[i] for part in parts), strict=True)) for i in parts[0]
        }
        self._keys_values, self._cached = [{i: (keys, values) for i, (keys, values) in joined.items()}], slots.shape[1]
        return x
