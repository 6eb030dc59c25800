"""Rules on values that 16 bits cannot hold."""

import math

import torch

from ..facts import (
    BufferCasts,
    InputCast,
    InputCollapse,
    LogProbabilities,
    Named,
    RangeCast,
    Run,
    RunningStatistics,
    TensorInfo,
)
from ..policy.precision import dtype_name
from ..util.names import count
from .base import Findings, Rule, by_model
from .wording import are, autocast_off, dtypes, either, mixed, name_of, pass_option, pass_patterns

BUFFER_ROUNDED = Rule(
    "buffer-rounded",
    "A cast changed the values of a buffer.",
    what="""The framework's cast changed the values of a buffer, dropped its imaginary part, or left running statistics
        in 16 bits.""",
    why="""Buffers hold constants that later math magnifies: rotary frequencies rounded to bfloat16 give cosines that
        are off by up to 2 at position 8,192. Running statistics stop following the data.""",
    example='Trainer(precision="bf16-true").fit(llama)  # casts rotary_emb.inv_freq',
    fix='Name the buffers in `keep_fp32`. Under FSDP1, `fsdp_buffer_dtype="float32"` keeps them all.',
    limits="""Large buffers are sampled. Mask values of -10,000 and below do not count. A buffer that you rounded
        yourself before the framework got it is not seen.""",
    applies=lambda run: run.uses_16_bits,
)

INPUT_ROUNDED = Rule(
    "input-rounded",
    "The cast of the batch merged distinct values.",
    what="""The framework's cast of the batch merged distinct whole numbers, such as timesteps, ids or labels; or it
        flattened real values that lie close together and far from zero, such as prices or coordinates.""",
    why="bfloat16 holds whole numbers only up to 256, and float16 up to 2,048. 1,000 timesteps become 507.",
    example='batch = {"t": torch.arange(1000.0)}  # a float tensor, which bf16-true casts',
    fix="""Put whole numbers in the batch as integer tensors, which no framework casts. Centre real values in the data
        set.""",
    limits="""Real values count if they lie beyond 4 and rounding takes over a quarter of their spread: in the whole
        tensor, in one column, or in most samples. What FSDP and DeepSpeed cast by themselves is named by its place
        among the module's arguments.""",
    applies=lambda run: run.uses_16_bits,
)

INTEGERS_ROUNDED = Rule(
    "integers-rounded",
    "Positions are put in a dtype that cannot tell them apart.",
    what="Inside the step, a range of whole numbers (positions) was put in a dtype that cannot tell them apart.",
    why="In bfloat16, 4,096 positions become 769, so neighbouring tokens get the same position.",
    example="angles = torch.arange(4096.0)[:, None] @ frequencies[None]  # autocast lowers the matmul",
    fix="Do that math in float32, inside `torch.autocast(device, enabled=False)`, and cast only its result.",
    limits="""Only evenly spaced values count as a range. Tables built before the step are not seen. A length that first
        comes after the watched steps gets [a watched pass of its own](whole-run.md#longer-inputs).""",
    applies=lambda run: run.uses_16_bits,
)

LOSS = Rule(
    "low-precision-loss",
    "Log-probabilities over many classes are computed in 16 bits.",
    what="Log-probabilities over 1,024 or more classes were computed in 16 bits, on the way to a gradient.",
    why="""Near -10, bfloat16 has steps of 0.06, which is more than the differences that a loss is after. FSDP2,
        DeepSpeed and the `-true` precisions bring no autocast that would lift the loss to float32.""",
    example="loss = F.cross_entropy(logits, labels)  # under bf16-true",
    fix='Call the loss on `logits.float()`, or pass `fp32_ops=["cross_entropy"]`.',
    limits="""Under a GPU's autocast the rule is silent: there torch's own `cross_entropy` takes its log-softmax in 16
        bits, and every mixed run would be flagged. Other libraries' fused kernels are not seen.""",
    applies=lambda run: run.uses_16_bits,
)

_FEWEST_CHANGED = 3  # whole numbers that became a neighbour. One or two may be special values, such as a padding id
_LOST_SPREAD = 0.25  # ordinary data lose under a hundredth of their spread to a cast
_FEWEST_DISTINCT = 8  # values; fewer say nothing of a spread
_MANY_CLASSES = 1024  # from here on a log-probability lies below -6.9, where bfloat16's steps are 0.03 or more


@BUFFER_ROUNDED.check
def cast_changed_values(fact: BufferCasts, run: Run) -> Findings:
    for buffers in by_model(buffer for buffer in fact.made_real if not run.excludes(buffer)):
        yield BUFFER_ROUNDED.finding(
            f"the cast to {dtypes(b.dtype for b in buffers)} dropped the imaginary part of "
            f"{count(len(buffers), 'complex buffer')}",
            why="Module.to casts complex tensors too, and keeps only their real part",
            fix=either(
                mixed(run.precision.compute_dtype, run),
                "hold them as plain attributes, not buffers, and move them to the device in forward",
            ),
            about=buffers,
        )
    changed = {id(buffer): (dtype, error) for buffer, dtype, error in fact.casts if error and not run.excludes(buffer)}
    for buffers in by_model(buffer for buffer, _, _ in fact.casts if id(buffer) in changed):
        yield BUFFER_ROUNDED.finding(
            f"the cast to {dtypes(changed[id(b)][0] for b in buffers)} changed the values of "
            f"{count(len(buffers), 'buffer')} by up to {max(changed[id(b)][1] for b in buffers):.2%}",
            why="an error in a frequency or a schedule grows with the position or the step",
            fix=_keep(buffers, run),
            about=buffers,
        )


@BUFFER_ROUNDED.check
def statistics_are_coarse(fact: RunningStatistics, run: Run) -> Findings:
    for buffers in by_model(buffer for buffer in fact.tensors if not run.excludes(buffer)):
        yield BUFFER_ROUNDED.finding(
            f"{count(len(buffers), 'buffer')} of running statistics {are(len(buffers))} updated "
            f"in {dtypes(buffer.dtype for buffer in buffers)}",
            why="small corrections round to nothing, so the statistics settle at the wrong values",
            fix=_keep(buffers, run),
            about=buffers,
        )


@INPUT_ROUNDED.check
def batch_merged(fact: InputCast, run: Run) -> Findings:
    numbers, item = fact.numbers, Named(None, (fact.name,), ())
    if run.excludes(item):
        return
    if numbers.distinct_after < numbers.distinct:
        result = f"{numbers.distinct:,} distinct whole numbers became {numbers.distinct_after:,}"
    elif numbers.changed >= _FEWEST_CHANGED and numbers.gap < numbers.spacing:  # too few here to meet each other
        result = f"{numbers.changed:,} of {numbers.distinct:,} whole numbers became a neighbour"
    else:
        return
    yield INPUT_ROUNDED.finding(
        f"in the cast of the batch to {dtype_name(numbers.dtype)}, {result}",
        why=f"near {numbers.largest:,}, the dtype's values are {numbers.spacing:g} apart",
        fix="put them in the batch as an integer tensor (.long()), and convert inside the step with .float()",
        about=[item],
    )


@INPUT_ROUNDED.check
def batch_collapsed(fact: InputCollapse, run: Run) -> Findings:
    item = Named(None, (fact.name,), ())
    have_merged = fact.distinct >= max(_FEWEST_DISTINCT, 2 * fact.distinct_after)
    if fact.error > _LOST_SPREAD and have_merged and not run.excludes(item):
        yield INPUT_ROUNDED.finding(
            f"in the cast of the batch to {dtype_name(fact.dtype)}, {fact.distinct:,} distinct values"
            f"{f' in {fact.part}' if fact.part else ''} became {fact.distinct_after:,}",
            why=f"they lie near {fact.mean:,.4g}, where rounding takes {min(1, fact.error):.0%} of their spread",
            fix="subtract their mean in the data set, before the framework casts the batch",
            about=[item],
        )


@INTEGERS_ROUNDED.check
def positions_merged(fact: RangeCast, run: Run) -> Findings:
    numbers, module = fact.numbers, fact.site.module
    if numbers.distinct_after < numbers.distinct and not (module and run.excludes(module)):
        yield INTEGERS_ROUNDED.finding(
            f"{numbers.distinct:,} positions became {numbers.distinct_after:,} in {dtype_name(numbers.dtype)}",
            why=f"near {numbers.largest:,}, the dtype's values are {numbers.spacing:g} apart",
            fix=f"build the range and do its math in float32, inside {autocast_off(run)}, and cast only the result",
            at=fact.site,
        )


@LOSS.check
def log_probabilities(fact: LogProbabilities, run: Run) -> Findings:
    if fact.classes >= _MANY_CLASSES and not (fact.site.module and run.excludes(fact.site.module)):
        gap = torch.finfo(fact.dtype).eps * 2 ** int(math.log2(math.log(fact.classes)))
        yield LOSS.finding(
            f"log-probabilities over {fact.classes:,} classes were computed in {dtype_name(fact.dtype)}",
            why=f"at that size they are rounded to steps of {gap:.2g}",
            fix="compute the loss from logits.float()",
            at=fact.site,
        )


def _keep(buffers: list[TensorInfo], run: Run) -> str:
    keep = pass_patterns("keep_fp32", buffers, run)
    if run.traits.casts_buffers and run.weight_dtype == torch.float32:
        return either(pass_option("fsdp_buffer_dtype", "float32", run), keep)
    keep = keep or f"name them in the guard's {name_of('keep_fp32', run)}"
    return keep if run.is_sharded else either(keep, mixed(run.precision.compute_dtype, run))
