"""`as_lm_eval`. The harness is optional, so it is imported only when this is called."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from transformers import PreTrainedTokenizerBase

from shardpipe import ShardedModel

if TYPE_CHECKING:
    from lm_eval.models.huggingface import HFLM


def as_lm_eval(
    model: ShardedModel, tokenizer: PreTrainedTokenizerBase, *, batch_size: int | str = 16, **hflm_kwargs: object
) -> "HFLM":
    """The harness's `HFLM`, with its likelihood requests sent to `score` in large batches.

    Args:
        model: A sharded model, or a PEFT model over one. It is put in eval mode.
        tokenizer: The model's.
        batch_size: Rows in a call of `generate`, and windows in a call for a rolling likelihood. Other likelihoods
            need none, since `score` bounds its own memory.
        **hflm_kwargs: What `HFLM` takes beside a loaded model, such as `max_length` or `add_bos_token`.
    """
    if not hasattr(model, "forward_backward"):
        raise TypeError(f"{type(model).__name__} is not sharded: pass ShardedModel(model, stages=...).")
    if not model.can_generate():
        raise TypeError(f"{model.__class__.__name__} predicts no tokens: the harness needs a causal LM.")
    if find_spec("lm_eval") is None:
        raise ImportError("`as_lm_eval` needs lm-evaluation-harness: pip install 'shardpipe[lm-eval]'.")
    from shardpipe.clients.harness_model import ShardedLM, check_keywords

    check_keywords(hflm_kwargs)
    return ShardedLM(model, tokenizer=tokenizer, batch_size=batch_size, **hflm_kwargs)
