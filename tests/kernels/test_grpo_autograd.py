import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rlsweep import fused_grpo_loss
from tests.oracle import assert_close, error, make_inputs, run, true_logps, true_loss, truth


@pytest.fixture
def inputs(route):
    return make_inputs([5, 8], dtype=route.dtype, device=route.device)


def with_leaves(inputs, *names):
    return inputs | {name: inputs[name].clone().requires_grad_() for name in names}


@pytest.mark.parametrize("factor", [0.25, -3.0])
def test_upstream_gradient_scales_both(route, inputs, factor):
    found = run(lambda given: factor * fused_grpo_loss(**given).loss, inputs)
    assert_close(found, [factor * part for part in truth(inputs)], route.tolerance)


def test_backward_twice_accumulates(route, inputs):
    given = with_leaves(inputs, "hidden", "weight")
    loss = fused_grpo_loss(**given).loss
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    expected = [3 * gradient for gradient in truth(inputs)[1:]]
    assert_close([given["hidden"].grad, given["weight"].grad], expected, route.tolerance)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize(("name", "index"), [("hidden", 1), ("weight", 2)])
def test_one_frozen_input(route, inputs, name, index):
    given = with_leaves(inputs, name)
    fused_grpo_loss(**given).loss.backward()
    assert error(given[name].grad, truth(inputs)[index]) < route.tolerance


def test_gradients_are_adopted_without_a_copy(route, inputs):
    given, made = with_leaves(inputs, "weight"), []
    loss = fused_grpo_loss(**given).loss
    loss.grad_fn.register_hook(lambda gradients, _: made.append(gradients[1].data_ptr()))
    loss.backward()
    assert made == [given["weight"].grad.data_ptr()]


def test_no_grad(route, inputs):
    with torch.no_grad():
        out = fused_grpo_loss(**with_leaves(inputs, "hidden", "weight"))
    assert not out.loss.requires_grad
    assert error(out.loss, truth(inputs)[0]) < route.tolerance


@pytest.mark.parametrize("share", [0.0, 1.0])
def test_logps_are_differentiable(route, inputs, share):
    def ours(given):
        out = fused_grpo_loss(**given)
        return out.logps.mean() + out.loss if share else out.logps.mean()

    def exact(given):
        return (true_logps(given) * given["mask"]).mean() + share * true_loss(**given)

    assert_close(run(ours, inputs), run(exact, inputs, torch.float64), route.tolerance)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(route, inputs, reentrant):
    def loss_of(hidden, weight):
        return fused_grpo_loss(**inputs | {"hidden": hidden, "weight": weight}).loss

    found = run(
        lambda given: checkpoint(
            loss_of, given["hidden"], given["weight"], use_reentrant=reentrant
        ),
        inputs,
    )
    assert_close(found, truth(inputs), route.tolerance)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast_returns_gradients_in_the_leaves_type(device):
    inputs = make_inputs([5, 8], device=device)

    def loss_of(given):
        with torch.autocast(device, torch.bfloat16):
            return fused_grpo_loss(**given).loss

    found = run(loss_of, inputs)
    assert found[2].dtype == torch.float32
    assert_close(found, truth(inputs), 3e-2)


def test_inside_torch_compile():
    inputs = make_inputs([5, 8])
    step = torch.compile(lambda given: 1 * fused_grpo_loss(**given).loss, backend="aot_eager")
    assert_close(run(step, inputs), truth(inputs), 1e-4)


def test_inputs_are_left_alone(inputs):
    before = {name: tensor.clone() for name, tensor in inputs.items()}
    run(lambda given: fused_grpo_loss(**given, beta=0.1).loss, inputs)
    assert all(torch.equal(inputs[name], before[name]) for name in inputs)


def test_weight_changed_before_backward_is_refused(inputs):
    given = with_leaves(inputs, "weight")
    loss = fused_grpo_loss(**given).loss
    with torch.no_grad():
        given["weight"].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss_type": "ppo"}, "loss_type"),
        ({"importance_level": "row"}, "importance_level"),
        ({"temperature": 0}, "temperature"),
        ({"epsilon_low": -0.1}, "epsilon_low"),
        ({"beta": 0.1, "ref_logps": None}, "needs ref_logps"),
        ({"advantages": torch.ones(2, 1)}, r"advantages must be \[2\]"),
        ({"logit_scale": -1}, "logit_scale must be above zero"),
        ({"softcap": 0}, "softcap must be above zero"),
        ({"tma": "no"}, "tma must be True or False"),
        ({"bias": torch.ones(299)}, r"bias must be \[300\]"),
        ({"bias": torch.ones(300).long()}, "bias must be bf16"),
        ({"weight": torch.ones(300, 31)}, r"weight \[V, H\]"),
        ({"weight": torch.ones(300, 32).bfloat16()}, "must both be"),
        ({"token_ids": torch.ones(2, 8)}, "token_ids must be int"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        fused_grpo_loss(**make_inputs([5, 8]) | change)


@pytest.mark.parametrize("token", [-1, 300])
def test_counted_token_outside_the_vocabulary(token):
    inputs = make_inputs([5, 8])
    inputs["token_ids"][1, 2] = token
    with pytest.raises(IndexError):
        fused_grpo_loss(**inputs)
