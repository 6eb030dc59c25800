"""Nothing left behind, nothing kept alive, and no harm from a fault of our own."""

import copy
import gc
import inspect
import pickle
import sys
import tracemalloc
import warnings
import weakref
from types import ModuleType

import pytest
import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from lightning import Fabric
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from integration_tests.support import Task, fp16_plugin, loader, loop, trainer_with
from precision_hooks import PrecisionGuard, PrecisionWarning, guard_accelerator
from precision_hooks.compat import calls
from precision_hooks.compat.patch_list import When, patches_in_place
from precision_hooks.facts import Named
from precision_hooks.guard.resolver import Resolver
from precision_hooks.guard.startup import StartupChecks
from precision_hooks.observe.model.inventory import Inventory
from precision_hooks.observe.probes import PROBES
from precision_hooks.observe.probes.base import Probe
from precision_hooks.observe.probes.non_finite import NonFiniteProbe
from precision_hooks.observe.reasons import Reason
from precision_hooks.rules import RULES
from precision_hooks.trace.graph import OpGraph
from precision_hooks.trace.session import TraceSession
from tests.support import BF16, Net, Waves, adamw, global_state, own_faults, points, rules, sgd, squared_error, weights

CHANGES = {"matmul_precision": "medium", "fp32_ops": ["layer_norm"]}


def everything():
    gc.collect()
    classes = [dict(vars(cls)) for cls in (Accelerator, AcceleratedOptimizer, MixedPrecision, Fabric)]
    return global_state(), torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32, classes


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward", "backward", "late"])
@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_nothing_is_left_behind(framework, where, error):
    seen = []

    def fail(*_):
        seen.append(1)
        if len(seen) > (5 if where == "late" else 1):
            raise error

    net, before = Net(), everything()
    hook = net.head.bias.register_hook(fail) if where == "backward" else net.norm.register_forward_hook(fail)
    with pytest.raises((error, SystemExit)):
        if framework == "lightning":
            trainer_with(PrecisionGuard(**CHANGES), plugins=fp16_plugin()).fit(Task(net), loader(points(9)))
        else:
            loop(net, points(9), "bf16", options=CHANGES)
    hook.remove()
    assert everything() == before
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in net.modules())


def test_after_the_watched_steps_no_mode_and_no_module_hook_remains():
    before, states, patched = global_state(), [], []

    def note(run):
        states.append(global_state())
        patched.append({patch.when for patch, _ in patches_in_place()})

    loop(Net(), points(5), each_step=note)
    assert When.TRACING in patched[0] and When.TRACING not in patched[3]
    assert states[0]["module hooks"] > before["module hooks"]
    changed = {name for name in before if states[3][name] != before[name]}
    changed.discard("compiler")  # an earlier `run` may hold that one
    assert changed == {"optimizer hooks", "backward", "scaler", "patches"}


def test_a_model_that_is_copied_in_a_watched_step_carries_nothing_of_ours():
    pickles = []
    loop(Net(), points(2), each_step=lambda run: pickles.append(pickle.dumps(copy.deepcopy(run.net))))
    assert b"precision_hooks" not in pickles[0]


def test_no_activation_and_no_model_is_kept_alive():
    net, outputs, alive = Net().to(BF16), [], []
    net.up.register_forward_hook(lambda module, inputs, output: outputs.append(weakref.ref(output.untyped_storage())))
    note = LambdaCallback(on_before_optimizer_step=lambda *_: alive.append(outputs[-1]() is not None))
    guard = PrecisionGuard(fail_on="never")
    trainer_with(guard, note, precision="bf16-true").fit(Task(net), loader(points(4)))
    assert alive == [False] * 4
    parameter = weakref.ref(net.up.weight)
    del net, note
    gc.collect()
    assert parameter() is None and guard.report.precision == "bf16-true"


def test_memory_does_not_grow_with_the_model():
    """Python's own memory, and the bytes of all live tensors, against an unguarded run of 25 million weights."""

    def held(options):
        def measure(run):
            tensors = (t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter))
            storages = {t.untyped_storage() for t in tensors if torch._C._has_storage(t)}  # other tests leave some
            peaks.append(sum(storage.nbytes() for storage in storages) + tracemalloc.get_traced_memory()[0])

        peaks = []
        net = nn.ParameterList(torch.ones(250, 250, dtype=BF16) for _ in range(400))
        gc.collect()
        tracemalloc.start()
        loss = lambda n, b: sum(p.float().sum() for p in n)  # noqa: E731
        loop(
            net,
            points(3),
            loss=loss,
            optimizer=sgd(1e-4),
            options=options,
            before_step=measure,
        )
        tracemalloc.stop()
        return max(peaks)

    assert held({}) - held(False) < 16 << 20


def test_the_names_of_modules_are_dropped_after_the_watched_steps():
    def count(run):
        gc.collect()
        held.append(sum(type(item) is Named and item.model == "Sequential" for item in gc.get_objects()))

    held = []
    loop(nn.Sequential(nn.Linear(8, 1), nn.Identity()), points(4), before_step=count)
    assert held == [3, 3, 3, 0]


def test_a_forked_data_loader_worker_is_not_traced():
    class Modes(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return torch._C._len_torch_dispatch_stack()

    def loss(net, batch):
        value = squared_error(net, batch)
        workers = torch.utils.data.DataLoader(Modes(), num_workers=1, multiprocessing_context="fork", timeout=60)
        seen.append((torch._C._len_torch_dispatch_stack(), next(iter(workers)).item()))
        return value

    seen = []
    loop(Net(), points(1), loss=loss)
    assert seen == [(1, 0)]


# Every check, made to throw in turn


def explode(*args, **kwargs):
    raise ZeroDivisionError("planted")


def troubled_runs(guard):
    """Between them, these runs reach every check that a single process has."""

    def loss(net, batch):
        logits = net(batch[0]) * torch.arange(4096).to(batch[0].dtype)
        return logits.div(4096).log_softmax(-1)[:, 0].float().mean() + squared_error(net, batch)

    def meddle(trainer, task, outputs, batch, index):
        with torch.no_grad():
            task.average.lerp_(task.net.mix.weight.to(task.average.dtype), 1e-4)
        task.net.mix.weight.data = task.net.mix.weight.data.clone()
        trainer.optimizers[0].param_groups[0]["lr"] *= 1.01 if index < 3 else 1
        torch.set_float32_matmul_precision("high" if index > 3 else "highest")

    def clip(trainer, task):
        nn.utils.clip_grad_value_(task.parameters(), 1e4)

    results = []
    for settings in ({"precision": "16-true"}, {"plugins": fp16_plugin()}, {"plugins": fp16_plugin(), "max_steps": 1}):
        torch.manual_seed(0)
        task = Task(Waves(), loss, adamw(1e-3, eps=1e-3))
        task.average = nn.Parameter(task.net.mix.weight.detach().to(BF16), requires_grad=False)
        made = guard and guard()
        batches = [(*batch, torch.arange(3000.0)) for batch in points(6)]
        trainer_with(made, LambdaCallback(on_train_batch_end=meddle, on_after_backward=clip), **settings).fit(
            task, loader(batches)
        )
        torch.set_float32_matmul_precision("highest")
        values = [value.tolist() for value in weights(task).values()]
        results.append(((task.losses, values, torch.get_rng_state().tolist()), made and made.report))
    return results


@pytest.fixture(scope="module")
def unguarded():
    return [outcome for outcome, _ in troubled_runs(None)]


EVENTS = [
    name
    for name in dir(Probe)
    if inspect.isfunction(getattr(Probe, name)) and name not in ("cannot", "__init_subclass__")
]
PLANTS = {f"{probe.__name__}.{event}": (probe, event) for probe in PROBES for event in EVENTS if event in vars(probe)}
PLANTS = {name: plant for name, plant in PLANTS.items() if plant[1] not in ("after_unseen_graph", "engine_step")}
PLANTS = {name: plant for name, plant in PLANTS.items() if plant[1] != "interrupted"}  # it takes a run that dies
PLANTS = {name: plant for name, plant in PLANTS.items() if Reason.FIRST_STEPS in plant[0].watches}
PLANTS = {name: plant for name, plant in PLANTS.items() if plant[1] != "after_threaded_module"}  # it takes threads
del PLANTS["ShadowProbe.free_memory"]  # it takes a lack of memory
PLANTS = {name: plant for name, plant in PLANTS.items() if not name.startswith("KeptProbe")}  # it takes fp32_modules
del PLANTS["BackwardProbe.verdict"]  # its first `step` ends it
PLANTS |= {f"Resolver.{name}": (Resolver, name) for name in ("from_models", "from_ops")}
PLANTS |= {f"StartupChecks.{name}": (StartupChecks, name) for name in ("check", "conclude")}
PLANTS |= {
    "Inventory.models": (Inventory, "models"),
    "TraceSession": (TraceSession, "__init__"),
    "OpGraph": (OpGraph, "add"),
}
OUT_OF_REACH = (
    "RankStates",
    "Engine",
    "Resumed",
    "StaleCache",
    "Strays",
    "ZeroGradientStep",
    "LossScale",
    "Average",
    "UpdatesSoFar",
    "LostDecay",
    "RoundedState",
    "Replicas",
    "InputCollapse",
    "Amplification",
    "HiddenOverflow",
    "NonFiniteLoss",
    "NonFinite",
    "Halt",
    "BackwardAutocast",
    "BadOutput",
    "ChangedChoice",
    "RoundedResult",
    "RunningSum",
    "FrozenChange",
    "LostMerge",
    "Float16Growth",
    "Fp8Values",
    "KeptButLowered",
    "GradientDrift",
)
PLANTS |= {
    f"{rule.name}:{fact.__name__}": (rule.checks, fact)
    for rule in RULES.values()
    for fact in rule.checks
    if fact.__name__ not in OUT_OF_REACH
}


@pytest.mark.parametrize("plant", PLANTS)
def test_a_check_that_throws_leaves_the_run_as_it_was(plant, unguarded, monkeypatch):
    owner, name = PLANTS[plant]
    (monkeypatch.setitem if isinstance(owner, dict) else monkeypatch.setattr)(owner, name, explode)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = troubled_runs(lambda: PrecisionGuard(fail_on="never", check_every=2))
    assert [outcome for outcome, _ in results] == unguarded
    assert any("ZeroDivisionError: planted" in entry for _, report in results for entry in own_faults(report))
    assert any(warning.category is PrecisionWarning and "planted" in str(warning.message) for warning in caught)


def test_a_check_that_throws_while_the_run_dies_leaves_its_error(monkeypatch):
    monkeypatch.setattr(NonFiniteProbe, "interrupted", explode)
    with pytest.raises(KeyError), pytest.warns(PrecisionWarning, match="planted"):
        trainer_with(PrecisionGuard()).fit(Task(Net(), lambda net, batch: {}["key"]), loader(points(1)))


@pytest.mark.parametrize("fact", OUT_OF_REACH)
def test_a_check_on_a_rarer_fact_that_throws_is_listed_too(fact, monkeypatch):
    """The fact is slipped into a real run, since it takes ranks, a checkpoint or a fault to come up."""
    ((rule, kind),) = [(rule, kind) for rule in RULES.values() for kind in rule.checks if kind.__name__ == fact]
    monkeypatch.setitem(rule.checks, kind, explode)
    guard = PrecisionGuard()
    slip_in = LambdaCallback(on_train_batch_start=lambda *_: guard._stage.guard.on_fact(tuple.__new__(kind)))
    with pytest.warns(PrecisionWarning, match="planted"):
        trainer_with(guard, slip_in).fit(task := Task(Net()), loader(points(4)))
    assert len(task.losses) == 4 and own_faults(guard.report)[0].startswith(rule.name)


@pytest.mark.parametrize("name", ["_is_skip_guard_eval_unsafe_stance", "set_skip_guard_eval_unsafe"])
def test_a_missing_name_of_torchs_costs_only_the_rules_that_need_it(name, monkeypatch):
    if torch.__version__ < "2.13":
        pytest.skip("not used on this torch")
    without_it = ModuleType("torch._dynamo.eval_frame")
    vars(without_it).update(vars(torch._dynamo.eval_frame))
    delattr(without_it, name)
    with monkeypatch.context() as patch:
        patch.setattr(calls, "_dynamo", lambda: without_it)
        report = loop(Net().to(BF16), points(4, BF16), optimizer=adamw(1e-6)).report
    (entry,) = report.not_checked
    assert rules(report) == ["lost-updates"] and name in entry and "integers-rounded" in entry


def test_a_sweep_may_leave_its_guards_open():
    runs, limit = [], sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 100)  # so that few runs stand for many
    try:
        for _ in range(80):
            accelerator, net = Accelerator(cpu=True), nn.Linear(8, 1)
            runs.append((accelerator, guard_accelerator(accelerator)))
            net, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters()))
            accelerator.backward(squared_error(net, points(1)[0]))
            optimizer.step()
    finally:
        sys.setrecursionlimit(limit)
        for _, guard in runs:
            guard.close()
    assert not any(guard.report.findings or guard.report.not_checked for _, guard in runs)


def test_labels_number_the_models_of_one_class():
    inventory, models = Inventory(), [type(name, (nn.Module,), {})() for name in ("NetLarge", "Net", "Net")]
    assert [inventory.add_model(model) for model in models] == ["NetLarge", "Net", "Net #2"]
