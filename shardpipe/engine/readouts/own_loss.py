"""The model's own output and its own loss, which only the direct path has."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from shardpipe.compat.calls import has_forward_hooks
from shardpipe.engine.inputs.batch import IGNORED, Batch
from shardpipe.engine.inputs.classified_rows import ClassifiedRows
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.interop.adapters import adapter_loss_objection
from shardpipe.engine.runtime.block_wrapper import moved
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.model.tasks import Task


def own_loss_reason(model: nn.Module, rows: TokenRows) -> str | None:
    """Why this call's loss must come from the model's forward."""
    if rows.batch.labels is None or rows.call.loss_fn is not None:
        return None
    return _loss_objection(model, rows)


def check_row_labels(model: nn.Module, rows: ClassifiedRows) -> None:
    """A classifier's loss is always computed here, from its logits."""
    if rows.call.loss_fn is not None:
        raise ValueError("a classifier takes `labels` or a `loss_fn`, not both: index your labels by its `rows`.")
    if reason := _loss_objection(model, rows):
        raise ValueError(
            f"this classifier's loss is unknown, because {reason}: leave out `labels`, and compute the loss from the "
            "logits or in a `loss_fn`."
        )


def _loss_objection(model: nn.Module, rows: TokenRows) -> str | None:
    if has_forward_hooks(model) or has_forward_hooks(rows.assembly.anatomy.model):
        return "the whole model, which spans the stages, has a hook that may change it"
    return rows.assembly.loss_objection or adapter_loss_objection(model)


def model_output(
    rows: TokenRows,
    own: ModelOutput | None,
    device: torch.device,
    loss: Tensor | None,
    logits: Tensor | None,
    token_losses: Tensor | None,
    row_losses: Tensor | None = None,
) -> ModelOutput:
    """The losses by row and token are attributes and not items: tools take every item but the loss for a prediction.

    `logits` are [rows, kept columns, ...]. A classifier keeps one column, and a backbone's are its last hidden state.
    """
    task = rows.assembly.anatomy.task
    results = {task.field: logits[:, 0] if task is Task.CLASSIFIER and logits is not None else logits}
    results |= {} if task is Task.BACKBONE else {"loss": loss}
    extras = {} if own is None else {name: moved(value, device) for name, value in own.items()}
    output = (rows.assembly.probes.output_type if own is None else type(own))(**extras | results)
    output.row_losses, output.token_losses = row_losses, token_losses
    return output


def with_own_loss(batch: Batch, num_items_in_batch: float | Tensor | None, takes_shifted_labels: bool) -> Batch:
    """The batch, with the keywords that make the model's forward compute its loss on the direct path."""
    assert batch.labels is not None
    if batch.labels_are_shifted != takes_shifted_labels:
        raise ValueError(
            f"this model computes its own loss, from labels that are {'' if takes_shifted_labels else 'not '}shifted "
            "already: give them in that form without `labels_are_shifted`, or pass a `loss_fn`."
        )
    if batch.has_holes and not batch.labels_are_shifted:
        raise ValueError(
            "this model's own loss would predict a label from a hole in the attention mask: "
            "put each row's padding at its ends, or pass a `loss_fn`."
        )
    labels = batch.splice.spread(batch.labels, IGNORED).copy()
    if batch.prompt is None:  # The usual loss skips these itself, and another may read them.
        labels[:, 0] = batch.first_labels
    divisor = {} if num_items_in_batch is None else {"num_items_in_batch": num_items_in_batch}
    return replace(batch, keywords={"labels": torch.from_numpy(labels), **divisor, **batch.keywords})


def whole_loss(model: PreTrainedModel, output: object, cross_entropy: Tensor) -> Tensor:
    """The loss in the model's `output`, if it was asked for one. Otherwise `cross_entropy` and any auxiliary loss."""
    own = getattr(output, "loss", None)
    if own is not None:
        return arrive(own, cross_entropy.device)
    return cross_entropy + _auxiliary_loss(model, output, cross_entropy.device)


def _auxiliary_loss(model: PreTrainedModel, output: object, device: torch.device) -> Tensor | float:
    """A mixture of experts' balancing loss, which transformers adds when router logits are asked for."""
    auxiliary = getattr(output, "aux_loss", None)
    if not isinstance(auxiliary, Tensor):
        return 0.0
    for holder in (model, model.config.get_text_config()):
        for name in ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight"):
            if hasattr(holder, name):
                return getattr(holder, name) * arrive(auxiliary, device)
    raise ValueError("the weight of this model's auxiliary loss is unknown: leave out `labels` and add it yourself.")
