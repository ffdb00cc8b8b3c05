"""The cache that `generate` returns. The tree's is not transformers' kind, so one is computed if it is used."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from shardpipe.engine.inputs.splice import Splice
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.readouts.model_output import cache_from
from shardpipe.engine.readouts.rerun import Rerun
from shardpipe.engine.runtime.frames import LoopRows, upload

_REMEDY = "set `FastPaths(tree_cache=False)`, and pad on the left"


def make_late_cache(runner: LanguageRunner, rows: TokenRows, new: np.ndarray) -> Callable[[], Cache]:
    """For the input `rows`, each repeated as in the loop, and then the tokens `new`."""
    return partial(_computed, Rerun(runner, rows), dict(rows.call.inputs), rows.batch.splice, new)


def _computed(again: Rerun, inputs: dict[str, object], splice: Splice, new: np.ndarray) -> Cache:
    real = splice.real
    rows, width = np.arange(len(new)) * len(real) // len(new), real.shape[1]
    mask = torch.from_numpy(np.pad(real[rows], ((0, 0), (0, new.shape[1])), constant_values=True)).long()
    given = {name: x for name in ("input_ids", "inputs_embeds") if isinstance(x := inputs.get(name), Tensor)}
    given = {name: x[upload(rows, x.device)] for name, x in given.items()} | splice.of_rows(rows).arguments
    run = partial(cache_from, again, _REMEDY, logits_to_keep=1)
    cache = run(LoopRows(rows), **given, attention_mask=mask[:, :width])
    size = 1 if again.has_interventions else max(new.shape[1], 1)  # They were given one token at a time.
    later = dict.fromkeys(inputs) | {"past_key_values": cache}
    for i in range(0, new.shape[1], size):
        tokens = {
            "input_ids": torch.from_numpy(new[:, i : i + size].copy()),
            "attention_mask": mask[:, : width + i + size],
        }
        run(LoopRows(rows, width + i), **later | tokens)
    return cache
