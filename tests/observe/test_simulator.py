import random

import optimi
import pytest
import torch

from precision_hooks.errors import CannotCheck
from precision_hooks.observe.optimizer.simulator import OptimizerSimulator
from precision_hooks.observe.optimizer.trials import Simulations
from tests.support import BF16

CPU = torch.device("cpu")
SHARED = torch.Generator()


class NeedsAModel(torch.optim.Optimizer):
    """Keeps float32 masters of its own, and draws random numbers."""

    def __init__(self, model, lr):
        super().__init__(model.parameters(), {"lr": lr})

    def step(self):
        for p in self.param_groups[0]["params"]:
            master = self.state[p].setdefault("master", p.float().clone())
            p.copy_(
                master.sub_(
                    self.param_groups[0]["lr"]
                    * p.grad
                    * (1 + torch.rand((), generator=SHARED) * torch.rand(()) * random.random())
                )
            )


def randomness():
    return torch.get_rng_state().tolist(), SHARED.get_state().tolist(), random.getstate()


OPTIMIZERS = {
    "adamw": (lambda m: torch.optim.AdamW(m.parameters()), False),
    "momentum": (lambda m: torch.optim.SGD(m.parameters(), 1e-7, momentum=0.99), False),
    "adagrad": (lambda m: torch.optim.Adagrad(m.parameters()), False),
    "tensor rate": (lambda m: torch.optim.Adam(m.parameters(), torch.tensor(1e-3)), False),
    "kahan": (lambda m: optimi.Lion(m.parameters(), 1e-5), True),
    "kahan off": (lambda m: optimi.AdamW(m.parameters(), 1e-5, kahan_sum=False), False),
    "masters": (lambda m: NeedsAModel(m, 1e-3), True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_compensation_shows_in_behaviour_and_the_original_is_untouched(name):
    make, expected = OPTIMIZERS[name]
    model = torch.nn.Linear(2, 2).to(BF16)
    optimizer = make(model)
    before = str(optimizer.state_dict()), randomness()
    simulator = OptimizerSimulator(optimizer, optimizer.param_groups[0], CPU)
    assert Simulations().compensates(simulator, model.weight, BF16, simulator.rate) == expected
    assert (str(optimizer.state_dict()), randomness()) == before


def test_an_optimizer_that_needs_a_real_closure_cannot_be_checked():
    optimizer = torch.optim.LBFGS([torch.ones(1, requires_grad=True)])
    with pytest.raises(CannotCheck, match="a copy of LBFGS"):
        Simulations().compensates(OptimizerSimulator(optimizer, optimizer.param_groups[0], CPU), torch.ones(1), BF16, 1)


@pytest.mark.parametrize(
    ("make", "decay", "expected"),
    [
        (lambda p: torch.optim.AdamW(p, weight_decay=0.1), 1e-5, True),
        (lambda p: torch.optim.AdamW(p, weight_decay=0.1), 1e-2, False),
        (lambda p: torch.optim.AdamW(p, weight_decay=0.1, fused=True), 1e-5, False),
        (lambda p: torch.optim.Adam(p, weight_decay=0.1), 1e-5, False),
        (lambda p: torch.optim.SGD(p, momentum=0.9, weight_decay=5e-4), 5e-5, False),
    ],
    ids=["rounded by itself", "large enough", "rounded with the step", "adam's l2", "sgd's l2"],
)
def test_lost_decay_shows_in_behaviour(make, decay, expected):
    weight = torch.ones(2, 2, dtype=BF16, requires_grad=True)
    optimizer = make([weight])
    simulator = OptimizerSimulator(optimizer, optimizer.param_groups[0], CPU)
    assert Simulations().loses_decay(simulator, weight, BF16, decay) == expected


def test_a_simulation_shares_nothing_mutable():
    class Keeper(torch.optim.SGD):
        of_the_class = []  # noqa: RUF012

        def step(self):
            for notes in (self.param_groups[0]["of_the_group"], self.of_the_object["steps"], self.of_the_class):
                notes.append(1)
            super().step()

    optimizer = Keeper([{"params": [torch.ones(1, requires_grad=True)], "of_the_group": []}], lr=0.1)
    optimizer.of_the_object = {"steps": []}
    simulator = OptimizerSimulator(optimizer, optimizer.param_groups[0], CPU)
    assert not Simulations().compensates(simulator, torch.ones(1), BF16, 0.1)
    assert optimizer.param_groups[0]["of_the_group"] == optimizer.of_the_object["steps"] == Keeper.of_the_class == []
