"""Odd but legal runs: the guard stays quiet, and the result is bit for bit that of an unguarded run."""

import random
import warnings
from contextlib import nullcontext

import numpy
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from lightning import Fabric
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.checkpoint import checkpoint

from integration_tests.support import Task, fp16_plugin, loader, loop, plain_loop, trainer_with
from precision_hooks import PrecisionGuard, guard_accelerator, guard_model
from tests.support import (
    BF16,
    Net,
    adamw,
    language_loss,
    llama,
    own_faults,
    points,
    random_states,
    rules,
    sentences,
    sgd,
    squared_error,
    weights,
)


class Manual(Task):
    """Two optimizers, each stepped by hand inside autocast."""

    def __init__(self):
        super().__init__(nn.ModuleList([Net(), Net()]))
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for net, optimizer in zip(self.net, self.optimizers(), strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(loss := squared_error(net, batch))
                optimizer.step()
            self.losses.append(loss.item())

    def configure_optimizers(self):
        return [adamw()(net.parameters()) for net in self.net]


class Skipping(Task):
    def training_step(self, batch, index):
        return None if index % 2 == 0 else {"loss": super().training_step(batch, index), "note": "text"}


class Tagged(torch.Tensor):
    pass


class Checkpointed(Net):
    def __init__(self, reentrant):
        super().__init__(dropout=0.2)
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(super().forward, x.clone().requires_grad_(), use_reentrant=self.reentrant)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.net = nn.Parameter(torch.randn(8, 8, dtype=torch.complex64)), Net()
        self.codes = nn.Parameter(torch.arange(8, dtype=torch.int8), requires_grad=False)

    def forward(self, x):
        return self.net((x.float().to(torch.complex64) @ torch.linalg.pinv(self.gain.conj())).real + self.codes)


def with_schedule(make):
    def optimizer(params):
        inner = adamw(3e-2)(params)
        return [inner], [{"scheduler": make(inner), "interval": "step"}]

    return optimizer


def gradient_penalty(net, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    return squared_error(net, batch) + slope.square().mean()


def with_jacobian(net, batch):
    slopes = torch.func.jacrev(net.up)(batch[0][0]).sum() + torch.func.jvp(net.up, batch[:1], batch[:1])[1].sum()
    return squared_error(net, batch) + slopes.float()


def with_generation(net, batch):
    sampled = net.generate(batch[:, :4], max_new_tokens=6, min_new_tokens=6, do_sample=True, pad_token_id=0)
    return language_loss(net, sampled)


def frozen_encoder(net, batch):
    with torch.no_grad():
        features = net[0].eval()(batch[0][None])[0]
    return squared_error(net[1], (features, batch[1]))


def with_inference(net, batch):
    """On a CPU, einsum has no autocast kernel of its own, and counts on that of the matmul inside it."""
    loss = squared_error(net, batch)
    with torch.inference_mode():
        for _ in range(4):
            guess = net(batch[0]).sum() + torch.einsum("ij,kj->ik", batch[0], batch[0]).float().sum()
    return loss * (1 + guess.item() / 1e4)


def flip_frozen(trainer, task, batch, index):
    task.net.up.requires_grad_(index % 4 > 1)


schedules = torch.optim.lr_scheduler
TRUE = {"precision": "bf16-true"}
CASES = {
    "dropout and accumulation": lambda: (Task(Net(dropout=0.3)), points(12), {"accumulate_grad_batches": 3}),
    "fp16 with clipping": lambda: (
        Task(Net()),
        points(12),
        {"precision": None, "plugins": fp16_plugin(), "gradient_clip_val": 0.1},
    ),
    "pure bf16": lambda: (Task(Net(dropout=0.3), optimizer=adamw(3e-2)), points(6), TRUE),
    "float64": lambda: (Task(Net()), points(6), {"precision": "64-true"}),
    "reentrant checkpoint": lambda: (Task(Checkpointed(True)), points(6), {}),
    "checkpoint": lambda: (Task(Checkpointed(False)), points(6), {}),
    "sparse gradients": lambda: (
        Task(
            nn.Embedding(48, 4, sparse=True),
            lambda n, b: n(b).float().square().sum(),
            sgd(0.1),
        ),
        sentences(6),
        TRUE,
    ),
    "LBFGS": lambda: (
        Task(Net(), optimizer=lambda p: torch.optim.LBFGS(p, 0.1, max_iter=4)),
        points(5),
        {"precision": "32"},
    ),
    "manual optimization": lambda: (Manual(), points(6), {}),
    "skipped batches": lambda: (Skipping(Net()), points(8), {}),
    "batches without tensors": lambda: (
        Task(Net(), lambda n, b: squared_error(n, points(1, BF16)[0])),
        ["text", {}, (), 3, torch.empty(0)],
        TRUE,
    ),
    "an empty tensor": lambda: (Task(Net(), lambda n, b: n(b[0][:0]).sum() + squared_error(n, b)), points(4), {}),
    "tensor subclass": lambda: (Task(Net()), [(x.as_subclass(Tagged), y) for x, y in points(4)], TRUE),
    "complex and integer weights": lambda: (Task(Spectral()), points(4), {}),
    "lazy": lambda: (Task(nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), Net())), points(4), {}),
    "frozen and unfrozen": lambda: (
        Task(Net()),
        points(9),
        {"callback": LambdaCallback(on_train_batch_start=flip_frozen)},
    ),
    "gradient penalty": lambda: (Task(Net(), gradient_penalty), points(4), {}),
    "jacobian": lambda: (Task(Net(), with_jacobian), points(4), {}),
    "vmap": lambda: (Task(Net(), lambda n, b: squared_error(torch.vmap(n), b)), points(4), {}),
    "generation": lambda: (Task(llama(), with_generation), sentences(4), {}),
    "inference mode": lambda: (Task(Net(), with_inference), points(4), {}),
    "tied weights": lambda: (Task(llama(tie_word_embeddings=True), language_loss), sentences(4), {}),
    "a frozen encoder's fast path": lambda: (
        Task(nn.ModuleList([nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), Net()]), frozen_encoder),
        points(4),
        {},
    ),
    "recurrent": lambda: (Task(nn.GRU(8, 1), lambda n, b: F.mse_loss(n(b[0])[0].float(), b[1])), points(4), {}),
    "one cycle": lambda: (
        Task(Net(), optimizer=with_schedule(lambda o: schedules.OneCycleLR(o, 3e-2, 99, div_factor=1e4))),
        points(6),
        TRUE,
    ),
    "warm-up from zero": lambda: (
        Task(Net(), optimizer=with_schedule(lambda o: schedules.LambdaLR(o, lambda s: s / 1e4))),
        points(6),
        TRUE,
    ),
    "steep decay": lambda: (
        Task(Net(), optimizer=with_schedule(lambda o: schedules.ExponentialLR(o, 0.01))),
        points(6),
        TRUE,
    ),
}


def outcome(module, losses):
    randomness = random_states(), random.getstate(), numpy.random.get_state()[1].tolist()
    return losses, {name: value.flatten().tolist() for name, value in weights(module).items()}, randomness


def seed():
    torch.manual_seed(0)
    random.seed(0)
    numpy.random.seed(0)


# The simulated card has no kernels for the first three, and the last makes its own batch on the CPU.
CPU_ONLY = {"sparse gradients", "recurrent", "jacobian", "batches without tensors"}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.also_on_cuda(case=CASES.keys() - CPU_ONLY)
def test_under_lightning(case):
    def run(guard):
        seed()
        task, batches, settings = CASES[case]()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trainer = trainer_with(settings.pop("callback", None), guard, **{"precision": "bf16-mixed", **settings})
            trainer.fit(task, loader(batches))
        return outcome(task, task.losses)

    guard = PrecisionGuard(check_every=2)
    assert run(guard) == run(None)
    assert (rules(guard.report), own_faults(guard.report)) == ([], [])


@pytest.mark.parametrize(
    "case", ["dropout and accumulation", "reentrant checkpoint", "checkpoint", "generation", "lazy"]
)
@pytest.mark.also_on_cuda
def test_under_accelerate(case):
    def run(options):
        seed()
        task, batches, settings = CASES[case]()
        batches_per_step = settings.get("accumulate_grad_batches", 1)
        done = loop(
            task.net, batches, "bf16", loss=task.loss, options=options, gradient_accumulation_steps=batches_per_step
        )
        return outcome(task, done.losses), done.report

    guarded, report = run({"fail_on": "error"})
    assert guarded == run(False)[0]
    assert (rules(report), report.not_checked) == ([], [])


@pytest.mark.gpu
@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
@pytest.mark.parametrize("case", ["dropout and accumulation", "checkpoint", "gradient penalty", "tied weights"])
def test_in_fp16_with_the_frameworks_own_scaler(case, framework):
    """Only on a GPU do the frameworks give fp16 for the plain setting."""

    def run(guarded):
        seed()
        task, batches, settings = CASES[case]()
        if framework == "accelerate":
            done = loop(task.net, batches * 3, "fp16", loss=task.loss, options={} if guarded else False)
            return outcome(task, done.losses), done.report
        guard = PrecisionGuard() if guarded else None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trainer_with(guard, precision="16-mixed", **settings).fit(task, loader(batches * 3))
        return outcome(task, task.losses), guard and guard.report

    guarded, report = run(True)
    assert guarded == run(False)[0]
    assert (report.precision, report.device, rules(report), report.not_checked) == ("16-mixed", "cuda:0", [], [])


class WithHelper(Net):
    def __init__(self, helper):
        super().__init__(dropout=0.1)
        self.helper = [helper]

    def forward(self, x):
        return self.helper[0](super().forward(x))


@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
@pytest.mark.parametrize("what", ["model", "in place", "block", "helper", "loss", "optimizer"])
def test_compiled_code_stays_compiled_with_no_extra_graph(what, framework):
    def run(guarded):
        torch._dynamo.reset()
        seed()
        graphs, calls = [], []

        def backend(graph, inputs):
            if not any(node.op.startswith("call") for node in graph.graph.nodes):
                return graph.forward  # any optimizer hook gives torch's own wrapper an empty one
            graphs.append(graph.code)
            compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
            return lambda *args: calls.append(1) or compiled(*args)

        def optimizer(params):
            made = adamw()(params)
            made.step = torch.compile(made.step, backend=backend) if what == "optimizer" else made.step
            return made

        net, loss = Net(dropout=0.1), squared_error
        if what == "model":
            net = torch.compile(net, backend=backend)
        elif what == "in place":
            net.compile(backend=backend)
        elif what == "block":
            net = nn.Sequential(nn.Linear(8, 8), torch.compile(net, backend=backend))
        elif what == "helper":
            net = WithHelper(torch.compile(lambda x: x.tanh() * 2, backend=backend))
        elif what == "loss":
            loss = torch.compile(squared_error, backend=backend)
        if framework == "accelerate":
            done = loop(net, points(6), "bf16", loss=loss, optimizer=optimizer, options={} if guarded else False)
            return (outcome(net, done.losses), len(graphs), len(calls)), done.report
        task, guard = Task(net, loss, optimizer), PrecisionGuard() if guarded else None
        with warnings.catch_warnings(record=True) as caught:
            trainer_with(guard, precision="bf16-mixed").fit(task, loader(points(6)))
        assert not any("global hooks" in str(warning.message) for warning in caught)
        return (outcome(net, task.losses), len(graphs), len(calls)), guard and guard.report

    guarded, report = run(True)
    assert guarded == run(False)[0] and guarded[2] >= 6
    assert (rules(report), own_faults(report)) == ([], [])
    assert bool(report.not_checked) == (torch.__version__ < "2.13")


@pytest.mark.parametrize("eager_forward", [False, True])
def test_a_whole_step_compiled_under_accelerate(eager_forward):
    def run(guarded):
        torch._dynamo.reset()
        seed()
        accelerator, net, graphs = Accelerator(cpu=True), Net(), []
        with guard_accelerator(accelerator) if guarded else nullcontext() as guard:
            net, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1))

            @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
            def step(batch, loss):
                accelerator.backward(squared_error(net, batch) if loss is None else loss)
                optimizer.step()
                optimizer.zero_grad()

            for batch in points(6):
                step(batch, squared_error(net, batch) if eager_forward else None)
            assert torch._C._len_torch_dispatch_stack() == 0
        assert not guarded or (rules(guard.report), own_faults(guard.report)) == ([], [])
        return outcome(net, []), len(graphs)

    assert run(True) == run(False)


def test_a_compiled_call_of_a_fabric_module():
    def graphs(guards):
        torch._dynamo.reset()
        fabric, net, made = Fabric(accelerator="cpu", precision="bf16-true", callbacks=list(guards)), Net(), []
        net, optimizer = fabric.setup(net, adamw()(net.parameters()))
        loss = torch.compile(squared_error, backend=lambda graph, inputs: made.append(graph) or graph.forward)
        for batch in points(6):
            fabric.backward(loss(net, batch))
            optimizer.step()
        for guard in guards:
            guard.close()
        return len(made)

    assert graphs([PrecisionGuard()]) == graphs([]) > 0


def test_a_compiled_lightning_module_with_inductor():
    try:
        torch.compile(torch.neg)(torch.ones(1))
    except torch._dynamo.exc.TorchDynamoException as error:
        pytest.skip(f"inductor cannot build here: {error}")

    def run(guard):
        torch._dynamo.reset()
        seed()
        task = Task(Net(dropout=0.1))
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        trainer_with(guard).fit(torch.compile(task), loader(points(5)))
        return outcome(task, task.losses), torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs

    guard = PrecisionGuard()
    guarded = run(guard)
    assert guarded == run(None) and guarded[1] > 0
    assert (rules(guard.report), own_faults(guard.report)) == ([], [])


def ctc(net, batch):
    frames = net(batch)
    return F.ctc_loss(frames.float().log_softmax(-1), torch.ones(2, 3, dtype=torch.long), [8, 8], [3, 2])


def with_tangents(net, batch):
    return sum(each.float().square().mean() for each in torch.func.jvp(net, (batch,), (torch.ones_like(batch),)))


@pytest.mark.parametrize("loss", [ctc, with_tangents])
def test_tensors_that_torch_makes_without_an_op_leave_nothing_unchecked(loss):
    net = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 5))
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with guard_model(net, optimizer) as guard:
        plain_loop(net, optimizer, [torch.randn(8, 2, 4)] * 4, autocast=BF16, loss=loss)
    assert (rules(guard.report), guard.report.not_checked) == ([], [])


def test_the_users_own_autocast_names_a_default_run():
    report = loop(Net(), points(4), loss=torch.autocast("cpu", BF16)(squared_error)).report
    assert (report.precision, rules(report)) == ("bf16-mixed", [])


def test_accelerates_default_is_named_after_the_weights():
    report = loop(Net().to(BF16), points(4, BF16)).report
    assert (report.precision, rules(report)) == ("bf16-true", [])


def test_the_users_own_modes_stay_in_order():
    from torch.utils.flop_counter import FlopCounterMode

    def count(options):
        def loss(net, batch):
            with FlopCounterMode(display=False) as counter, torch.device("cpu"):
                value = squared_error(net, batch)
            flops.append(counter.get_total_flops())
            return value

        flops = []
        loop(Net(), points(4), loss=loss, options=options)
        return flops

    assert count({}) == count(False)
