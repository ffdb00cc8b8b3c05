"""The harness's model class, with the one method replaced that all its likelihoods go through."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from lm_eval.models.huggingface import HFLM
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from transformers.utils import ModelOutput

Request = tuple[tuple[str, str] | None, list[int], list[int]]  # A key for the cache, the context and the continuation.
Answer = tuple[float, bool]  # The log-likelihood, and whether greedy decoding gives the continuation.
_CALL_TOKENS = 2**17  # With padding. It bounds the host's arrays, and how long the progress bar stands still.
_NO_TARGET = -100
_FOR_LOADING = {  # `HFLM` ignores these beside a loaded model, as it does any that it does not name.
    *("pretrained", "device", "dtype", "peft", "delta", "autogptq", "gptqmodel"),
    *("max_memory_per_gpu", "max_cpu_memory", "offload_folder", "revision", "subfolder", "gguf_file"),
}


def check_keywords(names: Iterable[str]) -> None:
    if ignored := sorted(set(names) - (inspect.signature(HFLM.__init__).parameters.keys() - _FOR_LOADING)):
        raise TypeError(
            f"`HFLM` would ignore {', '.join(ignored)} for a model that is loaded already: check the spelling, and "
            "choose the checkpoint, devices, dtype and adapter in `ShardedModel.from_pretrained`."
        )


class ShardedLM(HFLM):
    def _loglikelihood_tokens(
        self, requests: Sequence[Request], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[Answer]:
        _check(requests, self.max_length)
        answers: dict[int, Answer] = {}
        with tqdm(total=len(requests), disable=disable_tqdm, desc="Running loglikelihood requests") as progress:
            for call in _calls(requests, self.max_length):
                for i, answer in zip(call, self._score([requests[i] for i in call]), strict=True):
                    answers[i] = answer
                    if requests[i][0] is not None:
                        self.cache_hook.add_partial("loglikelihood", requests[i][0], answer)
                progress.update(len(call))
        return [answers[i] for i in range(len(requests))]

    def _score(self, requests: Sequence[Request]) -> list[Answer]:
        """Rows are padded on the left, so that their last columns are the only ones that need logits."""
        rows = [torch.tensor((context + rest)[-self.max_length - 1 : -1]) for _, context, rest in requests]
        targets = _left_padded([torch.tensor(rest) for _, _, rest in requests], _NO_TARGET)

        def signed_loss(out: ModelOutput, some: Tensor) -> Tensor:
            """One number must hold both answers. It is negated if greedy, and is otherwise at least ln 2."""
            logits, wanted = out.logits, targets[some].to(out.logits.device)
            dtype = self.softmax_dtype or torch.promote_types(logits.dtype, torch.float32)
            losses = torch.nn.functional.nll_loss(
                logits.log_softmax(-1, dtype=dtype).flatten(0, 1), wanted.flatten(), reduction="none"
            )
            total = losses.view_as(wanted).sum(1)
            is_greedy = ((logits.argmax(-1) == wanted) | (wanted == _NO_TARGET)).all(1)
            return torch.where(is_greedy, -total, total)

        precision = self.mixed_precision_dtype
        with torch.autocast(self.device.type, precision, enabled=precision is not None):
            result = self.model.score(
                _left_padded(rows, 0),
                attention_mask=_left_padded([torch.ones_like(row) for row in rows], 0),
                logits_to_keep=targets.shape[1],
                loss_fn=signed_loss,
            )
        return [(-abs(loss), loss <= 0) for loss in result.row_losses.tolist()]


def _check(requests: Sequence[Request], max_length: int) -> None:
    for key, context, rest in requests:
        if not (context and 0 < len(rest) <= max_length):
            raise ValueError(
                f"the request {key!r} has {len(context)} tokens of context and {len(rest)} to score: it needs at "
                f"least one of each, and at most `max_length`, {max_length}, to score."
            )
    if cut := sum(len(context) + len(rest) > max_length + 1 for _, context, rest in requests):
        warnings.warn(f"{cut} requests are longer than `max_length`, {max_length}, and lose their start.", stacklevel=2)


def _calls(requests: Sequence[Request], max_length: int) -> Iterator[list[int]]:
    """The requests of each call. Those that start alike go together, and a context's are never parted.

    The head runs on as many columns as a call's longest continuation has, so very unlike lengths go apart.
    """
    by_context = defaultdict(list)
    for i, (_, tokens, _) in enumerate(requests):
        by_context[tuple(tokens)].append(i)
    longest = {context: max(len(requests[i][2]) for i in own) for context, own in by_context.items()}
    call: list[int] = []
    width = size = 0
    for own_size, context in sorted(((length - 1).bit_length(), context) for context, length in longest.items()):
        own, own_width = by_context[context], min(len(context) + longest[context], max_length)
        if call and (own_size != size or (len(call) + len(own)) * max(width, own_width) > _CALL_TOKENS):
            yield call
            call, width = [], 0
        call, width, size = call + own, max(width, own_width), own_size
    if call:
        yield call


def _left_padded(rows: list[Tensor], value: int) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=value, padding_side="left")
