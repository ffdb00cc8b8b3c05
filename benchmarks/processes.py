"""Contenders that need processes of their own. They idle between turns, so that others can be timed meanwhile."""

import multiprocessing
import os
import tempfile
from functools import partial

import torch
import torch.distributed as dist
import transformers


def _serve(rank, world, store, pipe, build, args):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if world > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world)
    steps = build(*args)
    pipe.send(list(steps))
    while True:
        result = steps[pipe.recv()]()
        pipe.send(None if result is None else result.numpy())


class Processes:
    """Each process runs `build(*args)`, which returns steps by name. A step returns the first process's tensor."""

    def __init__(self, world, build, *args):
        context, self._folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(world):
            ours, theirs = context.Pipe()
            arguments = (rank, world, f"{self._folder.name}/store", theirs, build, args)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        names = [pipe.recv() for pipe in self._pipes]
        self.steps = {name: partial(self._run, name) for name in names[0]}

    def _run(self, name):
        for pipe in self._pipes:
            pipe.send(name)
        results = [pipe.recv() for pipe in self._pipes]
        return None if results[0] is None else torch.from_numpy(results[0])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()
