"""What a model's parts cost, from running one block of each kind on `meta`.

Parts are numbered: 0 for all that precedes the blocks, then each block, then all that follows them but the head.
"""

import math
import weakref
from collections.abc import Hashable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import chain
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from shardpipe.compat.copies import StandIn, with_parts
from shardpipe.compat.ops import forbid_address
from shardpipe.compat.peft_models import LanguageModel
from shardpipe.compat.quantizers import linear_shape, memory_of, with_tensors
from shardpipe.kernels.dropout import DropoutKeys, KeyedDropout
from shardpipe.partition.model.anatomy import Anatomy, Reached
from shardpipe.partition.model.in_place import InPlace, takes_in_place
from shardpipe.partition.model.masks import masking
from shardpipe.partition.model.stage import hidden_of
from shardpipe.partition.model.stage_cache import Entry, Held, StageCache
from shardpipe.partition.planning.attention import FusedAttention, Kernels, prefix_attention_on_meta
from shardpipe.partition.planning.foreign import describe_failure, replace_quantized
from shardpipe.partition.planning.meter import FLOPS, OPS, READ_BYTES, TERMS, TOKENS, Meter

TRACED_WIDTH = 59
PLAIN, MASKED, IN_PLACE = range(3)  # Forms of attention: of a whole row, with copied keys and a mask, and without.
_USUAL_SCAN_TOKENS = 64  # Gated delta layers pad to this, and their configs do not say so.


@dataclass(frozen=True)
class Trace:
    """Bytes and work of a micro-batch. The last axis has the meter's terms for each form of attention in turn."""

    work: np.ndarray  # [phase, kind, part, term]
    saved: np.ndarray  # [part, term]: held from forward to backward.
    passed: np.ndarray  # [term]: the hidden state between two blocks.
    # Each is [moment, term]: the bytes that are live at those moments which can be the peak, at some shape.
    embedding: np.ndarray  # While part 0 runs.
    running: np.ndarray  # While a later part runs, beyond what it and the parts before it saved.
    recomputing: np.ndarray  # The same, but with what that part saves.
    keys_values: np.ndarray  # [3, part, term]: the state's size, the buffers that it lies in, and of those the unsaved.
    saves_output: bool = False  # `saved` includes a block's output, because the next block keeps its input.
    scan_tokens: int = TRACED_WIDTH  # What one unit of the term "rows" pays for: recurrent blocks pad to a multiple.
    takes_cache: bool = False  # The engine shares nothing while dropout is active.
    held: frozenset[Held] = frozenset()  # What its layers leave for later tokens.
    failure: str | None = None  # Why the costs were only estimated.


def on_meta(model: nn.Module, dtype: torch.dtype | None = None) -> LanguageModel:
    """A copy without data or hooks, with the same ties and flags."""
    memories: dict[Hashable, Tensor] = {}

    def swap(x: Tensor) -> Tensor:
        is_cast = dtype is not None and isinstance(x, nn.Parameter) and x.is_floating_point() and x.itemsize > 1
        empty = memories.setdefault(
            memory_of(x), torch.empty(x.shape, dtype=dtype if is_cast else x.dtype, device="meta")
        )
        return nn.Parameter(empty, x.requires_grad) if isinstance(x, nn.Parameter) else empty.detach()

    return with_tensors(model, swap)


@dataclass(frozen=True)
class Subject:
    """Equal for models that cost the same. It hands its model over once, so that the cache keeps none alive."""

    signature: tuple[object, ...]
    kernels: Kernels
    kinds: tuple[int, ...]  # For each block, the first one like it.
    anatomy: list[Anatomy] = field(compare=False)

    @classmethod
    def of(cls, anatomy: Anatomy, kernels: Kernels) -> "Subject":
        config = anatomy.model.config
        types = getattr(config.get_text_config(), "layer_types", None) or [None]
        blocks = [(_signature(anatomy, name), types[i % len(types)]) for i, name in enumerate(anatomy.blocks)]
        outer = tuple(_signature(anatomy, name) for name in (*anatomy.prelude, *anatomy.epilogue))
        signature = type(anatomy.model), repr(vars(config)), outer, tuple(dict.fromkeys(blocks))
        return cls(signature, kernels, tuple(map(blocks.index, blocks)), [anatomy])


def trace(anatomy: Anatomy, kernels: Kernels) -> Trace:
    return _trace(Subject.of(anatomy, kernels))


def _signature(anatomy: Anatomy, name: str) -> tuple[object, ...]:
    modules = list(anatomy.module(name).modules())
    weights = (x for module in modules for x in module._parameters.values() if x is not None)
    flags = ((type(each), *(x for x in vars(each).values() if x is True or x is False)) for each in modules)
    return *flags, *((x.shape, x.dtype, x.requires_grad) for x in weights)


@lru_cache(maxsize=256)
def _trace(subject: Subject) -> Trace:
    anatomy = subject.anatomy.pop()
    config = anatomy.model.config.get_text_config()
    rows, width, keys = primes_for(anatomy)
    chunk = getattr(config, "mamba_chunk_size", None) or getattr(config, "chunk_size", None) or 0
    run = partial(Run, anatomy, subject.kinds, subject.kernels)
    # The caller's generator must not move: some models draw from it on the host, to drop blocks.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        try:
            plain = run(Meter(rows, width, width)).trace()
        except Exception as error:  # Usually an op whose shape depends on values. The plan reports it.
            estimate = _estimate(anatomy)
            return replace(_side_by_side(estimate, estimate, estimate), failure=describe_failure(error))
        try:
            with_cache = run(Meter(rows, width, keys)).trace()
        except Exception:  # Then the engine's own probe finds that nothing can be shared.
            with_cache = plain
        in_place = with_cache
        if with_cache is not plain and takes_in_place(anatomy):
            meter = Meter(rows, width, keys)
            use = InPlace(partial(prefix_attention_on_meta, meter, subject.kernels), subject.kernels.can_flash)
            with suppress(Exception):  # Then the engine's own probe fails too, and gives the reason.
                found = run(meter).trace(use)
                in_place = found if use.has_worked else with_cache
    chunk = chunk or _USUAL_SCAN_TOKENS * (Held.RECURRENT in with_cache.held)
    return replace(_side_by_side(plain, with_cache, in_place), scan_tokens=max(chunk, width))


def primes_for(anatomy: Anatomy) -> tuple[int, int, int]:
    """The rows, width and keys to trace."""
    sizes = {size for weight in anatomy.model.parameters() for size in weight.shape}
    primes = [n for n in (TRACED_WIDTH, 61, 53, 67, 47, 71, 43, 73, 41) if all(size % n for size in sizes if size)]
    return primes[-1], min(primes[:2]), max(primes[:2])


def in_form(by_term: np.ndarray, form: int) -> np.ndarray:
    return by_term[..., form * TERMS : (form + 1) * TERMS]


def apart(forms: Sequence[np.ndarray]) -> np.ndarray:
    """[moment, term], from the moments of each form of attention."""
    paddings = (((0, 0), (i * TERMS, (len(forms) - 1 - i) * TERMS)) for i in range(len(forms)))
    return np.concatenate([np.pad(x, each) for x, each in zip(forms, paddings, strict=True)])


def _side_by_side(*forms: Trace) -> Trace:
    def beside(name: str) -> np.ndarray:
        return np.concatenate([getattr(each, name) for each in forms], -1)

    masked = forms[MASKED]
    return Trace(
        work=beside("work"),
        saved=beside("saved"),
        passed=beside("passed"),
        embedding=apart([each.embedding for each in forms]),
        running=apart([each.running for each in forms]),
        recomputing=apart([each.recomputing for each in forms]),
        keys_values=np.concatenate([forms[form].keys_values for form in (IN_PLACE, MASKED, IN_PLACE)], -1),
        saves_output=forms[PLAIN].saves_output,
        takes_cache=masked.takes_cache,
        held=masked.held,
    )


class TracedCache(StageCache):
    """Makes up what earlier tokens left, and holds what each block leaves.

    A recurrent layer is given no state: it then makes one of zeros, which costs the same.
    """

    def __init__(self, meter: Meter, in_place: InPlace | None) -> None:
        super().__init__(meter.primes[2] - meter.primes[1], keep=True, in_place=in_place)
        self.meter = meter
        self.own: list[tuple[int, Tensor]] = []
        self.held: set[Held] = set()

    def _put(self, entry: Entry, x: Tensor) -> None:
        self.held.add(entry.held)
        self.own += [(self.meter.part, x)] * self._keep

    def _earlier_parts(self, entry: Entry, own: Tensor) -> list[Tensor]:
        return [own.new_empty(()).expand(1, own.shape[1], self._length, own.shape[3])]

    def _earlier_index(self, entry: Entry, like: Tensor) -> Tensor:
        return like.new_empty(len(like), 1, like.shape[2])


class Run:
    """One forward and backward. Here the parts are numbered as they run, with repeated blocks left out."""

    def __init__(self, anatomy: Anatomy, kinds: Sequence[int], kernels: Kernels, meter: Meter) -> None:
        self._meter, self._kernels = meter, kernels
        firsts = sorted(set(kinds))
        self._parts = [0, *(1 + firsts.index(kind) for kind in kinds), 1 + len(firsts)]
        self._held: list[object] = []  # The stage's input, and the masks and tables that its blocks are given.
        self._outputs: list[weakref.ref] = []
        self._tail: tuple[object, ...] | None = None  # What a block returns after its hidden state.
        model = on_meta(anatomy.model)
        replace_quantized(model)
        for x in chain(model.parameters(), model.buffers()):
            forbid_address(x)
        self._anatomy = replace(anatomy, model=model)  # This object is in a cycle, and must not hold real weights.
        for module in model.modules():
            vars(module).update({"gradient_checkpointing": False} if hasattr(module, "gradient_checkpointing") else {})
            if hasattr(module, "warn_if_padding_and_no_attention_mask"):  # To it, ids with no values look like padding.
                vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *_: None
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.grad = torch.empty_like(weight)  # So that each new gradient is a temporary.
        calls = [partial(self._block, model.get_submodule(name)) for name in anatomy.blocks]
        blocks = [StandIn(call.args[0], call if i in firsts else self._skip) for i, call in enumerate(calls)]
        head = {anatomy.head: StandIn(model.get_submodule(anatomy.head), self._stop)} if anatomy.head else {}
        self._model = with_parts(model, {anatomy.block_list: blocks, **head})

    def _block(self, block: nn.Module, /, *args: object, **kwargs: object) -> object:
        if self._meter.part == 0:
            self._held += [args, kwargs]
            hidden = hidden_of(args, kwargs)
            assert isinstance(hidden, Tensor)
            self._passed = self._meter.factor(hidden.nbytes)
            self._next_part(hidden)
        self._held.append(kwargs.get("attention_mask"))  # Each kind of block may have its own.
        output: Tensor | Sequence[Tensor] = block(*args, **kwargs)
        self._tail = None if isinstance(output, Tensor) else tuple(output[1:])
        self._next_part(output if isinstance(output, Tensor) else output[0])
        return output

    def _next_part(self, output: Tensor) -> None:
        if torch.is_grad_enabled():
            output.register_hook(lambda _, meter=self._meter, part=self._meter.part: setattr(meter, "part", part))
        self._outputs.append(weakref.ref(output.untyped_storage()))
        self._meter.part += 1

    def _skip(self, *args: object, **kwargs: object) -> object:
        return hidden_of(args, kwargs) if self._tail is None else (hidden_of(args, kwargs), *self._tail)

    def _stop(self, hidden: Tensor) -> None:
        raise Reached(hidden)

    def _forward(self, stage_cache: StageCache | None) -> Tensor:
        ids = torch.empty(self._meter.primes[:2], dtype=torch.long, device="meta")
        embedding = self._model.get_submodule(self._anatomy.embedding)
        embedding.register_forward_hook(lambda _module, _args, output: self._held.append(output.requires_grad_()))
        cache: dict[str, StageCache] = {self._anatomy.cache_keyword: stage_cache} if stage_cache is not None else {}
        use, path = None if stage_cache is None else stage_cache.in_place, self._anatomy.block_list.split(".")
        around_blocks = (self._model.get_submodule(".".join(path[:depth])) for depth in range(len(path)))
        try:
            with nullcontext() if use is None else masking(around_blocks, use.mask):
                return getattr(
                    self._model.forward(input_ids=ids, use_cache=bool(cache), **cache), self._anatomy.task.field
                )
        except Reached as reached:
            return cast(Tensor, reached.value)

    def without_graph(self, stage_cache: StageCache | None) -> np.ndarray:
        """[moment, term] of the forward alone, which the caller runs under `no_grad`."""
        with self._meter, FusedAttention(self._meter, self._kernels):
            self._forward(stage_cache)
        return _possible_peaks([np.array(levels) for levels in self._meter.levels.values()])

    def trace(self, in_place: InPlace | None = None) -> Trace:
        meter, count = self._meter, self._parts[-1] + 1
        stage_cache = TracedCache(meter, in_place) if meter.primes[2] > meter.primes[1] else None
        keys_values = np.zeros((3, count, TERMS))
        seeds = torch.empty(meter.primes[0], dtype=torch.long, device="meta")
        dropout = KeyedDropout(DropoutKeys(seeds, lambda x, _device: x, meter.primes[1]))
        with meter, FusedAttention(meter, self._kernels), dropout:
            output = self._forward(stage_cache)
            if stage_cache is not None:
                keys_values = _take_keys_values(stage_cache, count)
            saved, meter.phase = meter.live_bytes(count), 1
            saves_output = all(storage() is not None for storage in self._outputs)
            output.backward(torch.empty_like(output))
        levels = [np.array(meter.levels[part] or [np.zeros(TERMS)]) for part in range(count)]
        after = saved.cumsum(0)
        return Trace(
            work=np.stack([meter.work[part] for part in self._parts], axis=2),
            saved=saved[self._parts],
            passed=np.eye(TERMS)[self._passed[0]] * self._passed[1],
            embedding=_possible_peaks([levels[0]]),
            running=_possible_peaks([levels[part] - after[part] for part in range(1, count)]),
            recomputing=_possible_peaks([levels[part] - after[part - 1] for part in range(1, count)]),
            keys_values=keys_values[:, self._parts],
            saves_output=saves_output,
            takes_cache=stage_cache is not None and not dropout.was_used,
            held=frozenset(() if stage_cache is None else stage_cache.held),
        )


def _take_keys_values(stage_cache: TracedCache, count: int) -> np.ndarray:
    result, meter = np.zeros((3, count, TERMS)), stage_cache.meter
    if not stage_cache.own:
        raise ValueError("the model ignores its cache")
    buffers = {id(x.untyped_storage()): (1, part, x.untyped_storage().nbytes()) for part, x in stage_cache.own}
    for which, part, size in chain(((0, part, x.nbytes) for part, x in stage_cache.own), buffers.values()):
        term, coefficient = meter.factor(size)
        result[which, part, term] += coefficient
    result[2] = meter.live_bytes(count)
    stage_cache.own.clear()
    result[2] -= meter.live_bytes(count)
    return result


def _possible_peaks(levels: Sequence[np.ndarray]) -> np.ndarray:
    """Those moments that no other exceeds in every term. At any shape, the peak is one of them."""
    rest = np.concatenate(levels)
    rest, peaks = rest[np.argsort(-rest.sum(1))], []
    while len(rest):
        peaks.append(rest[0])
        rest = rest[(rest > rest[0]).any(1)]
    return np.array(peaks)


def _dequantized_shapes(module: nn.Module) -> list[tuple[int, ...]]:
    shape = linear_shape(module)
    return [shape] if shape else [tuple(x.shape) for x in module.parameters(recurse=False)]


def _estimate(anatomy: Anatomy) -> Trace:
    """From the weights alone: each is used once for each token, and a token leaves a few copies of each product."""
    count, size = len(anatomy.blocks) + 2, anatomy.dtype.itemsize
    work, saved = np.zeros((2, 4, count, TERMS)), np.zeros((count, TERMS))
    passed = np.eye(TERMS)[TOKENS] * anatomy.width * size
    saved[[0, -1]] = 2 * passed
    for part, name in enumerate(anatomy.blocks, 1):
        weights = list(anatomy.module(name).parameters())
        shapes = [shape for module in anatomy.module(name).modules() for shape in _dequantized_shapes(module)]
        work[:, FLOPS, part, TOKENS] = 2 * sum(map(math.prod, shapes))
        work[:, READ_BYTES, part, 0] = sum(x.nbytes for x in weights)
        work[:, OPS, part, 0] = 8 * len(weights)
        saved[part, TOKENS] = 2 * size * sum(sum(shape[-2:]) for shape in shapes if len(shape) > 1)
    most = saved.max(0, keepdims=True)
    most[0, 0] = max((x.nbytes for x in anatomy.model.parameters() if x.requires_grad), default=0)
    return Trace(work, saved, passed, most, most, 2 * most, np.stack([np.tile(2 * passed, (count, 1))] * 3))
