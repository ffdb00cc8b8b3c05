"""What `model(...)` returns: a transformers output whose loss hangs on the very logits that the caller gets."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput

from shardpipe.compat.pytrees import tree_map_only
from shardpipe.engine.inputs.batch import IGNORED, Batch
from shardpipe.engine.joiner import cross_entropies
from shardpipe.engine.runtime.block_wrapper import moved
from shardpipe.engine.runtime.frames import upload
from shardpipe.engine.runtime.transfer import arrive


def split_labels(batch: Batch, has_logits: bool) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The labels that the returned logits predict, and the others, such as those that the prompt predicts."""
    if batch.labels is None or not has_logits or not np.array_equal(batch.kept, np.arange(batch.shape[1])):
        return None, batch.labels
    if batch.labels_are_shifted:
        return batch.labels, None
    follows_prompt = batch.real.cumsum(1) == batch.splice.at[:, None] + 1
    others = np.where(follows_prompt, batch.labels, IGNORED)
    return np.where(follows_prompt, IGNORED, batch.labels), others if (others != IGNORED).any() else None


def token_losses_of(logits: Tensor, labels: np.ndarray, batch: Batch) -> Tensor:
    row, column = np.nonzero(labels != IGNORED)
    width = batch.shape[1]
    predictors = column if batch.labels_are_shifted else batch.predictors[row, column]
    wanted = np.stack([row * width + predictors, labels[row, column], row * width + column])
    sources, targets, places = upload(wanted, logits.device)
    losses = cross_entropies(logits.flatten(0, 1).index_select(0, sources), targets)
    return losses.new_zeros(labels.size).index_copy(0, places, losses).view(labels.shape)


def model_output(
    own: ModelOutput | None,
    device: torch.device,
    loss: Tensor | None,
    logits: Tensor | None,
    token_losses: Tensor | None,
    row_losses: Tensor | None = None,
) -> ModelOutput:
    """The losses by row and token are attributes and not items: tools take every item but the loss for a prediction."""
    extras = {} if own is None else {name: moved(value, device) for name, value in own.items()}
    output = (CausalLMOutputWithPast if own is None else type(own))(**extras | {"loss": loss, "logits": logits})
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


def whole_loss(model: PreTrainedModel, output: ModelOutput | None, cross_entropy: Tensor) -> Tensor:
    """The loss in the model's `output`, if it was asked for one. Otherwise `cross_entropy` and any auxiliary loss."""
    own = getattr(output, "loss", None)
    if own is not None:
        return arrive(own, cross_entropy.device)
    return cross_entropy + auxiliary_loss(model, output, cross_entropy.device)


def in_order(output: ModelOutput, rows: np.ndarray) -> ModelOutput:
    """With its rows in this order."""

    def ordered(x: Tensor) -> Tensor:
        return x[upload(rows, x.device)] if x.shape[:1] == rows.shape else x

    if (np.diff(rows) > 0).all():
        return output
    result = type(output)(**tree_map_only(Tensor, ordered, dict(output)))
    result.token_losses = tree_map_only(Tensor, ordered, output.token_losses)
    return result


def auxiliary_loss(model: PreTrainedModel, output: ModelOutput | None, device: torch.device) -> Tensor | float:
    """A mixture of experts' balancing loss, which transformers adds when router logits are asked for."""
    auxiliary = getattr(output, "aux_loss", None)
    if not isinstance(auxiliary, Tensor):
        return 0.0
    for holder in (model, model.config.get_text_config()):
        for name in ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight"):
            if hasattr(holder, name):
                return getattr(holder, name) * arrive(auxiliary, device)
    raise ValueError("the weight of this model's auxiliary loss is unknown: leave out `labels` and add it yourself.")
