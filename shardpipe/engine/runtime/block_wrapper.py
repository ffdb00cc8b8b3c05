"""What the engine does around each call of a block or other part: moves, weights, dropout keys, recomputation."""

import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from shardpipe.compat.calls import is_compiled, set_wrapper, unwrapped, wrapper_of
from shardpipe.compat.copies import twin
from shardpipe.compat.modes import TorchDispatchMode, saving_apart
from shardpipe.compat.ops import Op, argument_names
from shardpipe.compat.parametrized import adds_parametrizations, has_parametrizations, run_uncached
from shardpipe.compat.pytrees import tree_map_only
from shardpipe.compat.transforms import active_transform
from shardpipe.engine.observers.controls import Controls
from shardpipe.engine.runtime.frames import Execution, Frame, Stopped, current_frame
from shardpipe.engine.runtime.precise_sums import needs_precise_sum
from shardpipe.engine.runtime.prefetcher import Prefetcher
from shardpipe.engine.runtime.recompute import FirstPass
from shardpipe.engine.runtime.switches import check_unswitched
from shardpipe.engine.runtime.ties import Ties
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.engine.runtime.uploads import Parked, fetched
from shardpipe.engine.runtime.workers import Cancelled
from shardpipe.kernels.masked_attention import off_cudnn, prefers_cudnn
from shardpipe.partition.model.rope import reset_rope, rope_limit
from shardpipe.partition.model.stage import hidden_of
from shardpipe.partition.model.stage_cache import StageCache

_Value = TypeVar("_Value")


class BlockWrapper:
    """Sits where `Module.compile` would put its wrapper: outside the module's hooks, and left out of its copies."""

    def __init__(
        self,
        module: nn.Module,
        stage: int,
        device: torch.device,
        ties: Ties,
        controls: Controls,
        *,
        site: str | None = None,  # Keys dropout masks. Hand-built stages have none: their names change with the split.
        is_block: bool = True,
        home: torch.device | None = None,  # Where outputs go, if the model's own code mixes them with other tensors.
        has_rope: bool = False,
        may_call_sdpa: bool = False,
        prefetcher: Prefetcher | None = None,  # Of its stage, if the model is offloaded.
        offloaded_index: int | None = None,  # Its number, if it is an offloaded block.
    ) -> None:
        self._module = weakref.ref(module)
        self._stage, self._device, self._ties, self._site = stage, device, ties, site
        self._is_block, self._home, self._has_rope = is_block, home, has_rope
        self._prefetcher, self._offloaded_index = prefetcher, offloaded_index
        self._is_tied = any(weight in ties for weight in module.parameters())
        self._controls, self._is_parametrized = controls, has_parametrizations(module)
        self._writes_state = adds_parametrizations(module) or (has_rope and rope_limit(module) is not None)
        self._avoids_cudnn = may_call_sdpa and prefers_cudnn(device)
        earlier = wrapper_of(module)
        # What `Module.compile` had put there, if anything.
        self.inner: Callable[..., object] | None = earlier.inner if isinstance(earlier, BlockWrapper) else earlier
        set_wrapper(module, self)
        self._is_compiled = is_block and any(map(is_compiled, module.modules()))
        self._layer = _layer_of(module, site) if self._is_compiled else None

    def __call__(self, *args: object, **kwargs: object) -> object:
        frame = current_frame(self._ties)
        if frame is not None and self._site is not None and self._site in frame.given_outputs:
            return frame.given_outputs[self._site]
        if frame is not None and frame.stop is not None and frame.stop.before == self._site:
            raise Stopped(cast(Tensor, hidden_of(args, kwargs)))
        if (frame is None or frame.execution.has_user_code) and (module := self._module()) is not None:
            self._controls.refuse_unwatched(module)
        is_from_elsewhere = frame is None or frame.stage != self._stage
        if is_from_elsewhere:
            if self._writes_state or (frame is not None and frame.stage is not None):
                check_unswitched(writes_state=self._writes_state)
            args, kwargs = moved(args, self._device), moved(kwargs, self._device)
        # A call that is not ours, such as `model.module(ids)`. Hand-built stages are recomputed only in ours.
        if frame is None and self._is_block and self._site and self._controls.recompute and torch.is_grad_enabled():
            tied = {self._stage: self._ties.weights_of(self._stage) if self._is_tied else {}}
            frame = Frame(Execution(self._ties, tied, recompute=True, restores_generators=True))
        if frame is None:
            output = self._runner(frame)(*args, **kwargs)
        elif frame.execution.cancelled.is_set():
            raise Cancelled
        else:
            output = self._run_in(frame, args, kwargs)
        return moved(output, self._home) if is_from_elsewhere and self._home is not None else output

    def _runner(self, frame: Frame | None, earlier: nn.Module | None = None) -> Callable[..., object]:
        """`earlier` is the module as it was in forward, which may be a copy."""
        real = self._module()
        module = real if earlier is None else earlier
        assert module is not None
        swaps: Mapping[Tensor, Tensor] = {}
        if self._is_tied:
            swaps = self._ties.weights_of(self._stage) if frame is None else frame.execution.tied_weights[self._stage]
        if frame is not None and frame.execution.aliases is not None:
            summed = filter(needs_precise_sum, module.parameters())
            swaps = {**swaps} | {weight: frame.execution.use(swaps.get(weight, weight)) for weight in summed}
        if frame is not None and frame.is_recomputing:
            # Batch norm must not count a batch twice.
            norms = (part for part in module.modules() if part.training and vars(part).get("track_running_stats"))
            swaps = {**swaps} | {buffer: buffer.clone() for norm in norms for buffer in norm.buffers()}
        loaded = None
        if self._prefetcher is not None and self._offloaded_index is not None:
            loaded = self._prefetcher.runner(self._offloaded_index, module, swaps)
            module = loaded.module
        elif swaps:
            module = twin(module, lambda tensor: swaps.get(tensor, tensor), keep_hooks=True)
        run = plain = unwrapped(module)
        # Compiled code saves other tensors for backward than plain code.
        if self.inner is not None and not swaps and loaded is None:
            run = self.inner if module is real else torch.compile(run)
        if self._is_compiled:
            run = partial(_with_block_cache, self._layer, run, plain)
        if frame is not None and self._avoids_cudnn:
            run = partial(off_cudnn, run)
        run = partial(run_uncached, module, run) if self._is_parametrized else run
        return run if loaded is None else partial(loaded.run, run)

    def _run_in(self, frame: Frame, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        keys = frame.dropout if self._site is not None else None
        if keys is not None:
            outside = (f"after {self._site}", 0) if self._is_block else (keys.site, keys.count)
            keys.site, keys.count = self._site or "", 0
        recomputes = (
            self._is_block and frame.execution.recompute and torch.is_grad_enabled() and not frame.is_recomputing
        )
        if recomputes and active_transform() is None:  # torch cannot checkpoint under one.
            output = self._recomputed(frame, args, kwargs)
        else:
            output = self._runner(frame)(*args, **kwargs)
        if keys is not None:
            keys.site, keys.count = outside
        return output

    def _recomputed(self, frame: Frame, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        keys = frame.dropout and frame.dropout.copy()
        execution, module = frame.execution, self._module()
        assert module is not None
        # A stage's own cache is read-only, so it needs no snapshot.
        given = (*args, *kwargs.values()) if frame.stage != self._stage else ()
        first = FirstPass(module, [x for x in given if isinstance(x, Cache)])
        has_run = False

        def block(*args: object) -> object:
            if self._site is None:  # A hand-built stage may change its input in place.
                args = tree_map_only(Tensor, Tensor.clone, args)
            if not has_run:
                return self._runner(frame)(*args, **kwargs)
            earlier = first.module()  # With the observers' hooks, though backward may come after the user's `with`.
            with ExitStack() as stack:
                if execution.has_user_code and not execution.restores_generators:
                    stack.enter_context(_NoRandomDraws())
                if self._has_rope:
                    reset_rope(earlier)
                again = replace(frame, dropout=keys and keys.copy(), is_recomputing=True)
                stack.enter_context(again.entered())
                named = {name: first.argument(moved(fetched(x), self._device)) for name, x in kwargs.items()}
                return self._runner(again, earlier)(*map(first.argument, args), **named)

        parked = Parked(self._device) if execution.parks and self._device.type != "cpu" else None
        with nullcontext() if parked is None else saving_apart(parked.add):
            output = checkpoint(block, *args, use_reentrant=False, preserve_rng_state=execution.restores_generators)
        if parked is not None and self._prefetcher is not None:
            kwargs = parked.keywords(kwargs)
            self._prefetcher.park(parked)
        has_run = True
        first.ended()
        return output


def _layer_of(block: nn.Module, site: str | None) -> int | None:
    """The number under which a block uses the cache, if that is only its place among the blocks."""
    found = (vars(each).get(name) for each in block.modules() for name in ("layer_idx", "layer_id"))
    numbers = {number for number in found if isinstance(number, int)}
    return next((number for number in numbers if len(numbers) == 1 and site and site.endswith(f".{number}")), None)


def _with_block_cache(
    layer: int | None, run: Callable[..., object], plain: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    own = next((x for x in (*args, *kwargs.values()) if isinstance(x, StageCache)), None)
    if own is not None and not own.suits_compiled_blocks:
        return plain(*args, **kwargs)

    def with_cache(cache: StageCache) -> object:
        return run(
            *(cache if x is own else x for x in args), **{k: cache if x is own else x for k, x in kwargs.items()}
        )

    return run(*args, **kwargs) if own is None or layer is None else own.run_compiled(layer, with_cache)


def moved(value: _Value, device: torch.device) -> _Value:
    """`value` with its tensors on `device`. Lists and mappings keep their identity: blocks write to some."""
    if isinstance(value, Tensor):
        return cast(_Value, arrive(value, device))
    if isinstance(value, tuple):
        items = [moved(item, device) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, list | MutableMapping):
        for key in range(len(value)) if isinstance(value, list) else list(value):
            value[key] = moved(value[key], device)
    return value


class _NoRandomDraws(TorchDispatchMode):
    """Stages share the generators, so a draw cannot be made again as it was."""

    def __torch_dispatch__(
        self, func: Op, types: Sequence[type], args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        names = argument_names(func)
        given = dict(zip(names, args, strict=False)) | kwargs
        has_no_rate = "dropout_p" in names and not given.get("dropout_p")
        if torch.Tag.nondeterministic_seeded in func.tags and not has_no_rate and given.get("generator") is None:
            raise RuntimeError(
                f"a recomputed block draws random numbers ({func}), so its gradient would be wrong: "
                "draw them before the call, or set recompute=False."
            )
        return func(*args, **kwargs)
