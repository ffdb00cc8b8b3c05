"""`torch.distributed` for ranks that are threads, with the worst that CUDA and NCCL allow.

- A send and a receive end only together, and `wait` holds up the host until then.
- On a device's group each is a kernel, which runs from its launch until it ends.
- Compute may have to load a kernel. It then waits for all of its rank's running kernels, and meanwhile no thread of
  that rank can launch one.
"""

import threading
from collections import Counter, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import torch

from shardpipe.engine.ranks.communicator import Way
from shardpipe.engine.runtime.transfer import _current
from tests.meddling import PATIENCE


class DeadlockError(Exception):
    pass


class World:
    """If only `threads` threads use it, a deadlock is seen at once. Otherwise it is seen when patience ends."""

    def __init__(self, devices, threads=None):
        self.devices, self._threads = [torch.device(device) for device in devices], threads
        self.early_sends = 0  # Kernels that were launched before their receive.
        self._lock, self._blocked, self._is_stuck = threading.RLock(), {}, False
        self._posted = defaultdict(deque)
        self._kernels, self._is_loading = Counter(), defaultdict(bool)
        self.dist = SimpleNamespace(
            isend=lambda x, peer, group, tag=0: self._post("send", x, group, group.rank, peer, tag),
            irecv=lambda x, peer, group, tag=0: self._post("receive", x, group, peer, group.rank, tag),
            send=lambda *args: self.dist.isend(*args).wait(),
            recv=lambda *args: self.dist.irecv(*args).wait(),
        )

    def communicator(self, rank):
        device = self.devices[rank]

        def stream():
            return None if device.type == "cpu" else torch.Stream(device)

        class Ways(dict):
            def __missing__(self, way):
                return self.setdefault(way, Way(SimpleNamespace(rank=rank, way=way, stream=stream()), stream()))

        control = SimpleNamespace(rank=rank, way=None, stream=None)
        timeout = timedelta(seconds=PATIENCE)
        return SimpleNamespace(rank=rank, device=device, control=control, ways=Ways(), timeout=timeout)

    def run(self, program):
        """`program(team)` on each rank."""

        def work(rank):
            try:
                return program(self.communicator(rank))
            finally:
                with self._lock:
                    self._threads = self._threads and self._threads - 1
                    self._wake()

        with ThreadPoolExecutor(len(self.devices)) as pool:
            return list(pool.map(work, range(len(self.devices))))

    def compute(self, rank):
        with self._lock:
            self._is_loading[rank] = True
        self._when(lambda: not self._kernels[rank], lambda: self._is_loading.pop(rank))

    def _post(self, kind, x, group, sender, receiver, tag):
        is_kernel = group.way is not None
        work = SimpleNamespace(kind=kind, x=x, group=group, is_done=False)

        def launch():
            queue = self._posted[group.way, sender, receiver, 0 if is_kernel else tag]  # NCCL has no tags.
            self._kernels[group.rank] += is_kernel
            if queue and queue[0].kind != kind:
                self._deliver(*sorted((work, queue.popleft()), key=lambda each: each.kind != "send"))
            else:
                self.early_sends += is_kernel and kind == "send"
                queue.append(work)

        def wait(_timeout=None):
            self._when(lambda: work.is_done)
            if group.stream is not None:
                torch.accelerator.current_stream(group.stream.device).wait_stream(group.stream)

        if group.stream is not None:  # As in torch, each group has a stream that follows the current one.
            group.stream.wait_stream(torch.accelerator.current_stream(group.stream.device))
        self._when(lambda: not (is_kernel and self._is_loading[group.rank]), launch)
        return SimpleNamespace(wait=wait)

    def _deliver(self, send, receive):
        assert (send.x.shape, send.x.dtype) == (receive.x.shape, receive.x.dtype)
        with _current(send.group.stream, receive.group.stream):
            receive.x.copy_(send.x)
        for work in (send, receive):
            work.is_done, work.x = True, None
            self._kernels[work.group.rank] -= work.group.way is not None

    def _when(self, condition, action=lambda: None):
        """Block until `condition()`, and then run `action` before anything else happens."""
        with self._lock:
            if condition():
                action()
                self._wake()
                return
            released = threading.Lock()  # Several times faster than an Event.
            released.acquire()
            self._blocked[released] = condition, action
            self._wake()
        if not released.acquire(timeout=PATIENCE) or self._is_stuck:
            self._is_stuck = True
            raise DeadlockError

    def _wake(self):
        while released := next((each for each, (condition, _) in self._blocked.items() if condition()), None):
            self._blocked.pop(released)[1]()
            released.release()
        self._is_stuck |= bool(self._blocked) and len(self._blocked) == self._threads
        while self._is_stuck and self._blocked:
            self._blocked.popitem()[0].release()
