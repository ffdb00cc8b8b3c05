"""Keeping a device's rounding from failing the trials of a model that is right."""

import sys
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from shardpipe.compat.copies import StandIn, with_parts
from shardpipe.partition.probing.bench import LONG, PAD, SHORT, Bench

# Common pieces of words. Many tokenizers begin with a thousand or more control, byte and unused tokens.
_FIRST_IDS = (2048, 2560, 3072, 3584)
_TRITON_PACKAGES = ("fla", "mamba_ssm")  # transformers' recurrent layers use them if they are installed.


def steadiest_first_id(bench: Bench) -> int:
    """Where to take the trials' tokens from, so that a change in the last bit moves the logits least.

    On some rows a trained model magnifies rounding tenfold, so that two right answers disagree. This looks only at
    the model's own forward, and so cannot favour a fast path that is wrong.
    """
    anatomy = bench.anatomy
    if anatomy.vocab_size <= _FIRST_IDS[-1] - min(LONG):
        return 0
    rows = LONG, SHORT + PAD * (len(LONG) - len(SHORT))
    ids = torch.cat([replace(bench, first_id=first).ids(*rows) for first in _FIRST_IDS])
    embedding = anatomy.module(anatomy.embedding)

    def nudged(*args: object, **kwargs: object) -> Tensor:
        x = embedding(*args, **kwargs)
        signs = torch.randint(-1, 2, x.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        return x * (1 + torch.finfo(x.dtype).eps * bench.move(signs, x.device).to(x.dtype))

    models = anatomy.model, with_parts(anatomy.model, {anatomy.embedding: StandIn(embedding, nudged)})
    plain, moved = (bench.comparable(anatomy.by_token(model, input_ids=ids)) for model in models)
    errors = (moved - plain).std(-1) / plain.std(-1)  # [rows, tokens]
    return _FIRST_IDS[int(errors.view(len(_FIRST_IDS), -1).amax(1).argmin())]


def torch_uses_tf32(devices: Sequence[torch.device]) -> bool:
    return _has_cuda(devices) and torch.backends.cuda.matmul.fp32_precision == "tf32"


def kernels_may_use_tf32(model: PreTrainedModel, devices: Sequence[torch.device]) -> bool:
    """Triton multiplies fp32 matrices in TF32, whatever torch's setting says."""
    return _has_cuda(devices) and (model.use_kernels or any(name in sys.modules for name in _TRITON_PACKAGES))


def _has_cuda(devices: Sequence[torch.device]) -> bool:
    return any(device.type == "cuda" for device in devices)
