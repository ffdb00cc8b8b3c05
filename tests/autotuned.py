"""Two threads in one of Triton's autotuners, in the order that breaks it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import triton
from triton.runtime.autotuner import Autotuner


class Tuning:
    """`kernel` has the arguments `x`, `size` and `BLOCK`. Its first tuning stops midway, until another launch ends."""

    def __init__(self, kernel):
        self._has_begun, self._other_has_ended = threading.Event(), threading.Event()
        configs = [triton.Config({"BLOCK": size}) for size in (32, 64)]
        self.tuner = Autotuner(kernel, ["x", "size", "BLOCK"], configs, ["size"], None, ["x"], do_bench=self._bench)

    def _bench(self, launch, quantiles):
        launch()
        if not self._has_begun.is_set():
            self._has_begun.set()
            self._other_has_ended.wait(5)  # fla's own lock on autotuners keeps the other launch out.
        return [1.0] * len(quantiles)

    def collide(self, first, second):
        with ThreadPoolExecutor(1) as pool:
            tuning = pool.submit(first)
            self._has_begun.wait(60)
            try:
                second()
            finally:
                self._other_has_ended.set()
            tuning.result()


class AddOneOnHost:
    """Stands for a kernel where there is no GPU."""

    @staticmethod
    def fn():
        pass

    def run(self, x, size, **_):
        x[:size] += 1
