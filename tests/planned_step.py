"""Run the step that a plan describes, and count the bytes on its devices."""

import gc
from unittest.mock import patch

import torch

from shardpipe import ShardedModel, make_plan
from shardpipe.partition.model.line_cache import Lines
from tests import vision
from tests.tiny_models import tiny_model

SIZES = {"vocab_size": 1000, "max_position_embeddings": 256}


def small_model(model_type, trained=False, **overrides):
    if model_type in vision.TYPES:
        model = vision.vision_model(model_type, **SIZES).requires_grad_(False)
        for part in (model.get_decoder(), model.lm_head):  # A step of text gives the tower no gradient.
            part.requires_grad_(trained)
        return model
    return tiny_model(model_type, **SIZES | overrides).requires_grad_(trained)


def batch_for(model, step, as_ids=False):
    """On the CPU, so that a device holds only what the call puts there."""
    generator = torch.Generator().manual_seed(0)
    vocab, width = model.get_input_embeddings().weight.shape
    ids = torch.randint(3, vocab, (step.batch_size, step.seq_len), generator=generator)
    rows = torch.arange(step.batch_size)
    ids[:, : step.prefix_len] = ids[rows - rows % (step.group_size or step.batch_size), : step.prefix_len]
    batch = {"input_ids": ids, "labels": ids.clone()}
    if step.labels_per_row is not None:
        batch["labels"][:, : -step.labels_per_row] = -100
    if step.prompt_length:
        batch["prompt_embeds"] = torch.randn(step.prompt_length, width, generator=generator).requires_grad_()
    elif not as_ids and not any(weight.requires_grad for weight in model.parameters()):
        embeds = torch.randn(*batch.pop("input_ids").shape, width, generator=generator)
        batch["inputs_embeds"] = embeds.to(model.dtype).requires_grad_()
    return batch


def allocated(devices):
    gc.collect()
    return [torch.accelerator.memory_allocated(device) for device in devices]


def peaks_during(call, devices):
    for device in devices:
        torch.accelerator.reset_peak_memory_stats(device)
    call()
    return [torch.accelerator.max_memory_allocated(device) for device in devices]


def planned_and_measured(model, stages, **options):
    """The plan, and each device's peak in a call that follows another: with a gradient and AdamW's state in place."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    is_partly = trained and model.config.model_type in vision.TYPES
    trainable = ["language_model", "lm_head"] if is_partly else bool(trained)
    plan = make_plan(model, stages=list(stages), trainable=trainable, **options)
    devices = plan.placement.devices
    batch, before = batch_for(model, plan.step), allocated(devices)
    sharded = ShardedModel(model, stages=plan)
    if trained:
        sharded.forward_backward(**batch)
        optimizer = torch.optim.AdamW(trained)
        optimizer.step()
    peaks = peaks_during(lambda: sharded.forward_backward(**batch), devices)
    return plan, [peak - base for peak, base in zip(peaks, before, strict=True)]


def planned_and_generated(model, **options):
    """The plan, and each device's cache at the last new token and its peak, while the rows are sampled."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    plan = make_plan(model, trainable=bool(trained), **options)
    devices, step = plan.placement.devices, plan.step
    batch, before = batch_for(model, step, as_ids=True), allocated(devices)
    sharded = ShardedModel(model, stages=plan)
    if trained:
        sharded.forward_backward(**batch)
        optimizer = torch.optim.AdamW(trained)
        optimizer.step()
    del batch["labels"]
    caches, clear = dict.fromkeys(map(str, devices), 0), Lines.clear

    def count_and_clear(lines):
        for x in (x for state in (*lines.shared.values(), *lines.own.values()) for x in state.values()):
            caches[str(x.device)] += x.untyped_storage().nbytes()
        clear(lines)

    sampling = {"do_sample": True, "top_p": 0.9, "temperature": 0.8, "eos_token_id": None, "pad_token_id": 0}
    with patch.object(Lines, "clear", count_and_clear):
        peaks = peaks_during(lambda: sharded.generate(**batch, **sampling, max_new_tokens=step.new_tokens), devices)
    return plan, list(caches.values()), [peak - base for peak, base in zip(peaks, before, strict=True)]
