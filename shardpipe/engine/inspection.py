"""The members of `ShardedModel` that look inside it: at activations, single parts, time and memory."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from shardpipe.engine.ends import embed, unembed
from shardpipe.engine.language_model import LanguageRunner
from shardpipe.engine.observers.capture import Capture, CaptureOptions
from shardpipe.engine.observers.columns import RowFunction, not_by_token
from shardpipe.engine.observers.intervention import Intervention
from shardpipe.engine.observers.observer import read_where
from shardpipe.engine.parts import PlacedModel
from shardpipe.engine.runners import AnyRunner, of_language_model
from shardpipe.engine.runtime.gradients import Replicas
from shardpipe.engine.runtime.profile import Profile
from shardpipe.partition.model.patterns import matching_modules
from shardpipe.partition.model.placement import Device, as_device
from shardpipe.partition.model.sites import Site

_Observer = TypeVar("_Observer", Capture, Intervention)


class InspectableModel(PlacedModel):
    def capture(
        self,
        *patterns: str,
        fn: RowFunction | None = None,
        grad: bool = False,
        device: Device | None = None,
        inputs: bool = False,
        stop: bool = False,
        graph: bool = False,
        steps: bool = False,
        where: Tensor | None = None,
    ) -> AbstractContextManager[Capture]:
        """Keep modules' outputs for each call in the `with` block. The context's value has them by full name.

        Args:
            *patterns: Which modules, by the ends of their names: "mlp", "layers.5" or "h.*".
            fn: Keep `fn(x, rows)` in place of the output `x`. It runs on the module's stage, on a few whole rows at
                a time, and returns one entry a row. `rows` holds their indices in the batch.
            grad: Also keep the loss's gradient to each output, or `fn` of it, in the value's `.grads`.
            device: Move each micro-batch's part there at once. By default it waits on its stage until it is read.
            inputs: Keep what each module is given, in place of its output.
            stop: End the call after the last captured module. `logits` is then None, and there can be no loss.
            graph: In `model(...)`, leave the tensors on the autograd graph, so that a loss can be made of them.
            steps: Keep every step of `generate`, as a list in the value's `.steps`.
            where: Booleans, `[rows, tokens]`. Keep only these tokens, with 0 elsewhere. Rows share all before them.
        """
        if stop and not isinstance(self._runner, LanguageRunner):
            raise TypeError("`stop` needs a language model, and these stages are hand-built: chain fewer modules.")
        if stop and grad and not graph:
            raise ValueError(
                "with `stop=True` there is no loss for `grad=True`, unless you make one with `graph=True`."
            )
        options = CaptureOptions(fn, grad, None if device is None else as_device(device), stop, graph, steps)
        return _opened(
            self._runner, Capture(_watchable(self._runner, patterns, inputs), options, _where(self._runner, where))
        )

    def intervene(
        self,
        pattern: str | Iterable[str],
        fn: RowFunction,
        where: Tensor | None = None,
        by_row: bool = True,
        inputs: bool = False,
    ) -> AbstractContextManager[Intervention]:
        """Replace modules' outputs for each call in the `with` block.

        Args:
            pattern: Which modules: one or several patterns, as for `capture`.
            fn: `fn(x, rows)` gives the new output, in the shape of `x`. `rows` holds the indices in the batch.
            where: Booleans, `[rows, tokens]`. Replace only these tokens. Rows share all that comes before them.
            by_row: If False, `fn` treats all rows alike and gets `rows=None`, so that rows can share their tokens.
            inputs: Replace what each module is given, in place of its output.
        """
        sites = _watchable(self._runner, pattern, inputs)
        return _opened(self._runner, Intervention(sites, fn, _where(self._runner, where), by_row))

    def generate_batch(self, *args: object, **kwargs: object) -> Mapping[str, object]:
        """transformers' continuous batching, which `capture` and `intervene` cannot follow.

        Args:
            *args, **kwargs: As for the wrapped model's.
        """
        self._runner.controls.refuse_unwatched(self.module)  # Its own thread would only log the error.
        return self.module.generate_batch(*args, **kwargs)

    def embed(self, ids: Tensor) -> Tensor:
        """What `inputs_embeds` would be, with the model's own scaling.

        Args:
            ids: Token ids, in any shape.
        """
        return embed(of_language_model(self._runner), ids, self._output_device)

    def unembed(self, hidden: Tensor, norm: bool = True) -> Tensor:
        """The logits of a hidden state, with any scale or soft-cap that follows the head.

        Args:
            hidden: `[..., hidden]`, on any device.
            norm: Apply the final norm first.
        """
        if self._runner.local_stages[-1] != len(self._runner.devices) - 1:
            raise RuntimeError("the head is on another rank: call `unembed` on the last stage's rank only.")
        return unembed(of_language_model(self._runner), hidden, norm, self._output_device)

    def device_of(self, name: str) -> torch.device:
        """The device of some modules.

        Args:
            name: A pattern, as for `capture`. All that match must be on one device.
        """
        runner = self._runner
        stages = [runner.stage_of(each) for each in matching_modules(runner.model, name)]
        devices = {None if stage is None else runner.devices[stage] for stage in stages}
        device = devices.pop()
        if devices or device is None:
            raise ValueError(f"{name!r} is not on one device: name one block, or a module inside one.")
        return device

    def replicate(self, tensor: Tensor) -> Replicas:
        """A tensor's copies, indexed by device, for functions that run on the stages.

        Args:
            tensor: What to copy. Its gradient is gathered and sent once.
        """
        if tensor.requires_grad and not self._runner.is_nested:  # Then every rank gets here, and in the same order.
            self._runner.group.note_replicated(tensor)
        return Replicas(tensor, self._runner.devices)

    def profile(self) -> AbstractContextManager[Profile]:
        """Record when each stage works, for the calls in the `with` block."""
        return _listed(self._runner.profiles, Profile(self._runner.devices))

    def memory_stats(self) -> dict[str, dict[str, int]]:
        """`current_bytes` and `peak_bytes` by device. For the CPU they are the whole process's."""
        return {str(device): _memory_of(device) for device in self._runner.devices}


@contextmanager
def _opened(runner: AnyRunner, observer: _Observer) -> Iterator[_Observer]:
    with runner.controls.opened(observer, observer.modules(runner.model).values()):
        yield observer


@contextmanager
def _listed(profiles: list[Profile], profile: Profile) -> Iterator[Profile]:
    profiles.append(profile)
    try:
        yield profile
    finally:
        profiles.remove(profile)


def _where(runner: AnyRunner, where: object) -> np.ndarray | None:
    if where is not None and not isinstance(runner, LanguageRunner):
        raise TypeError("`where` selects a language model's tokens, and these stages are hand-built: select in `fn`.")
    return read_where(where)


def _watchable(runner: AnyRunner, patterns: str | Iterable[str], inputs: bool = False) -> list[Site]:
    assembly = runner.current() if isinstance(runner, LanguageRunner) else None
    towers = [] if assembly is None else [assembly.prefix + name for name in assembly.anatomy.towers]
    sites = [Site(name, inputs) for name in matching_modules(runner.model, patterns, last_resort=towers)]
    if not sites:
        raise ValueError('name at least one module, by a pattern such as "mlp" or "layers.5".')
    for site in sites:
        if assembly is not None and assembly.own_site(site) not in assembly.probes.structure.token_shaped:
            raise ValueError(not_by_token(site))
    return sites


def _memory_of(device: torch.device) -> dict[str, int]:
    if device.type != "cpu":
        current, peak = torch.accelerator.memory_allocated(device), torch.accelerator.max_memory_allocated(device)
        return {"current_bytes": current, "peak_bytes": peak}
    import resource  # Not on Windows.

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    pages = Path("/proc/self/statm")
    current = int(pages.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if pages.exists() else peak
    return {"current_bytes": current, "peak_bytes": max(peak, current)}
