"""Turns a program into a model, and runs its training or evaluation loop."""

import copy
import hashlib
import random

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn

from precision_hooks import guard_model, resolve_precision

from .parts import CALLS, PARTS, on_a_thread

WORDS = 48
GUARD_OPTIONS = {
    "default": {},
    "full": {"compare": "full"},
    "often": {"watch_steps": 1, "check_every": 2, "watch_every": 3},
    "stop": {"stop_on_non_finite": True},
}


class Net(nn.Module):
    def __init__(self, program, width):
        super().__init__()
        self.stem = nn.Embedding(WORDS, width) if program.task == "language" else nn.Linear(width, width)
        self.blocks = _stack(program.layers, width)
        self.head = nn.Linear(width, WORDS if program.task == "language" else width)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def _stack(layers, width):
    blocks = nn.Sequential()
    for layer in layers:
        name, *inner = [layer] if isinstance(layer, str) else layer
        blocks.append(PARTS[name].build(_stack(inner, width) if inner else width))
    return blocks


class Script:
    """One program's model, data and optimizer. Two scripts of one program start out equal."""

    def __init__(self, program):
        torch.manual_seed(program.seed)
        random.seed(program.seed)
        self.program, self.precision = program, resolve_precision(program.precision, "cpu")
        self.rows, self.tokens, self.width = map(int, program.shape.split("x"))
        self.net = self.model = Net(program, self.width).to(self.precision.weight_dtype)
        self.weights = [weight for weight in self.net.parameters() if weight.requires_grad]
        self.optimizer = self._make_optimizer()
        self.scaler = torch.amp.GradScaler("cpu", 256.0, enabled=program.precision == "16-mixed")
        self.average = copy.deepcopy(self.net.head).float() if program.after_step == "average" else None
        self.results = []

    def compile(self):
        how = self.program.compile
        if how == "blocks":
            for block in self.net.blocks:
                block.compile(backend="aot_eager")
        elif how == "step":
            self.forward = torch.compile(self.forward, backend="aot_eager")
        elif how == "autograd":
            torch._dynamo.config.compiled_autograd = True
            self.learn = torch.compile(self.learn, backend="aot_eager")
        elif how != "no":
            self.model = torch.compile(self.net, backend=how)

    def batch(self, step):
        generator = torch.Generator().manual_seed(self.program.seed + step)
        tokens = self.tokens * (3 if self.program.lengths == "growing" and step >= 3 else 1)
        if self.program.task == "language":
            ids = torch.randint(WORDS, (self.rows, tokens), generator=generator)
            return ids, ids.roll(1, 1)
        x = torch.randn(self.rows, tokens, self.width, generator=generator)
        return x.to(self.precision.weight_dtype), x.roll(1, -1)

    def forward(self, x, target):
        """The model's output, and the loss."""
        is_mixed = self.program.precision.endswith("mixed")
        with torch.autocast("cpu", self.precision.compute_dtype if is_mixed else None, enabled=is_mixed):
            output = self.model(x)
        if self.program.task == "language":
            return output, F.cross_entropy(output.float().flatten(0, 1), target.flatten())
        return output, F.mse_loss(output.float(), target)

    def learn(self, x, target):
        how, (_, loss) = self.program.backward, self.forward(x, target)
        scaled = self.scaler.scale(loss)
        if how == "grad":
            gradients = torch.autograd.grad(scaled, self.weights, allow_unused=True)
            for weight, gradient in zip(self.weights, gradients, strict=True):
                weight.grad = gradient
            return loss
        if how == "twice":
            scaled.backward(retain_graph=True)
        elif how == "penalty":
            (slope,) = torch.autograd.grad(scaled, self.net.stem.weight, create_graph=True)
            scaled = scaled + slope.float().square().mean() / self.scaler.get_scale()
        scaled.backward()
        return loss

    def train(self, step):
        self.net.train()
        for part in range(2 if self.program.backward == "accumulated" else 1):
            self.results.append(self.learn(*self.batch(step + 100 * part)).item())
        if self.program.after_backward == "clip":
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.weights, 1.0)
        elif self.program.after_backward == "log":
            self.results.append([weight.grad.norm().item() for weight in self.weights if weight.grad is not None])
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.average is not None:
            for mean, weight in zip(self.average.parameters(), self.net.head.parameters(), strict=True):
                mean.data.lerp_(weight.data.float(), 0.1)

    def evaluate(self, step):
        def predict():
            with torch.inference_mode() if self.program.evaluate == "inference_mode" else torch.no_grad():
                output, loss = self.forward(*self.batch(step))
                return digest(output), loss.item()

        self.net.eval()
        self.results.append(on_a_thread(predict) if self.program.evaluate == "thread" else predict())

    def _make_optimizer(self):
        if self.program.optimizer == "sgd":
            return torch.optim.SGD(self.weights, 0.05, momentum=0.9)
        return torch.optim.AdamW(self.weights, 5e-3, fused=self.program.optimizer == "fused")


def run(program, *, guarded):
    """All that the program computed, and the guard's report if it had one."""
    script, handles = Script(program), []

    def guard_at(moment):
        if guarded and program.guarded == moment:
            optimizer = script.optimizer if program.trains else None
            handles.append(guard_model(script.model, optimizer, fail_on="never", **GUARD_OPTIONS[program.options]))

    guard_at("first")
    script.compile()
    guard_at("after_compile")
    for step in range(program.steps):
        if program.trains:
            script.train(step)
        if program.loop == "evaluation" or (program.loop == "both" and step % 2 == 0):
            script.evaluate(step)
        if step == 0:
            guard_at("after_a_step")
    for handle in handles:
        on_a_thread(handle.close) if program.closed == "on_a_thread" else handle.close()
    moments = [value for state in script.optimizer.state.values() for value in state.values()]
    computed = {
        "losses and outputs": repr(script.results),
        "weights and buffers": digest(*script.net.parameters(), *script.net.buffers()),
        "optimizer state": digest(*filter(torch.is_tensor, moments)),
        "attributes of modules": [sorted(vars(module)) for module in script.net.modules()],
        "calls of foreign code": dict(CALLS),
    }
    return computed, handles[0].report if handles else None


def digest(*tensors):
    bits = [tensor.detach().double().numpy().tobytes() for tensor in tensors]
    return hashlib.sha1(b"".join(bits)).hexdigest()[:12]
