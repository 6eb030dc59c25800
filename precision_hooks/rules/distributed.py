"""Rules on what ranks do together."""

from collections import defaultdict

import torch

from ..facts import GradientSum, Named, RankStates, Run
from ..policy.formats import is_16_bit
from ..report.finding import describe_ranks
from ..util.names import count
from .base import Findings, Rule, by_model
from .wording import dtypes, mixed, name_of, pass_option

MISMATCH = Rule(
    "rank-mismatch",
    "The ranks disagree on a dtype or a setting.",
    severity="error",
    what="Ranks disagree on the precision, on the float32 matmul level, or on the dtype of a tensor that they share.",
    why="Collectives on different dtypes hang or mix up bytes, and replicas that compute differently drift apart.",
    example="""
        if trainer.is_global_zero:
            torch.set_float32_matmul_precision("high")
    """,
    fix="Run the same set-up on every rank. The `matmul_precision` option sets the level on all of them.",
    limits="""Two tensors count as shared when model, name and shape agree, so pipeline stages do not disagree.
        `exclude` does not apply.""",
)

SUM = Rule(
    "low-precision-sum",
    "Many gradients are added up in 16 bits.",
    what="""Gradients are summed in 16 bits over 64 or more terms: data-parallel ranks times accumulated batches. Ranks
        add up in the reduce dtype, and batches in the dtype in which the gradient waits for the next.""",
    why="Once the sum is a few hundred times larger than a term, bfloat16 drops the term altogether.",
    example='Trainer(precision="bf16-true", accumulate_grad_batches=256)',
    fix="""Keep the weights, and so the gradients, in float32. Under FSDP set `fsdp_reduce_dtype="float32"`, and
        under FSDP1 also leave out `no_sync`. Under DeepSpeed set `communication_data_type`
        and `grad_accum_dtype` to `fp32`.""",
    limits="Of DDP's communication hooks, only torch's own 16-bit compression is recognised.",
    explained_by=("param-dtype",),
    applies=lambda run: run.uses_16_bits,
)

_MANY_TERMS = 64


@MISMATCH.check
def disagree(fact: RankStates, run: Run) -> Findings:
    settings: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    tensors: dict[tuple[str, str, str], dict[str, list[list[int]]]] = defaultdict(lambda: defaultdict(list))
    for ranks, state in fact.states:
        for key, value in state.settings.items():
            settings[key][value] += ranks
        for model, stored in state.tensors.items():
            for name, (shape, dtype) in stored.items():
                tensors[model, name, shape][dtype].append(ranks)
    for key, values in settings.items():
        if len(values) > 1:
            yield MISMATCH.finding(
                f"the ranks disagree on the {key}: {_who_has(values)}",
                why="replicas that compute differently drift apart",
                fix="set it on every rank, outside any `if rank == 0`"
                + (f"; the guard's {name_of('matmul_precision', run)} option does that" if "matmul" in key else ""),
            )
    split = {(model, name): found for (model, name, _), found in tensors.items() if len(found) > 1}
    for items in by_model(Named(model, (name,), ()) for model, name in split):
        first = split[str(items[0].model), items[0].name]
        holders = {dtype: [rank for ranks in groups for rank in ranks] for dtype, groups in first.items()}
        yield MISMATCH.finding(
            f"the ranks disagree on the dtype of {count(len(items), 'tensor')}: {_who_has(holders)}",
            why="collectives on different dtypes hang, or mix up their bytes",
            fix="load and cast the model in the same way on every rank",
            about=items,
        )


@SUM.check
def summed_coarsely(fact: GradientSum, run: Run) -> Findings:
    engine = run.engine

    def stages(dtype: torch.dtype) -> dict[str, tuple[int, torch.dtype]]:
        over_ranks = (engine.ranks, engine.reduced or dtype) if engine else (1, dtype)
        over_batches = (fact.batches, fact.held_in or (engine and engine.accumulated) or dtype)
        both = {"ranks": over_ranks, "accumulated batches": over_batches}
        return {what: (terms, used) for what, (terms, used) in both.items() if terms > 1 and is_16_bit(used)}

    terms = {d: torch.Size([n for n, _ in stages(d).values()]).numel() for d in {t.dtype for t in fact.tensors}}
    for tensors in by_model(t for t in fact.tensors if terms[t.dtype] >= _MANY_TERMS and not run.excludes(t)):
        coarse = stages(tensors[0].dtype)
        used = [dtype for _, dtype in coarse.values()]
        if run.traits.has_json_config:
            fix = 'set "communication_data_type": "fp32" and "data_types": {"grad_accum_dtype": "fp32"} in its JSON'
        elif is_16_bit(tensors[0].dtype) and not (run.is_sharded and fact.batches < _MANY_TERMS):
            fix = f"{mixed(used[0], run)}, so that gradients are float32 too; or add up fewer batches"
        elif run.traits.fsdp_version == 1 and fact.held_in and fact.batches > 1:
            fix = "reduce the gradients after every batch: leave out no_sync, or pass Accelerate's "
            fix += "GradientAccumulationPlugin sync_each_batch=True; or use FSDP2, with a float32 reduce dtype"
        elif run.is_sharded:
            fix = f"{pass_option('fsdp_reduce_dtype', 'float32', run)}, or give FSDP a precision_hooks.fsdp_policy(...)"
        else:
            fix = "remove DDP's 16-bit communication hook"
        yield SUM.finding(
            f"gradients are summed in {dtypes(used)} over {terms[tensors[0].dtype]:,} terms "
            f"({' times '.join(f'{number:,} {what}' for what, (number, _) in coarse.items())})",
            why="the larger the sum grows, the more of each further term is rounded away",
            fix=fix,
            about=tensors,
        )


def _who_has(values: dict[str, list[int]]) -> str:
    ordered = sorted(values.items(), key=lambda item: min(item[1]))
    return "; ".join(f"{value} on rank{'s' * (len(ranks) > 1)} {describe_ranks(ranks)}" for value, ranks in ordered)
