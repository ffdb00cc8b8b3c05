"""A link between the stages of two ranks.

    sending stage    header ------>  waits                     ----> sends the tensor, and goes on
    listener                  allocates, posts the receive, answers             ----> inbox

An NCCL kernel runs until its peer's does, and CUDA may hold up a whole process until its running kernels end, as it
does to load a kernel on first use. So neither half of a transfer may depend on how far a stage has got: a send starts
only when its receive is posted, and a receive is posted only while its sender stands ready.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from queue import Empty, SimpleQueue
from threading import Thread

import torch
import torch.distributed as dist
from torch import Tensor

from shardpipe.engine.ranks.communicator import ENDS_TAG, NEIGHBOURS_TAG, Communicator, RankError
from shardpipe.engine.runtime.executor import Links, Message
from shardpipe.engine.runtime.transfer import mark_ready, use_stream
from shardpipe.engine.runtime.workers import Cancelled

_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
_END, _EMPTY, _NO_GRADIENT, _TENSOR = range(4)
_HEADER_LENGTH = 12  # Kind, how many parts follow, dtype, whether it needs a gradient, rank of the shape, shape.
_ANSWERS = 16  # Added to a link's tag: the sender reads these, while its own listener reads the headers.
_FOREVER = timedelta(days=365)  # A link may be idle for a whole call. Only a stage that waits for it times out.


class RankLink:
    """Both directions between this rank and a neighbour, for one call. Each part of a message has a header.

    Each direction has a thread and a side stream. Call `end` on all of a rank's links, and then `close`.
    """

    def __init__(self, communicator: Communicator, neighbour: int, tag: int) -> None:
        self._communicator, self._neighbour, self._tag = communicator, neighbour, tag
        self._out, self._in = (
            communicator.ways[communicator.rank, neighbour, tag],
            communicator.ways[neighbour, communicator.rank, tag],
        )
        self._inbox: SimpleQueue[tuple[Message, torch.Event | None] | None] = SimpleQueue()
        self._failure: Exception | None = None  # The listener's, until it has been raised.
        self._is_ended = False
        # A thread of its own, so that Ctrl-C cannot come between a header and its tensor.
        self._sender = ThreadPoolExecutor(1, "shardpipe-sender", use_stream, (self._out.stream,))
        self._listener = Thread(target=self._listen, name="shardpipe-listener", daemon=True)
        self._listener.start()

    def send(self, message: Message) -> None:
        """Waits for the neighbour's listener, but not for its stage."""
        if not message:
            self._sender.submit(self._send_header, _EMPTY).result()
        for i, part in enumerate(message, 1):
            if part is None:
                self._sender.submit(self._send_header, _NO_GRADIENT, len(message) - i).result()
                continue
            x = part.detach().contiguous()
            fields = [len(message) - i, _DTYPES.index(x.dtype), part.requires_grad, x.ndim, *x.shape]
            if not self._sender.submit(self._offer, fields, x, mark_ready(x.device)).result():
                raise Cancelled

    def receive(self) -> Message:
        try:
            item = self._inbox.get(timeout=self._communicator.timeout.total_seconds())
        except Empty:
            raise self._silence() from None
        if item is None:
            self._raise_failure()
            raise Cancelled
        message, arrived = item
        if arrived is not None:
            computing = torch.accelerator.current_stream(self._communicator.device)
            computing.wait_event(arrived)
            for x in (x for x in message if x is not None):
                x.record_stream(computing)
        return message

    def end(self) -> None:
        """A neighbour that still expects a message, or offers a tensor, then stops."""
        self._is_ended = True
        try:
            self._sender.submit(self._send_header, _END).result()
        finally:
            self._sender.shutdown()

    def close(self) -> None:
        """Wait for the neighbour's end, so that the next call starts with an empty link."""
        self._listener.join(self._communicator.timeout.total_seconds())
        while not self._inbox.empty():
            self._inbox.get()
        self._raise_failure()  # The stage may have been cancelled on another link before it got this far.
        if self._listener.is_alive():
            raise self._silence()

    def _send_header(self, *fields: int) -> None:
        header = torch.tensor([*fields, *[0] * (_HEADER_LENGTH - len(fields))], device="cpu")
        dist.send(header, self._neighbour, self._communicator.control, self._tag)

    def _offer(self, fields: list[int], x: Tensor, ready: torch.Event | None) -> bool:
        """Whether the neighbour took the tensor."""
        if self._out.stream is not None and ready is not None:
            self._out.stream.wait_event(ready)
            x.record_stream(self._out.stream)
        is_taken = torch.zeros(1, dtype=torch.bool, device="cpu")
        self._send_header(_TENSOR, *fields)
        dist.recv(is_taken, self._neighbour, self._communicator.control, self._tag + _ANSWERS)
        if is_taken:
            dist.send(x, self._neighbour, self._out.group)  # On a GPU only the side stream waits for it.
        return bool(is_taken)

    def _listen(self) -> None:
        try:
            use_stream(self._in.stream)
            parts: list[Tensor | None] = []
            while True:
                header = torch.empty(_HEADER_LENGTH, dtype=torch.long, device="cpu")
                _posted(dist.irecv(header, self._neighbour, self._communicator.control, self._tag)).wait(_FOREVER)
                kind, following, dtype, requires_grad, ndim, *shape = header.tolist()
                if kind == _END:
                    break
                if kind != _EMPTY:
                    parts.append(self._take(shape[:ndim], _DTYPES[dtype], requires_grad) if kind == _TENSOR else None)
                is_refused = kind == _TENSOR and parts[-1] is None
                if not following and not is_refused:
                    has_tensors = any(x is not None for x in parts)
                    self._inbox.put((tuple(parts), mark_ready(self._communicator.device) if has_tensors else None))
                    parts.clear()
        except Exception as error:
            self._failure = self._failure or error
        self._inbox.put(None)

    def _take(self, shape: list[int], dtype: torch.dtype, requires_grad: int) -> Tensor | None:
        """A tensor that there is no room for is refused, so nothing is left half sent."""
        communicator, work = self._communicator, None
        if not self._is_ended:
            try:
                x = torch.empty(shape, dtype=dtype, device=communicator.device)
                work = dist.irecv(x, self._neighbour, self._in.group)
            except Exception as error:
                self._failure = error
                self._inbox.put(None)
        dist.send(
            torch.tensor([work is not None], device="cpu"), self._neighbour, communicator.control, self._tag + _ANSWERS
        )
        if work is None:
            return None
        work.wait()
        return x.requires_grad_(bool(requires_grad))

    def _raise_failure(self) -> None:
        try:
            if self._failure is not None:
                raise self._failure
        finally:
            self._failure = None  # Kept, it would hold the stage's tensors in a cycle.

    def _silence(self) -> RankError:
        return RankError(
            f"rank {self._neighbour} sent nothing for {self._communicator.timeout}: see its output, or give "
            "`init_process_group` a longer `timeout`."
        )


def _posted(work: dist.Work | None) -> dist.Work:
    assert work is not None  # Only a rank outside the group gets none.
    return work


@contextmanager
def rank_links(communicator: Communicator) -> Iterator[Links]:
    """This rank's links for one call."""
    stage, last = communicator.stage, communicator.stages - 1
    before = RankLink(communicator, communicator.pipeline[stage - 1], NEIGHBOURS_TAG) if stage > 0 else None
    after = RankLink(communicator, communicator.pipeline[stage + 1], NEIGHBOURS_TAG) if stage < last else None
    other_end = (
        RankLink(communicator, communicator.pipeline[last - stage], ENDS_TAG) if last and stage in (0, last) else None
    )
    with ExitStack() as stack:  # Run last to first, and all, even if a neighbour is gone and one of them raises.
        for step in (RankLink.close, RankLink.end):
            for link in filter(None, (before, after, other_end)):
                stack.callback(step, link)
        yield Links(before, after, after, before, other_end, other_end)
