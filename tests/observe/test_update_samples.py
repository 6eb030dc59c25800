import copy
import itertools

import optimi
import pytest
import torch

from precision_hooks.errors import CannotCheck
from precision_hooks.observe.model.tensors import LiveTensor
from precision_hooks.observe.optimizer.schedule import next_sampled_step
from precision_hooks.observe.optimizer.simulator import OptimizerSimulator
from precision_hooks.observe.optimizer.state import Block, sample_state
from precision_hooks.observe.optimizer.updates import pick, take
from tests.facts import tensor


def adafactor(params):
    from transformers import Adafactor

    return Adafactor(params, lr=1e-2, relative_step=False, scale_parameter=False)


@pytest.mark.parametrize("shape", [(3000,), (70, 130), (40, 50, 3, 3), ()])
@pytest.mark.parametrize(
    ("make", "tolerance"),
    [
        (lambda p: torch.optim.AdamW(p, amsgrad=True), 1e-3),
        (lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), 1e-3),
        (lambda p: optimi.AdamW(p, 1e-2), 1e-3),
        (lambda p: torch.optim.Adafactor(p), 0.3),
        (adafactor, 0.3),
    ],
    ids=["adamw", "momentum", "step in the group", "factored", "factored without the dimension"],
)
def test_a_block_with_its_state_repeats_the_real_step(make, tolerance, shape):
    weight = torch.nn.Parameter(torch.randn(shape))
    optimizer = make([weight])
    for _ in range(5):
        optimizer.step()
        weight.grad = torch.randn(shape)
    state = copy.deepcopy(optimizer.state_dict())
    simulator = OptimizerSimulator(optimizer, optimizer.param_groups[0], weight.device)
    sample = take(LiveTensor(tensor(), weight), optimizer, turn=3)
    (change,) = simulator.changes([sample.before], [sample.gradient], states=[sample.state])
    torch.testing.assert_close(optimizer.state_dict()["state"], state["state"], rtol=0, atol=0)
    optimizer.step()
    sample.read_result(weight)
    real = sample.after - sample.before
    assert change.numel() <= 9 * 1024 and (change - real).norm() < tolerance * real.norm()


def test_state_of_an_unknown_layout_cannot_be_sampled():
    with pytest.raises(CannotCheck, match="laid out unlike"):
        sample_state({"projected": torch.ones(5000)}, Block(torch.Size([100, 100]), 0))


def test_picked_tensors_stand_for_all_weights_and_take_turns():
    tensors = [LiveTensor(tensor(f"layer{at}", shape=(10,)), None) for at in range(100)]
    tensors.append(LiveTensor(tensor("embedding", shape=(5000,)), None))
    turns = [{held.fact.name: weights for held, weights in pick(tensors, 8, turn)} for turn in range(1, 40)]
    assert all(len(turn) == 8 and turn["embedding"] == 5000 for turn in turns)
    assert all(sum(turn.values()) == pytest.approx(6000) for turn in turns)
    assert len(set().union(*turns)) == 101


def test_sampled_steps_double_then_drift_against_the_checks_then_thin_out():
    steps = itertools.accumulate([100] * 13, next_sampled_step, initial=1)
    assert list(steps) == [1, 2, 4, 8, 16, 32, 64, 128, 225, 322, 419, 523, 653, 816]
