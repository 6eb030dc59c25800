"""Facts and runs, made by hand."""

from precision_hooks.facts import Model, Request, Run, Settings, TensorInfo
from precision_hooks.options import parse_options
from precision_hooks.policy.devices import Device
from precision_hooks.policy.precision import SPELLINGS
from precision_hooks.rules import RULES
from tests.support import BF16

NAMES = ("embed.weight", "layer.weight", "layer.bias", "norm.weight", "rotary.inv_freq")


def tensor(name="layer.weight", dtype=BF16, shape=(8, 8), **more):
    return TensorInfo("Net", (name,), (), dtype, shape, **{"requires_grad": True, "trained": True, **more})


def model(*tensors, **more):
    return Model("Net", list(tensors), **more)


def run_in(precision, engine=None, settings=None, **options):
    requests = (Request("the script", SPELLINGS[precision]),)
    return Run(
        parse_options(options, rules=RULES),
        Settings(Device("cpu"), requests, **settings or {}),
        SPELLINGS[precision],
        requests,
        engine,
        lambda: NAMES,
    )
