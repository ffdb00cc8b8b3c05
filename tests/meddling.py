"""Ways to break into a running call, at a chosen stage and micro-batch, without a clock."""

import gc
import itertools
import signal
import threading
from contextlib import contextmanager

PATIENCE = 20  # Seconds that a test waits for what should happen at once.


@contextmanager
def at(stage, kind, nth, action):
    """Call `action()` in the `nth` forward ("F") or backward ("B") of `stage`. Yields the kinds of all that began."""
    counter, begun = itertools.count(), []

    def begin(now):
        begun.append(now)
        if now == kind and next(counter) == nth:
            action()

    def hook(_module, _args, output):
        begin("F")
        if output.requires_grad:
            output.register_hook(lambda _: begin("B"))

    with stage.register_forward_hook(hook):
        yield begun


def fail():
    raise ZeroDivisionError("planted")


@contextmanager
def ctrl_c():
    """Yields a function that sends a real SIGINT, and returns once the main thread has had it.

    The signal goes to the sender's thread, so it wakes nobody: the worst case of a key pressed at any moment.
    """
    has_arrived = threading.Event()

    def handler(*arguments):
        has_arrived.set()
        signal.default_int_handler(*arguments)

    def press():
        signal.raise_signal(signal.SIGINT)
        assert has_arrived.wait(PATIENCE)

    earlier = signal.signal(signal.SIGINT, handler)
    try:
        yield press
    finally:
        signal.signal(signal.SIGINT, earlier)


@contextmanager
def unchanged_gradients(*leaves):
    before = [(leaf.grad, None if leaf.grad is None else leaf.grad.clone()) for leaf in leaves]
    yield
    for leaf, (grad, values) in zip(leaves, before, strict=True):
        assert leaf.grad is grad
        assert grad is None or grad.equal(values)


def raises(error_type, call, *arguments, **keywords):
    """Whether it does. `pytest.raises` would keep the error, and all that it refers to, in a cycle."""
    try:
        call(*arguments, **keywords)
    except error_type:
        return True
    return False


@contextmanager
def no_cycle_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def stage_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("shardpipe-stage")}
