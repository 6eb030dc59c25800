"""Demands that each figure of a comparison agrees with the float32 run, or is absent with a reason."""

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from precision_hooks import compare_to_float32
from precision_hooks.float32 import Draws, NoFloat32Run, run_in_float32

from .faults import Fault, Unusable
from .isolation import isolated
from .loop import Script, digest
from .state import attributes, state_since

# A figure is true if it is within this share of the truth, plus what float32's own rounding can add.
_TOLERANCE, _FLOAT32_NOISE = 0.1, 2e-6
_SAMPLED_TOLERANCE = 0.35  # a sample has other rows than the whole


class Results(NamedTuple):
    output: torch.Tensor
    gradient: torch.Tensor | None  # of all weights, in one row
    modules: dict  # each one's outputs, in the order of its calls


class Told(NamedTuple):
    """What a comparison says, as plain data."""

    text: str
    not_checked: list
    output_error: float | None
    output_unit: str | None
    gradient_cosine: float | None
    gradient_error: float | None
    modules: dict
    choices_differ: bool

    @classmethod
    def by(cls, comparison):
        return cls(
            str(comparison),
            comparison.not_checked,
            comparison.output_error,
            comparison.output_unit,
            comparison.gradient_cosine,
            comparison.gradient_error,
            {name: module.error for name, module in comparison.modules.items()},
            any(choice.differ for choice in comparison.table.choices),
        )


def check(program):
    """Yields the faults of a comparison of the program's first pass."""
    if program.precision in ("32-true", "64-true") and not program.has("fp8"):
        program = replace(program, precision="bf16-mixed")
    if program.compile == "autograd":
        program = replace(program, compile="aot_eager")
    if program.compile != "no" and "OnAThread" in program.parts:
        raise Unusable("a known gap (docs/compiled.md): compiled code that hands work to another thread")
    plain = isolated(_first_pass, program, compared=False)
    if plain.problem:
        raise Unusable(plain.problem)
    compared = isolated(_first_pass, program, compared=True)
    if compared.problem:
        yield Fault(f"under a comparison: {compared.problem}", compared.details)
        return
    (_, expected, _), (real, got, told) = plain.value, compared.value
    if changed := [key for key in expected if got[key] != expected[key]]:
        yield Fault(f"under a comparison, these differ: {', '.join(changed)}", f"{got}\nand without one:\n{expected}")
        return
    if failures := [entry for entry in told.not_checked if "itself failed" in entry]:
        yield Fault(failures[0][:140], failures[0])
        return
    references = isolated(_references, program)
    if references.problem:
        yield Fault(f"in the float32 run: {references.problem}", references.details)
    elif isinstance(references.value, str):
        raise Unusable(f"it has no float32 run: {references.value}")
    else:
        yield from _judge(program, told, real, *references.value)


def _judge(program, told, real, eager, exact, widened):
    if not real.output.isfinite().all() or (program.trains and not real.gradient.isfinite().all()):
        raise Unusable("it overflows")
    for name in ("output", "gradient") if program.trains else ("output",):
        if widened and (gap := relative(getattr(exact, name), getattr(widened, name))) > 50 * _FLOAT32_NOISE:
            yield Fault(f"the float32 run's {name} differs from a float32 copy's", f"by {gap:.2g}")
            return
    is_as_eager = torch.equal(real.output, eager.output)
    if not is_as_eager and {"Dropout", "Noise", "PythonInTheGraph"} & set(program.parts):
        raise Unusable("compiled, it draws other numbers")
    distance = nats if told.output_unit == "nats" else relative
    figures = [("the output's error", "", told.output_error, distance(real.output, exact.output))]
    if program.trains:
        cosine, truth = told.gradient_cosine, F.cosine_similarity(real.gradient, exact.gradient, 0).item()
        figures.append(("the cosine", "as an angle", None if cosine is None else _angle(cosine), _angle(truth)))
        figures.append(("the gradient's error", "", told.gradient_error, relative(real.gradient, exact.gradient)))
    for name, outputs in eager.modules.items() if is_as_eager else ():
        if name in told.modules and list(map(torch.numel, outputs)) == list(map(torch.numel, exact.modules[name])):
            truth = _truth_of_module(told, name, outputs, exact.modules[name])
            figures.append(("a module's error", name, told.modules[name], truth))
    follows_real_choices = told.choices_differ and program.has("chooses")
    tolerance = _SAMPLED_TOLERANCE if "sampled" in told.text else _TOLERANCE
    for what, which, figure, truth in figures:
        if figure is None and not told.not_checked:
            yield Fault(f"{what} is absent with no reason", f"{which}\n{told.text}")
        elif figure is None or follows_real_choices:
            continue
        elif not math.isclose(figure, truth, rel_tol=tolerance, abs_tol=_FLOAT32_NOISE):
            yield Fault(f"{what} is false", f"{which}: {figure:.3g}, and {truth:.3g} in truth\n{told.text}")
            return  # the later ones follow from it


def _truth_of_module(told, name, outputs, exact):
    """Over all its calls. Where a replay has ended early, over those before that point."""
    is_cut_short = any("is seen only up to" in entry for entry in told.not_checked)
    counts = range(1, len(outputs) + 1) if is_cut_short else [len(outputs)]
    truths = [relative(torch.cat(outputs[:count]), torch.cat(exact[:count])) for count in counts]
    return min(truths, key=lambda truth: abs(truth - (told.modules[name] or 0)))


def relative(value, exact):
    return ((value.double() - exact.double()).norm() / exact.double().norm().clamp(min=1e-30)).item()


def nats(logits, exact):
    got, exact = logits.double().log_softmax(-1), exact.double().log_softmax(-1)
    return (exact.exp() * (got - exact).square()).sum(-1).mean().sqrt().item()


def _angle(cosine):
    return math.acos(min(cosine, 1.0))


def _first_pass(program, *, compared):
    script, before = Script(program), attributes()
    script.compile()
    batch = script.batch(0)
    with compare_to_float32(script.net) if compared else nullcontext() as comparison:
        output, _ = _run(script, batch)
    results = Results(output, _gradient(script, lambda weight: weight.grad), {})
    computed = {"results": digest(*filter(torch.is_tensor, results)), "buffers": digest(*script.net.buffers())}
    return results, computed | state_since(before), Told.by(comparison) if compared else None


def _references(program):
    """The same pass without the package: eagerly, in the float32 run, and on a float32 copy of the model."""
    with torch.compiler.set_stance("force_eager"):
        script = Script(program)
        batch = script.batch(0)
        try:
            with Draws().recording() as draws:
                output, modules = _run(script, batch, records=True)
        except TypeError as error:  # from the backward pass of `torch.cond`
            return f"torch cannot run it eagerly ({error})"
        eager = Results(output, None, modules)

        widened = None if program.has("fp8") or program.has("draws") else _float32_copy(program, batch)
        script = Script(program)
        try:
            run = run_in_float32(lambda: _run(script, batch, records=True), models=[script.net], draws=draws)
        except NoFloat32Run as reason:  # as for a module on another thread
            return (eager, widened, None) if widened else str(reason)
        return eager, Results(run.output[0], _gradient(script, run.gradients.get), run.output[1]), widened


def _float32_copy(program, batch):
    script = Script(program)
    script.program = replace(program, precision="32-true")
    script.net.float()
    output, modules = _run(script, [part.float() if part.is_floating_point() else part for part in batch], records=True)
    return Results(output, _gradient(script, lambda weight: weight.grad), modules)


def _run(script, batch, *, records=False):
    """One pass. Returns the model's output, and if it `records`, every module's."""
    modules = {}

    def record(name, output):
        output = output[0] if isinstance(output, tuple) else output
        if not torch._C._functorch.is_functorch_wrapped_tensor(output):
            modules.setdefault(name.replace("._orig_mod", ""), []).append(output.detach().flatten().double())

    hooks = [
        module.register_forward_hook(lambda module, args, output, name=name: record(name, output))
        for name, module in script.net.named_modules()
        if records and not hasattr(module, "_orig_mod") and "parametrizations" not in name
    ]
    script.net.train(script.program.trains)
    with torch.set_grad_enabled(script.program.trains):
        output, loss = script.forward(*batch)
    for hook in hooks:
        hook.remove()  # or a checkpoint would call them again
    if script.program.trains:
        loss.backward()
    return output.detach(), modules


def _gradient(script, gradient_of):
    gradients = [gradient.flatten().double() for gradient in map(gradient_of, script.weights) if gradient is not None]
    return torch.cat(gradients) if gradients else None
