import pytest

from tests.adapted import ORDERS, WEIGHT_KINDS, adapted_pair, assert_trains_and_saves
from tests.generating import WITH_LOGITS, assert_same_generation, left_padded
from tests.oracle import assert_close, assert_same_gradients, make_batch, take_gradients


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", WEIGHT_KINDS)
def test_adapters_train_and_save_with_the_tied_head_on_another_device(tmp_path, devices, kind, order):
    assert_trains_and_saves(*adapted_pair(kind, order, [devices[2], devices[1]]), tmp_path)


@pytest.mark.parametrize("order", ORDERS)
def test_a_prompt_tuning_model_trains_and_generates(devices, order):
    sharded, unsplit = adapted_pair("prompt", order, [devices[2], devices[1]])
    batch, start = make_batch((5, 5, 5)), left_padded((4, 4))
    loss = unsplit(**batch).loss
    loss.backward()
    assert_close(sharded.forward_backward(**batch).loss, loss)
    assert_same_gradients(take_gradients(sharded), take_gradients(unsplit))
    assert_same_generation(sharded.generate(**start, **WITH_LOGITS), unsplit.generate(**start, **WITH_LOGITS))
