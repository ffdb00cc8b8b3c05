"""The race check finds each kind of race, and every wait in the code that moves tensors is one that it needs."""

import ast
import inspect
from itertools import product
from types import ModuleType
from unittest import mock

import pytest
import torch

from shardpipe.engine.ranks import link
from shardpipe.engine.runtime import transfer
from tests import virtual
from tests.ranks.worst_nccl import World

pytestmark = pytest.mark.virtual

USES = {"read": torch.Tensor.sum, "write": torch.Tensor.zero_}
ORDERINGS = {
    "stream": lambda first, second: second.wait_stream(first),
    "event": lambda first, second: second.wait_event(first.record_event()),
    "host": lambda first, second: first.synchronize(),
    "device": lambda first, second: torch.accelerator.synchronize(0),
    "third stream": lambda first, second: [
        (third := torch.Stream("vgpu:1")).wait_stream(first),
        second.wait_stream(third),
    ],
}


def settled(device="vgpu:0"):
    x = torch.ones(8, device=device)
    torch.accelerator.synchronize(device)
    return x


def races_of(earlier, later, order=None):
    first, second = torch.Stream("vgpu:0"), torch.Stream("vgpu:0")
    too_early = first.record_event()
    with first:
        earlier()
    second.wait_event(too_early)
    if order is not None:
        order(first, second)
    with second:
        later()
    torch.accelerator.synchronize(0)
    return virtual.take_races()


@pytest.mark.parametrize("earlier", USES)
@pytest.mark.parametrize("later", USES)
def test_two_uses_race_unless_both_read_or_one_waits(earlier, later):
    x = settled()
    uses = (lambda: USES[earlier](x[:5]), lambda: USES[later](x[4:]))
    found = races_of(*uses)
    assert len(found) == ("write" in (earlier, later))
    assert all(race.startswith(later) and f"does not wait for the {earlier}" in race for race in found)
    for order in ORDERINGS.values():
        assert not races_of(*uses, order)
    assert not races_of(lambda: USES[earlier](x[:4]), lambda: USES[later](x[4:]))


def test_new_memory_may_still_be_in_use_on_its_own_stream():
    made = []
    (race,) = races_of(lambda: made.append(torch.empty(8, device="vgpu:0")), lambda: made[0].zero_())
    assert "allocation" in race


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait", "wait after the free"])
def test_a_free_races_with_another_stream_s_use(remedy):
    x, side = settled(), torch.Stream("vgpu:0")
    with side:
        x.sum()
    if remedy == "record_stream":
        x.record_stream(side)
    elif remedy == "wait":
        torch.accelerator.current_stream(0).wait_stream(side)
    del x
    if remedy == "wait after the free":
        torch.accelerator.current_stream(0).wait_stream(side)
    found = virtual.take_races()
    assert [race.startswith("reuse after a free") for race in found] == [True] * (
        remedy not in ("record_stream", "wait")
    )


def _is_wait(node):
    names = ("wait_event", "wait_stream", "record_stream", "synchronize")
    return isinstance(node, ast.Call) and getattr(node.func, "attr", None) in names


def waits_in(module):
    """The line of each wait and `record_stream`, and None, which stands for leaving all in."""
    calls = filter(_is_wait, ast.walk(ast.parse(inspect.getsource(module))))
    return [None, *(pytest.param(call.lineno, id=ast.unparse(call)[:70]) for call in calls)]


def without(module, line):
    """A copy of `module` that lacks the wait on that line."""

    class Removal(ast.NodeTransformer):
        def visit_Call(self, node):
            return ast.Constant(None) if _is_wait(node) and node.lineno == line else self.generic_visit(node)

    tree = ast.fix_missing_locations(Removal().visit(ast.parse(inspect.getsource(module))))
    mutant = ModuleType(module.__name__)
    exec(compile(tree, module.__file__, "exec"), vars(mutant))
    return mutant


def use_as_the_engine_does(route, source, target, mark_ready):
    x = torch.ones(8, device=source)
    route.copy(x).sum()
    x.zero_()  # As an optimizer would.

    x = torch.ones(8, device=source)
    moved = route.copy(x, mark_ready(source))
    del x
    moved.sum()
    del moved

    x, replica = torch.ones(8, device=source), torch.zeros(8, device=target)
    route.start(x, replica)
    route.finish()
    replica.sum()
    x.zero_()


@pytest.mark.parametrize("line", waits_in(transfer))
def test_each_wait_of_a_transfer_is_needed(line):
    module = without(transfer, line)
    for *names, through_host in (
        ("vgpu:0", "vgpu:1", False),
        ("vgpu:0", "vgpu:1", True),
        ("cpu", "vgpu:1", True),
        ("vgpu:0", "cpu", False),
    ):
        source, target = map(torch.device, names)
        route = module.Route(source, target)
        route.through_host = through_host
        use_as_the_engine_does(route, source, target, module.mark_ready)
    assert bool(virtual.take_races()) == (line is not None)


@pytest.mark.parametrize("line", waits_in(link))
def test_each_wait_of_a_link_between_ranks_is_needed(line):
    module, world = without(link, line), World(["vgpu:1", "vgpu:2"])
    module.dist = world.dist

    def exchange(communicator):
        own = module.RankLink(communicator, 1 - communicator.rank, 0)
        own.send((torch.full((8,), float(communicator.rank), device=communicator.device),))
        total = own.receive()[0].sum()
        own.end()
        own.close()
        return total

    totals = world.run(exchange)
    assert bool(virtual.take_races()) == (line is not None)
    assert [total.item() for total in totals] == [8, 0]


def test_ranks_exchange_tensors_while_their_devices_compute():
    world = World(["vgpu:1", "vgpu:2"])
    with mock.patch.object(link, "dist", world.dist), virtual.record() as log:
        ends = [link.RankLink(world.communicator(rank), 1 - rank, 0) for rank in range(2)]
        ends[0].send((torch.ones(8, device="vgpu:1"),))
        for step, each in product((link.RankLink.end, link.RankLink.close), ends):
            step(each)
    (copy,) = log.of("copy")
    assert copy.stream and copy.source_stream
    assert not log.of("wait", stream=0) and not log.of("wait", source="vgpu:2", source_stream=0)
