"""`model(...)` and calls of a backbone: their results on one graph, in the output that the model itself gives."""

import dataclasses
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import ModelOutput

from shardpipe.compat.late_cache import LateCache
from shardpipe.engine.inputs.caches import cache_in
from shardpipe.engine.observers.hidden_states import Fields, as_fields, from_fields, note_record
from shardpipe.engine.observers.observer import hooked
from shardpipe.engine.readouts.own_output import model_output, split_labels, token_losses_of, whole_loss
from shardpipe.engine.readouts.readout import Readout
from shardpipe.engine.readouts.rerun import Rerun
from shardpipe.engine.readouts.state_gradients import Results, with_ancestry
from shardpipe.engine.runtime.block_wrapper import moved
from shardpipe.engine.runtime.gradients import together
from shardpipe.engine.work import Prepared
from shardpipe.partition.model.anatomy import CACHE_NAMES
from shardpipe.partition.probing.output_sites import LAST_STATE, OutputSites

if TYPE_CHECKING:
    from shardpipe.engine.local import LocalRunner


def output_of(runner: "LocalRunner", inputs: dict[str, object], prepared: Prepared) -> ModelOutput:
    backbone = prepared.options.backbone
    if prepared.stops:
        if prepared.is_direct:
            run, groups = runner.direct_run(prepared)
            with runner.explained():
                run.run_until_stop(groups)
        else:  # Without a stop, the head itself is captured.
            runner.pipelined(prepared, Readout(logits=prepared.call.stop is None), None)
        return CausalLMOutputWithPast() if backbone is None else BaseModelOutputWithPast()
    if backbone is None:
        return _of_model(runner, inputs, prepared)
    return _of_backbone(runner, inputs, prepared, backbone)


def _of_model(runner: "LocalRunner", inputs: dict[str, object], prepared: Prepared) -> ModelOutput:
    batch, device = prepared.batch, prepared.output_device
    has_logits = prepared.options.return_logits or batch.labels is None
    from_logits, labels = split_labels(batch, has_logits)
    logits: Tensor | None
    if prepared.is_direct:
        output, logits, losses = runner.direct_result(prepared, labels)
        logits, losses = moved(together(logits if has_logits else None, losses), device)
    else:
        fields, logits, losses = _pipelined(runner, inputs, prepared, Readout(labels, logits=has_logits), device)
        output = CausalLMOutputWithPast(**fields) if fields else None
    if from_logits is not None and logits is not None:
        losses = token_losses_of(logits, from_logits, batch) + (0 if losses is None else losses)
    if losses is None:
        return model_output(output, device, None, logits, None)
    row_losses = losses.sum(1)
    loss = whole_loss(runner.assembly.anatomy.model, output, row_losses.sum() / prepared.divisor)
    return model_output(output, device, loss, logits, losses, row_losses)


def _of_backbone(runner: "LocalRunner", inputs: dict[str, object], prepared: Prepared, name: str) -> ModelOutput:
    """Its states stay on the devices that made them. By default it has a cache, which few callers read."""
    if prepared.records is None:
        own, last, _ = runner.direct_result(prepared, None)
        kind, fields = BaseModelOutputWithPast if own is None else type(own), {**(own or {}), LAST_STATE: last}
    else:
        kind, (fields, _, _) = prepared.records.kind, _pipelined(runner, inputs, prepared, Readout(), None)
    anatomy = runner.assembly.anatomy
    if fields.get("router_logits"):  # TRL adds their loss to one that it computes beside the head's weight.
        fields["router_logits"] = moved(
            fields["router_logits"], next(anatomy.module(anatomy.head or "").parameters()).device
        )
    config = vars(anatomy.module(name)).get("config", anatomy.model.config).get_text_config()
    cache_name = next((field.name for field in dataclasses.fields(kind) if field.name in CACHE_NAMES), None)
    is_unsaid = inputs.get("use_cache") is None and not prepared.batch.uses_cache
    if cache_name is not None and is_unsaid and getattr(config, "use_cache", False):
        fields[cache_name] = LateCache(partial(_cache_from, Rerun(runner, inputs, prepared)))
    return kind(**fields)


def _pipelined(
    runner: "LocalRunner", inputs: dict[str, object], prepared: Prepared, readout: Readout, device: torch.device | None
) -> tuple[Fields, Tensor | None, Tensor | None]:
    """The output's other fields, the logits and the token losses."""
    found, assembly = prepared.records, runner.assembly
    sites = [] if found is None else found.sites
    with hooked({site: assembly.anatomy.module(site.module) for site in sites}, assembly.ties, note_record):
        job = runner.pipelined(prepared, dataclasses.replace(readout, records=sites), None)
    logits = job.logits.whole() if readout.logits else None
    results: Results = together(*job.records.whole(), logits, None if readout.labels is None else job.losses())
    results = results if device is None else moved(results, device)
    if found is not None and torch.is_grad_enabled() and len(sites) + readout.needs_head > 1:
        again = partial(_results_from, Rerun(runner, inputs, prepared), found)
        results = with_ancestry(results, len(sites), prepared.batch.splice.mask, again)
    *states, logits, losses = results
    return {} if found is None else as_fields(found, states), logits, losses


def _cache_from(again: Rerun) -> Cache:
    remedy = "pass `use_cache=True` to the call"
    cache = cache_in(again.run("its cache", remedy, use_cache=True).output or {})
    if not isinstance(cache, Cache):
        raise RuntimeError(f"this model's cache cannot be made after the call: {remedy}.")
    return cache


def _results_from(again: Rerun, found: OutputSites) -> Results:
    output, logits, losses = again.run("the gradient to a hidden state", "use `capture(..., grad=True)`")
    assert output is not None  # Rows that must run apart have raised, since hidden states are asked for.
    return [*from_fields(found, output), logits, losses]
