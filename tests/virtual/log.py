"""A record of what the virtual devices are asked to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Record:
    """One entry. `device` and `stream` say where it happened; stream 0 is a device's default stream.

    op             `name` is the aten op. Views are not logged.
    allocation     `nbytes` of device memory.
    copy           `nbytes` arrive from `source`, another device or "cpu", whose current stream is `source_stream`.
    wait           the stream waits for an event recorded on `source_stream` of `source`.
    record_stream  a tensor of `nbytes` is marked as in use by the stream.
    host_sync      the host waits. `name` is "copy" (to the host), "event", "stream", "device", or an aten op.
    """

    kind: str
    thread: int  # as threading.get_ident()
    device: str
    stream: int  # as torch.Stream.stream_id
    name: str
    source: str | None
    source_stream: int | None
    nbytes: int
    non_blocking: bool


class Log(list[Record]):
    def of(self, kind: str, **fields) -> list[Record]:
        """The records of one kind that have these values: `log.of("copy", source="vgpu:0")`."""
        if kind not in ("op", "allocation", "copy", "wait", "record_stream", "host_sync"):
            raise ValueError(f"no record is of kind {kind!r}: see Record for the kinds.")
        found = [record for record in self if record.kind == kind]
        return [record for record in found if all(getattr(record, key) == value for key, value in fields.items())]

    @property
    def devices(self) -> set[str]:
        """Every device that saw anything."""
        return {device for record in self for device in (record.device, record.source) if device}


@contextmanager
def record() -> Iterator[Log]:
    """Log every thread's use of the devices. The log is filled when the block ends."""
    log = Log()
    torch.ops.vgpu.start_log()
    try:
        yield log
    finally:
        log.extend(_parse(line) for line in torch.ops.vgpu.stop_log().splitlines())


def _parse(line: str) -> Record:
    kind, thread, device, stream, name, source, source_stream, nbytes, non_blocking = line.split("\t")
    origin = (source, int(source_stream)) if source else (None, None)
    return Record(kind, int(thread), device, int(stream), name, *origin, int(nbytes), non_blocking == "1")
