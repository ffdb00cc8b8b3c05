"""What one forward of a stage computes, and a call's list of those."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MOST_HALF_PRECISION_TERMS = 16  # The gradients of more micro-batches than this are summed in fp32.


class MicroBatch(NamedTuple):
    """Positions `start` to `stop` of some leaves of the tree. A leaf ends earlier if it is shorter.

    It has one of three forms:

    - *stacked*: a line for each leaf, padded on the right;
    - a *shared prefix*: one line, which all its leaves have in common;
    - a *pack*: one line that holds each leaf from its fork on, with a mask that lets a token see only its ancestors.
    """

    leaves: Sequence[int]  # In the tree's order, unless it is stacked.
    start: int
    stop: int
    shape: tuple[int, int]  # [lines, slots in each]
    forks: tuple[int, ...] = ()  # In a pack: the first position that each leaf has for itself.
    reads: tuple[int, ...] = ()  # The micro-batches that hold the positions before `start`, in order.
    is_read: bool = False
    held_until: int = 0  # The last micro-batch that needs this one's results, which thus runs before its backward.
    late_head: bool = False  # The head runs just before this micro-batch's backward, not in its forward.
    lent_head: bool = False  # The head runs on the first stage, while the last gets on with other micro-batches.

    @property
    def is_pack(self) -> bool:
        return bool(self.forks)

    @property
    def is_shared_prefix(self) -> bool:
        return self.shape[0] < len(self.leaves) and not self.forks

    @property
    def slots(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def keys(self) -> int:
        """In each line's attention: its own slots, and those that it reads."""
        return self.start + self.shape[1]


@dataclass(frozen=True)
class Layout:
    micro_batches: tuple[MicroBatch, ...]  # In forward order.
    lookahead: int = 0  # Forwards that stages before the last run beyond 1F1B's, trading memory for idle time.
    recompute: bool = False  # Even if the user did not ask for it, because the call would not fit otherwise.
    is_host_bound: bool = False  # The micro-batches are so small that Python's time, not the devices', is the limit.
    parks: bool = False  # Recomputed blocks' inputs wait on the host.
    wave: int = 0  # How many micro-batches pass an offloaded block each time that it is loaded. 0 stands for all.

    @property
    def waves(self) -> int:
        return -(-len(self.micro_batches) // self.wave) if self.wave else 1

    @property
    def slots(self) -> int:
        """The tokens that it computes, with their padding."""
        return sum(each.slots for each in self.micro_batches)

    def __str__(self) -> str:
        micro_batches = self.micro_batches
        largest = max(micro_batches, key=lambda each: each.slots).shape
        shared_prefixes = sum(each.is_shared_prefix for each in micro_batches)
        counts = {
            f"shared start{'s' * (shared_prefixes > 1)}": shared_prefixes,
            "packed": sum(each.is_pack for each in micro_batches),
            "followed by a later chunk": sum(each.is_read and not each.is_shared_prefix for each in micro_batches),
            "with a lent head": sum(each.lent_head for each in micro_batches),
        }
        count = len(micro_batches)
        parts = [f"{count} micro-batch{'es' * (count > 1)} of up to {largest[0]} x {largest[1]}"]
        parts += [f"{count} {kind}" for kind, count in counts.items() if count]
        notes = ["recomputed to fit the budget"] * self.recompute + ["limited by the host"] * self.is_host_bound
        notes += ["blocks' inputs parked on the host"] * self.parks + [f"{self.waves} waves"] * (self.waves > 1)
        return ", ".join(parts + notes)
