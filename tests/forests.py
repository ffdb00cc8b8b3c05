"""Batches whose rows have starts in common, and the count of their distinct tokens."""

from unittest import mock

import pytest
import torch

from shardpipe.engine.language_model import LanguageRunner
from tests.tiny_models import VOCAB


def grown_rows(rng, levels, vocab=VOCAB):
    """`levels` is a list of (branches, tokens), each a number or a range to draw from. Rows come in any order."""

    def draw(value):
        return value if isinstance(value, int) else rng.choice(value)

    rows = [[]]
    for branches, tokens in levels:
        rows = [
            row + [rng.randrange(3, vocab) for _ in range(draw(tokens))] for row in rows for _ in range(draw(branches))
        ]
    rng.shuffle(rows)
    return rows


def comb(rng, depth, step=1):
    """Each row goes on `step` tokens further along one text than the row before, and then has three of its own."""
    text = [rng.randrange(3, VOCAB // 2) for _ in range(depth * step)]
    return [text[: (i + 1) * step] + [rng.randrange(VOCAB // 2, VOCAB) for _ in range(3)] for i in range(depth)]


def padded(rng, rows, extra_pads=0, side=None):
    """Without `side`, each row has some of its padding on the left and some on the right."""
    width = max(map(len, rows)) + extra_pads
    ids, mask = torch.ones(len(rows), width, dtype=torch.long), torch.zeros(len(rows), width, dtype=torch.long)
    for i, row in enumerate(rows):
        start = {"right": 0, "left": width - len(row), None: rng.randint(0, width - len(row))}[side]
        ids[i, start : start + len(row)], mask[i, start : start + len(row)] = torch.tensor(row), 1
    return {"input_ids": ids, "attention_mask": mask}


def distinct_tokens(rows, prompt_length=0, prompt_at=None):
    """Counted by brute force: the number of different starts that the rows have."""
    places = [0] * len(rows) if prompt_at is None else prompt_at
    spliced = [(*row[:at], *range(-prompt_length, 0), *row[at:]) for row, at in zip(rows, places, strict=True)]
    return len({row[:stop] for row in spliced for stop in range(1, len(row) + 1)})


def count_tokens(sharded):
    """The shapes of the last stage's inputs. A hook on a stage, unlike one inside it, turns no fast path off."""
    shapes = []
    sharded.stages[-1].register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape[:2])))
    return shapes


def total(shapes):
    """The tokens in `shapes`, which is then emptied."""
    tokens = sum(lines * width for lines, width in shapes)
    shapes.clear()
    return tokens


def layout_of(sharded, **arguments):
    """The layout that `forward_backward` chooses. Nothing is computed."""
    with (
        mock.patch.object(LanguageRunner, "pipelined_job", side_effect=InterruptedError) as job,
        pytest.raises(InterruptedError),
    ):
        sharded.forward_backward(**arguments)
    return job.call_args.args[3]
