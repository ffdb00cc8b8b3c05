"""Real processes with gloo on loopback, kept for a whole test module: importing transformers takes seconds."""

import gc
import multiprocessing
import os
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

LIMIT_SECONDS = 60  # A rank that has not answered by then hangs.
PRELOADED = ["tests.ranks.model_scenarios", "peft", "bitsandbytes", "torchao.quantization"]  # Or each rank would.


def _serve(rank, world, store, pipe, seconds):
    gc.freeze()  # A pass of the collector over the server's objects would copy all their pages.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    timeout = seconds and timedelta(seconds=seconds)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world, timeout=timeout)
    pipe.send(None)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((function(*args), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))


class Ranks:
    def __init__(self, world, folder, timeout_seconds=None):
        # Forked from a server that has imported the engine, and that has no threads, unlike this process.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self._pipes, self._processes = [], []
        for rank in range(world):
            ours, theirs = context.Pipe()
            arguments = (rank, world, folder / "store", theirs, timeout_seconds)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        for pipe in self._pipes:
            pipe.recv()

    def run(self, function, *args):
        """Each rank's result, or None for one that died. An error on any rank fails the test."""
        for pipe in self._pipes:
            pipe.send((function, args))
        answers, deadline = {}, time.monotonic() + LIMIT_SECONDS
        while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            assert ready, f"ranks {[self._pipes.index(pipe) for pipe in waiting]} hang; others gave {answers.values()}"
            for pipe in ready:
                try:
                    answers[pipe] = pipe.recv()
                except EOFError:
                    answers[pipe] = (None, None)
        errors = [error for _, error in answers.values() if error]
        assert not errors, "\n".join(errors)
        return [answers[pipe][0] for pipe in self._pipes]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()
