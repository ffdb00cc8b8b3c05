"""The CPU plays a GPU on which torch prefers cuDNN."""

import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from shardpipe.compat.attention import efficient_attention
from shardpipe.engine.runtime import block_wrapper
from shardpipe.kernels.masked_attention import off_cudnn
from tests.oracle import assert_close, make_batch, make_prompt, rows_alone, sharded_pair

ATTENTION = functional.scaled_dot_product_attention


class MaskedByTorchsChoice(TorchDispatchMode):
    """Counts the masked calls of the kernel that torch chooses on a CPU."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "attention_for_cpu" in str(func) and (kwargs or {}).get("attn_mask") is not None
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_steps_masked_attention_is_not_left_to_torchs_choice(monkeypatch, recompute, autocast):
    monkeypatch.setattr(block_wrapper, "prefers_cudnn", lambda _: True)
    sharded, unsplit = sharded_pair("llama", recompute=recompute)
    batch = make_batch() | {"prompt_embeds": (prompt := make_prompt(unsplit, 40))}
    (expected,) = torch.autograd.grad(rows_alone(unsplit, **batch).loss, prompt)
    sharded.to(torch.float32 if autocast else torch.bfloat16).score(**batch)
    with MaskedByTorchsChoice() as seen, torch.autocast("cpu", enabled=autocast):
        sharded.forward_backward(**batch)
        sharded(**batch).loss.backward()
    assert seen.count == 0 and torch.backends.cuda.cudnn_sdp_enabled()
    assert_close(prompt.grad / 2, expected, 5e-2)
    with MaskedByTorchsChoice() as seen:
        sharded.score(**batch)
    assert seen.count > 0


@pytest.mark.parametrize("is_boolean", [True, False])
def test_outputs_and_gradients_are_torchs(is_boolean):
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, size, 16).half().requires_grad_() for heads, size in ((4, 5), (2, 9), (2, 9))]
    mask = torch.rand(2, 1, 5, 9) < 0.7 if is_boolean else torch.randn(2, 1, 5, 9).half()
    mask[0, 0, 0] = 0  # As a boolean, it leaves that query no key.
    options = {"attn_mask": mask, "scale": 0.3, "enable_gqa": True}
    outputs = off_cudnn(ATTENTION, *inputs, **options), ATTENTION(*inputs, **options)
    for pair in zip(*((x, *torch.autograd.grad(x.square().sum(), inputs)) for x in outputs), strict=True):
        assert_close(*pair, 5e-3)


@pytest.mark.parametrize("keys", [1, 64, 127, 4097])
def test_the_efficient_kernel_gets_an_aligned_bias_for_each_head(keys):
    query, key = (torch.empty(2, 4, size, 16, device="meta", requires_grad=True) for size in (5, keys))
    output = efficient_attention(query, key, key, torch.empty(1, 1, 5, keys, device="meta"), 0.0, None)
    bias = output.grad_fn._saved_attn_bias
    assert output.shape == query.shape and bias.shape == (2, 4, 5, keys)
    assert bias.stride(-1) == 1 and not any(stride % 8 for stride in bias.stride()[:-1])


def test_a_callers_own_mode_still_sees_the_attention():
    class Silenced(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * 0 if func is ATTENTION else result

    x = torch.ones(1, 1, 4, 4, dtype=torch.bfloat16)
    with torch.device("cpu"), Silenced():
        assert not off_cudnn(ATTENTION, x, x, x, x).any()
    assert off_cudnn(ATTENTION, x, x, x, x).all()


def test_a_compiled_block_stays_off_torchs_choice():
    x = torch.ones(1, 1, 4, 4, dtype=torch.bfloat16, requires_grad=True)
    block = torch.compile(lambda x, mask: ATTENTION(x, x, x, mask) * 2, backend="eager")
    output = off_cudnn(block, x, x.detach())
    assert (output == 2).all() and "Attention" not in output.grad_fn.next_functions[0][0].name()


def test_eager_attention_pays_for_no_mode(monkeypatch):
    monkeypatch.setattr(block_wrapper, "prefers_cudnn", lambda _: True)
    monkeypatch.setattr(block_wrapper, "off_cudnn", None)
    sharded_pair("llama", config={"attn_implementation": "eager"})[0].forward_backward(**make_batch())
