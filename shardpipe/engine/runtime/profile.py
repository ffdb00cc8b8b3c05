"""When each stage worked, and how busy it was."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import torch

from shardpipe.engine.runtime.report import Report, count_tokens
from shardpipe.partition.layout.schedule import Action, Span

_Moment = float | torch.Event  # On an accelerator the host runs ahead, so the device's own clock is read, later.
_COLOURS = {"F": "#4c78a8", "B": "#f58518", "H": "#54a24b"}
_MEANINGS = {"F": "forward", "B": "backward", "H": "lent head"}


@dataclass
class _CallRecord:
    host_start: float
    origins: list[_Moment]
    spans: list[list[tuple[Action, _Moment, _Moment]]]
    host_stop: float = field(default=0.0)


class Profile:
    """Covers the pipelined calls made while it is open. The backward of `model(...)` is autograd's, and is not seen.

    Attributes:
        tokens_given: The calls' tokens, without padding and with a prompt counted for each row.
        tokens_computed: The tokens that each stage computed, with any padding.
    """

    tokens_given: int = 0
    tokens_computed: int = 0

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._calls: list[_CallRecord] = []
        # Calls that took the same path with the same declines are told of once, by the latest.
        self._reports: dict[tuple[str, ...], Report] = {}
        self._counts: Counter[tuple[str, ...]] = Counter()

    def add(self, report: Report) -> None:
        self.tokens_given += report.tokens_given
        self.tokens_computed += report.tokens_computed
        kind = report.path, *report.declines()
        self._reports[kind] = report
        self._counts[kind] += 1

    @contextmanager
    def call(self) -> Iterator[None]:
        origins = [self._now(stage) for stage in range(len(self._devices))]
        record = _CallRecord(time.perf_counter(), origins, [[] for _ in self._devices])
        self._calls.append(record)
        try:
            yield
        finally:
            record.host_stop = time.perf_counter()

    @contextmanager
    def span(self, stage: int, action: Action) -> Iterator[None]:
        start = self._now(stage)
        yield
        self._calls[-1].spans[stage].append((action, start, self._now(stage)))

    def _now(self, stage: int) -> _Moment:
        device = self._devices[stage]
        if device.type == "cpu":
            return time.perf_counter()
        if device.type == "cuda":  # Unlike the generic event, this one never gives the current device a context.
            timed = torch.cuda.Event(enable_timing=True)
            timed.record(torch.cuda.current_stream(device))
            return cast(torch.Event, timed)
        event = torch.Event(device, enable_timing=True)
        event.record(torch.accelerator.current_stream(device))
        return event

    def _laid_end_to_end(self) -> tuple[list[list[Span]], float]:
        timeline: list[list[Span]] = [[] for _ in self._devices]
        elapsed = 0.0
        for call in self._calls:
            for line, origin, spans in zip(timeline, call.origins, call.spans, strict=True):
                for action, start, stop in spans:
                    line.append(Span(action, elapsed + _between(origin, start), elapsed + _between(origin, stop)))
            elapsed = max(
                elapsed + call.host_stop - call.host_start, *(line[-1].stop if line else 0 for line in timeline)
            )
        return timeline, elapsed

    @property
    def timeline(self) -> list[list[Span]]:
        """Each stage's actions, in seconds. Time between calls is left out."""
        return self._laid_end_to_end()[0]

    @property
    def seconds(self) -> float:
        """The calls' time."""
        return self._laid_end_to_end()[1]

    @property
    def busy(self) -> list[float]:
        """The share of the calls' time in which each stage worked."""
        timeline, seconds = self._laid_end_to_end()
        return [_total(line, "FBH") / seconds if seconds else 0.0 for line in timeline]

    def __str__(self) -> str:
        lines = [
            f"{len(self._calls)} pipelined call{'' if len(self._calls) == 1 else 's'} in {self.seconds:.3f} s"
            + (f", {count_tokens(self.tokens_computed, self.tokens_given)}" if self.tokens_given else ""),
            "stage  device    busy   forward  backward",
        ]
        for stage, (device, busy, line) in enumerate(zip(self._devices, self.busy, self.timeline, strict=True)):
            lines.append(
                f"{stage:>5}  {device!s:<8} {busy:>5.0%} {_total(line, 'FH'):>7.3f} s {_total(line, 'B'):>7.3f} s"
            )
        for kind, report in self._reports.items():
            count = self._counts[kind]
            lines += ["", f"{'1 call' if count == 1 else f'The last of {count} such calls'}: {report}"]
        return "\n".join(lines)

    __repr__ = __str__

    def save(self, path: str | Path) -> None:
        """Write the timeline to a file.

        Args:
            path: `.json` is a trace for Perfetto; `.svg` and `.png` are pictures, and need matplotlib.
        """
        path = Path(path)
        if path.suffix.lower() == ".json":
            path.write_text(json.dumps({"traceEvents": list(self._trace_events())}))
        elif path.suffix.lower() in (".svg", ".png"):
            self._draw(path)
        else:
            raise ValueError(f"cannot save a profile as {path.name}: end the name with .json, .svg or .png.")

    def _labels(self) -> list[str]:
        return [f"stage {stage} ({device})" for stage, device in enumerate(self._devices)]

    def _trace_events(self) -> Iterator[dict[str, object]]:
        for stage, (label, line) in enumerate(zip(self._labels(), self.timeline, strict=True)):
            track = {"pid": 0, "tid": stage}
            yield {"ph": "M", "name": "thread_name", "args": {"name": label}, **track}
            for action, start, stop in line:
                yield {"ph": "X", "name": str(action), "ts": start * 1e6, "dur": (stop - start) * 1e6, **track}

    def _draw(self, path: Path) -> None:
        try:
            from matplotlib.figure import Figure
            from matplotlib.patches import Patch
        except ImportError as error:
            raise ImportError("a picture needs matplotlib: install it, or save the profile as .json.") from error
        timeline, seconds = self._laid_end_to_end()
        figure = Figure(figsize=(10, 1.2 + 0.5 * len(timeline)), layout="constrained")
        axes = figure.subplots()
        for stage, line in enumerate(timeline):
            bars = [(span.start, span.stop - span.start) for span in line]
            colours = [_COLOURS[span.action.kind] for span in line]
            axes.broken_barh(bars, (stage - 0.4, 0.8), facecolors=colours, edgecolor="white", linewidth=0.5)
            for action, start, stop in line:
                if stop - start > seconds / 40:
                    axes.text((start + stop) / 2, stage, str(action), ha="center", va="center", color="white", size=8)
        labels = [f"{label}\n{busy:.0%} busy" for label, busy in zip(self._labels(), self.busy, strict=True)]
        axes.set_yticks(range(len(timeline)), labels)
        axes.set(xlabel="seconds", xlim=(0, seconds or 1), ylim=(len(timeline) - 0.5, -0.5))
        kinds = {span.action.kind for line in timeline for span in line}
        handles = [Patch(color=_COLOURS[kind], label=meaning) for kind, meaning in _MEANINGS.items() if kind in kinds]
        figure.legend(handles=handles, loc="outside upper right", ncols=3, frameon=False)
        figure.savefig(path)


def _between(origin: _Moment, moment: _Moment) -> float:
    if isinstance(origin, float) and isinstance(moment, float):
        return moment - origin
    assert not isinstance(origin, float) and not isinstance(moment, float)
    moment.synchronize()
    return origin.elapsed_time(moment) / 1000


def _total(line: list[Span], kinds: str) -> float:
    return sum(span.stop - span.start for span in line if span.action.kind in kinds)
