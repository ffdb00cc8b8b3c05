"""From a call's arguments to a checked call: its batch, its path, and what looks into it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardpipe.compat.calls import has_forward_hooks
from shardpipe.compat.modes import has_changing_mode
from shardpipe.compat.peft_models import is_peft
from shardpipe.engine.call import Options
from shardpipe.engine.decision import Watching
from shardpipe.engine.direct_reasons import direct_reason, recorded_keywords
from shardpipe.engine.inputs.batch import Batch
from shardpipe.engine.inputs.images import PlacedImages, Unsplittable, place_images
from shardpipe.engine.inputs.reading import as_tensors, check_kept_tokens, read_batch
from shardpipe.engine.observers.capture import Observers, captures_in, check_captures
from shardpipe.engine.observers.early_stop import end_forward, find_stop, whole_model_for
from shardpipe.engine.observers.observer import Intervention, Tap, hooked
from shardpipe.engine.run import Turn
from shardpipe.engine.runtime.frames import Call
from shardpipe.engine.runtime.gradients import Gradients
from shardpipe.engine.runtime.report import Decision
from shardpipe.engine.work import Prepared
from shardpipe.partition.probing.output_sites import OutputSites
from shardpipe.partition.probing.probes import Randomness

if TYPE_CHECKING:
    from shardpipe.engine.language_model import LanguageRunner


class _Path(NamedTuple):
    is_direct: bool
    images: PlacedImages | None = None
    records: OutputSites | None = None


@contextmanager
def prepare(
    runner: "LanguageRunner", inputs: dict[str, object], options: Options, turn: Turn, gradients: Gradients | None
) -> Iterator[Prepared]:
    assembly = runner.assembly if turn.is_nested else runner.refresh()
    inputs, observers, ties = as_tensors(inputs), turn.observers, assembly.ties
    batch = _read(runner, inputs, options)
    check_captures(observers, whole_model_for=whole_model_for(batch, options), frees_graph=not options.returns_output)
    rows, has_loss = batch.shape[0], batch.labels is not None or not options.returns_output
    counts = options.counts(rows, batch.labels) if has_loss else np.ones(rows, dtype=np.int64)
    divisor, groups = options.divisor(counts), options.group_numbers(rows)
    given = inputs["input_ids"] if batch.embeds is None else batch.embeds
    assert isinstance(given, Tensor)
    device = runner.output_device(options.output_device, given)
    randomness = assembly.randomness(runner.state.training)
    path, captures = _choose_path(runner, batch, options, turn, randomness), captures_in(observers)
    stops = any(each.options.stop for each in captures)
    stop = find_stop(assembly, runner.own_sites([x for each in captures for x in each.sites])) if stops else None
    ends = {stop.after: assembly.anatomy.module(stop.after.module)} if stop and stop.after else {}
    with (
        runner.taps(ties, rows, device, observers) as taps,
        hooked(ends, ties, end_forward),
        ties.for_call(runner.stages, None if path.is_direct else gradients) as tied_weights,
    ):
        has_hooks = runner.state.hooked or any(map(has_forward_hooks, runner.stages.values()))
        call = Call(
            ties,
            tied_weights,
            recompute=runner.controls.recompute,
            seeds=options.seeds(rows, randomness.dropout),
            restores_generators=path.is_direct,
            taps=taps,
            stop=stop,
            has_user_code=bool(taps or options.loss_fn or has_hooks),
        )
        watching = _watching(runner, observers, taps)
        yield Prepared(
            batch, call, options, groups, counts, divisor, device, randomness, observers, watching, stops, *path
        )


def _read(runner: "LanguageRunner", inputs: dict[str, object], options: Options) -> Batch:
    anatomy = runner.assembly.anatomy
    if options.backbone is not None:  # It takes any keyword, and knows nothing of a PEFT model's prompt.
        return read_batch(replace(anatomy, keywords=anatomy.keywords | set(inputs)), **inputs)
    known = anatomy.keywords | ({"adapter_names"} if is_peft(runner.direct_model) else set())
    inputs = inputs | {"prompt_embeds": runner.prompt_for(inputs.get("prompt_embeds"))}
    if inputs.get("labels_are_shifted") is None:
        inputs["labels_are_shifted"] = runner.assembly.probes.takes_shifted_labels
    batch = read_batch(replace(anatomy, keywords=known), **inputs)
    runner.assembly.check_prompt(batch)
    if options.loss_fn is not None:
        check_kept_tokens(batch)
    return batch


def _choose_path(runner: "LanguageRunner", batch: Batch, options: Options, turn: Turn, randomness: Randomness) -> _Path:
    assembly, is_repeated = runner.assembly, options.observers is not None
    reason: str | None = "it is made inside another call" if turn.is_nested else "the call runs again"
    if not (turn.is_nested or is_repeated):
        reason = direct_reason(runner.model, assembly, runner.state, runner.stages, batch, options, randomness)
    recorded, records = recorded_keywords(batch, options), None
    if reason is None and (recorded or options.backbone):
        found = assembly.probes.output_sites(options.backbone, recorded)
        reason, records = (found, None) if isinstance(found, str) else (None, found)
    if reason is None:
        try:
            return _Path(False, place_images(assembly, batch), records)
        except Unsplittable as objection:
            reason = str(objection)
    runner.fall_back(reason, is_expected=turn.is_nested or is_repeated or batch.uses_cache)
    runner.report(Decision(f"direct path, because {reason}"))
    return _Path(True)


def _watching(runner: "LanguageRunner", observers: Observers, taps: list[Tap]) -> Watching:
    anatomy, captures = runner.assembly.anatomy, captures_in(observers)
    watched = runner.state.hooked | {module for tap in taps for module in tap.modules.values()}
    return Watching(
        hooks=bool(runner.state.plain_hooked),
        captures=bool(captures),
        gradients=torch.is_grad_enabled() and any(each.options.grad for each in captures),
        interventions=any(isinstance(each, Intervention) for each in observers),
        head=not watched.isdisjoint(anatomy.module(anatomy.head or "").modules()) or has_changing_mode(),
    )
