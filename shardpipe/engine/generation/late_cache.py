"""The cache that `generate` returns. The tree's is not transformers' kind, so one is computed if it is used."""

from typing import NoReturn, cast

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from shardpipe.compat.late_cache import LateCache
from shardpipe.engine.generation.progress import Progress
from shardpipe.engine.generation.start import Start
from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.readouts.model_output import cache_and_logits_from
from shardpipe.engine.readouts.rerun import Rerun
from shardpipe.engine.runtime.frames import LoopRows, upload
from shardpipe.partition.probing.bench import HALF_TOLERANCE
from shardpipe.partition.probing.rounding import torch_uses_tf32

_REMEDY = "set `FastPaths(tree_cache=False)`, and pad on the left"
_TOLERANCE, _TF32_TOLERANCE = 1e-3, 2e-2  # Of the logits' spread. Half precision has the probes' tolerance.


class NoCache(DynamicCache):
    """In place of a cache that cannot be had. It can be saved and copied with the output, and raises if it is read."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    @property
    def layers(self) -> NoReturn:
        raise ValueError(f"{self._reason}: pass the sequences again as you passed the input, without the cache.")

    def __repr__(self) -> str:
        return f"<no cache: {self._reason}>"


def late_cache(runner: LanguageRunner, start: Start, rows: TokenRows, sequences: Tensor, progress: Progress) -> Cache:
    if start.config.num_beams > 1:
        return NoCache("the cache of a beam search is not that of the sequences returned")
    if rows.batch.past is not None:
        return NoCache("a prefix cannot go into a cache")
    return LateCache(_CacheMaker(runner, rows, sequences.cpu().numpy().copy(), start.id_width, progress))


class _CacheMaker:
    """For the input `rows`, each repeated as in the loop, and then the new tokens. It keeps no model alive."""

    def __init__(
        self, runner: LanguageRunner, rows: TokenRows, sequences: np.ndarray, id_width: int, progress: Progress
    ) -> None:
        new = sequences[:, id_width:-1]
        self._again, self._names, self._new = Rerun(runner, rows), list(rows.call.inputs), new
        self._ids, self._embeds, self._splice = rows.batch.ids, rows.batch.embeds, rows.batch.splice
        endings = progress.endings or {sequences.shape[1]: (np.arange(len(new)), cast(Tensor, progress.last_logits))}
        self._expected = {width - id_width - 1: each for width, each in endings.items()}  # By the new tokens read.
        kind = runner.devices[-1].type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else rows.assembly.anatomy.dtype
        self._tolerance = HALF_TOLERANCE.get(dtype, _TF32_TOLERANCE if torch_uses_tf32(runner.devices) else _TOLERANCE)

    def __call__(self) -> Cache:
        new, real = self._new, self._splice.real
        rows, width = np.arange(len(new)) * len(real) // len(new), real.shape[1]
        mask = torch.from_numpy(np.pad(real[rows], ((0, 0), (0, new.shape[1])), constant_values=True)).long()
        given = self._splice.of_rows(rows).arguments | {"attention_mask": mask[:, :width]}
        if self._ids is None:
            embeds = cast(Tensor, self._embeds)
            given["inputs_embeds"] = embeds[upload(rows, embeds.device)]
        else:
            given["input_ids"] = torch.from_numpy(self._ids[rows])
        cache, logits = self._run(LoopRows(rows), **given)
        if (self._splice.at < real.sum(1)).all():  # Where a prompt ends a row, the loop's logits are the prompt's.
            self._check(logits, 0)
        size = 1 if self._again.has_interventions else max(new.shape[1], 1)  # They were given one token at a time.
        for i in range(0, new.shape[1], size):
            given = {"input_ids": torch.from_numpy(new[:, i : i + size].copy())}
            given["attention_mask"] = mask[:, : width + i + size]
            _, logits = self._run(
                LoopRows(rows, width + i), **dict.fromkeys(self._names) | given, past_key_values=cache
            )
            self._check(logits, i + size)
        return cache

    def _run(self, loop: LoopRows, **inputs: object) -> tuple[Cache, Tensor | None]:
        return cache_and_logits_from(self._again, _REMEDY, loop, logits_to_keep=1, **inputs)

    def _check(self, logits: Tensor | None, count: int) -> None:
        """Of the rows that ended after reading `count` new tokens. A new value in a hook's vector shows only so."""
        if count not in self._expected:
            return
        assert logits is not None
        rows, made = self._expected[count]
        found, expected = (x.float().clamp(min=-1e4) for x in (logits[:, -1].cpu()[rows], made.cpu()))
        grid = torch.finfo(logits.dtype).eps * expected.norm()  # Logits are rounded at their own size.
        if (found - expected).norm() > self._tolerance * (expected - expected.mean(1, keepdim=True)).norm() + grid:
            raise RuntimeError(
                "the cache of `generate` is computed when it is first used, but the model, a hook or an intervention "
                f"now gives other logits: use the cache before you change them, or {_REMEDY}."
            )
