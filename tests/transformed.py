"""Function transforms of a model's loss and logits, as functions of its prompt."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from shardpipe import SlowPathWarning
from tests.oracle import assert_close, make_batch, make_prompt, rows_alone


def _dual(function, prompt):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(prompt, prompt.cos()))).tangent


TRANSFORMS = {
    "grad": lambda function, prompt: func.grad(lambda p: function(p).sum())(prompt),
    "jacrev": lambda function, prompt: func.jacrev(function)(prompt),
    "jvp": lambda function, prompt: func.jvp(function, (prompt,), (prompt.cos(),))[1],
    "vmap": lambda function, prompt: func.vmap(function)(torch.stack([prompt, -prompt])),
    "vmap of grad": lambda function, prompt: func.vmap(func.grad(lambda p: function(p)[0]))(torch.stack([prompt] * 2)),
    "forward AD": _dual,
}


def assert_transform_matches(name, sharded, unsplit):
    batch, prompt = make_batch((5, 3), "left"), make_prompt(unsplit).detach()

    def results(out):
        return torch.cat([out.loss[None], out.logits[:, -1, 3]]).cpu()

    expected = TRANSFORMS[name](lambda p: results(rows_alone(unsplit, **batch, prompt_embeds=p)), prompt)
    with pytest.warns(SlowPathWarning) as caught:
        actual = TRANSFORMS[name](lambda p: results(sharded(**batch, prompt_embeds=p)), prompt)
    assert any("only in the caller's thread" in str(warning.message) for warning in caught)
    assert_close(actual, expected)
