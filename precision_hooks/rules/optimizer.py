"""Rules on whether the optimizer's work reaches the weights."""

import math

import torch

from ..facts import Run, StaleCache, Strays, TensorInfo, ZeroGradientStep
from ..policy.fp8 import is_torchao_class
from ..util.names import count
from .base import Findings, Rule, by_model
from .fp8_wording import is_converted_by_accelerate
from .wording import are, either, mixed

EPS_UNDERFLOW = Rule(
    "eps-underflow",
    "The optimizer's epsilon is zero in float16.",
    severity="error",
    what="""The optimizer's epsilon rounds to zero in the dtype that it computes in. A float16 copy of the optimizer
        takes one step on a zero gradient and gives NaN, where a float32 copy does not.""",
    why="The smallest float16 value is 6e-8. With `eps=1e-8`, the first small gradient divides by zero.",
    example="torch.optim.AdamW(model.half().parameters())",
    fix="Set `eps=1e-4`, use a fused optimizer, which computes in float32, or keep the weights in float32.",
    limits="An optimizer that needs a closure or cannot be rebuilt goes in `not_checked`.",
    explained_by=("param-dtype",),
)

STALE_OPTIMIZER = Rule(
    "stale-optimizer",
    "The optimizer steps tensors that the model no longer has.",
    severity="error",
    what="""The optimizer steps tensors that are no longer the model's and get no gradient, while parameters of the
        model get gradients and belong to no optimizer, and neither moves in the watched steps.
        If no shapes match between the two, this is a warning.""",
    why="Those parameters never train, and nothing fails.",
    example="""
        optimizer = torch.optim.AdamW(model.parameters())
        model.load_state_dict(float32_state, assign=True)  # new tensors
    """,
    fix="""Build the optimizer after the last cast, load or wrap that replaces parameters. Accelerate's fp8 replaces
        them in `prepare`, unless it has FSDP2 or `AORecipeKwargs(enable_fsdp_float8_all_gather=False)`.""",
    limits="Parameters pass if the optimizer moves copies of them, such as float32 masters.",
)

STEP_UNDER_AUTOCAST = Rule(
    "step-under-autocast",
    "Autocast keeps using the weights from before the update.",
    severity="error",
    what="Autocast's cache of cast weights outlives the optimizer step, so the forward pass keeps the old weights.",
    why="The cache is emptied only when the outermost autocast block ends. Until then, the model does not learn.",
    example="""
        with accelerator.autocast():
            for batch in loader:
                ...
                optimizer.step()
    """,
    fix="Put only the forward pass and the loss inside the block.",
    limits="It takes two watched steps. A block that ends after each step, as in Lightning, is sound and passes.",
    applies=lambda run: run.precision.weight_dtype != run.precision.compute_dtype,
)


@EPS_UNDERFLOW.check
def divides_by_zero(fact: ZeroGradientStep, run: Run) -> Findings:
    for tensors in by_model(tensor for tensor in fact.tensors if not run.excludes(tensor)):
        eps = f"eps={fact.eps:g}" if fact.eps else "epsilon"
        yield EPS_UNDERFLOW.finding(
            f"{fact.optimizer}'s {eps} is zero in float16, which it computes in for {count(len(tensors), 'tensor')}",
            why="the first small gradient divides by zero, and turns its weight into inf or NaN",
            fix=either("set eps=1e-4", "use a fused optimizer", mixed(torch.float16, run)),
            about=tensors,
            evidence=["a small copy of the optimizer made NaN from a zero gradient"],
        )


@STALE_OPTIMIZER.check
def steps_orphans(fact: Strays, run: Run) -> Findings:
    shapes = set(fact.orphan_shapes)
    masters = set(fact.master_shapes)
    if sum(map(math.prod, fact.master_shapes)) >= sum(tensor.size for tensor in fact.unowned):  # flat masters
        return
    for tensors in by_model(tensor for tensor in fact.unowned if tensor.shape not in masters):
        were_replaced = run.is_sharded or any(tensor.shape in shapes for tensor in tensors)
        yield STALE_OPTIMIZER.finding(
            f"{count(len(tensors), 'parameter')} with a gradient {are(len(tensors))} in no optimizer, while "
            f"{fact.optimizer} steps {count(len(fact.orphan_shapes), 'tensor')} that the model no longer has",
            why="the model's parameters were replaced after the optimizer was built, so they never train",
            fix=_how_to_keep_them(tensors, run),
            about=tensors,
            severity=None if were_replaced else "warning",
        )


def _how_to_keep_them(tensors: list[TensorInfo], run: Run) -> str:
    """For its fp8 all-gather, torchao wraps each converted weight in a new parameter."""
    if run.is_sharded or not all(any(map(is_torchao_class, tensor.classes)) for tensor in tensors):
        return "build the optimizer after the last cast, load_state_dict(assign=True) or wrap"
    if is_converted_by_accelerate(run):
        in_script = "pass Accelerator(kwargs_handlers=[AORecipeKwargs(enable_fsdp_float8_all_gather=False)])"
        in_environment = "set ACCELERATE_FP8_ENABLE_FSDP_FLOAT8_ALL_GATHER=false"
        if not run.settings.wording.builds_accelerator:
            return f"{in_environment}, since only FSDP2 needs the fp8 all-gather"
        is_from_script = "Accelerator(" in run.settings.requests[-1].source  # and not the launcher's
        ways = (in_script, in_environment) if is_from_script else (in_environment, in_script)
        return f"{either(*ways)}. Only FSDP2 needs the fp8 all-gather; a Float8LinearConfig of your own overrules both"
    return either(
        "build the optimizer after convert_to_float8_training",
        "use Float8LinearConfig(enable_fsdp_float8_all_gather=False), since only FSDP2 needs the fp8 all-gather",
    )


@STEP_UNDER_AUTOCAST.check
def keeps_old_weights(fact: StaleCache, run: Run) -> Findings:
    for tensors in by_model(fact.tensors):
        yield STEP_UNDER_AUTOCAST.finding(
            f"one autocast block spans several optimizer steps, so the forward pass keeps the old values of "
            f"{count(len(tensors), 'weight')}",
            why="autocast empties its cache of cast weights only when the outermost block ends",
            fix="put only the forward pass and the loss inside the autocast block, not the loop",
            about=tensors,
            evidence=[f"the step is at {fact.line}"] if fact.line else [],
        )
