"""Ranks that Lightning spawns or forks work on copies of the guard. The parent still learns what they found."""

import pytest

from integration_tests.support import write
from tests.support import free_port, python

TRAINER = """
    import sys, torch
    from integration_tests.support import Task, loader, trainer_with
    from precision_hooks import PrecisionError, PrecisionGuard
    from tests.support import Net, points, rules

    if __name__ == "__main__":
        guard = PrecisionGuard(exclude="typo")
        def trainer():
            return trainer_with(guard, strategy=sys.argv[1], devices=2, precision="bf16-mixed")
        try:
            trainer().fit(Task(Net().bfloat16()), loader(points(8)))
        except PrecisionError as error:
            print("parent", rules(error.report)[0], rules(guard.report)[0])
        (sound := trainer()).fit(task := Task(Net()), loader(points(8)))
        print("parent", rules(guard.report), guard.report.world_size, guard.report.precision)
        sound.test(task, loader(points(2)), verbose=False)
        print("parent", rules(guard.report))
"""
FABRIC = """
    import lightning, torch
    from precision_hooks import PrecisionError, PrecisionGuard
    from tests.support import Net, rules

    def train(fabric):
        net = Net().bfloat16()
        fabric.setup(net, torch.optim.SGD(net.parameters()))

    if __name__ == "__main__":
        guard = PrecisionGuard()
        try:
            ranks = {"accelerator": "cpu", "strategy": "ddp_spawn", "devices": 2}
            lightning.Fabric(**ranks, precision="bf16-mixed", callbacks=[guard]).launch(train)
        except PrecisionError:
            print("parent", rules(guard.report))
"""


def parent_says(script, *arguments):
    write("train.py", script)
    result = python("train.py", *arguments, env={"MASTER_PORT": free_port()})
    assert result.returncode == 0, result.stderr
    return [line.removeprefix("parent ") for line in result.stdout.splitlines() if line.startswith("parent ")]


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_the_parent_of_a_trainers_ranks(strategy):
    assert parent_says(TRAINER, strategy) == [
        "param-dtype param-dtype",
        "['unused-pattern'] 2 bf16-mixed",
        "['unused-pattern']",
    ]


def test_the_parent_of_a_fabrics_ranks():
    assert parent_says(FABRIC) == ["['param-dtype']"]
