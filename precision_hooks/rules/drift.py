"""Rules on a precision that changes along the way."""

from ..facts import Change, Resumed, RoundedState, Run
from ..policy.precision import SPELLINGS
from ..util.names import count
from .base import Findings, Rule, by_model
from .wording import ask_for, dtypes, pass_option

DRIFT = Rule(
    "precision-drift",
    "A dtype, autocast or the matmul level changes in mid-run.",
    what="""Mid-run, the dtype of a parameter, the float32 matmul level or autocast changed, or float32 weights were
        cast to 16 bits and back. A spawned rank that lost its parent's matmul level counts too.""",
    why="""A cast down and back leaves every dtype right, and throws away all the small updates since the last one.
        Libraries change the matmul level when they are imported.""",
    example="""
        evaluate(model.bfloat16())
        model.float()
    """,
    fix="Cast a copy, or evaluate under autocast. Set the matmul level once, with `matmul_precision`.",
    limits="""Casts after the last step pass, since exporting does that. A round trip is not sought in flattened
        weights, nor seen if it is copied into `.data`. Of autocast, only the framework's own is followed, and a
        block left open around the step.""",
)

RESUME = Rule(
    "resume-mismatch",
    "A run resumes in another precision than it was saved in.",
    what="""The checkpoint that training resumes from was written under another precision. Or optimizer state that the
        optimizer keeps in float32 came back with only the bits of a 16-bit dtype.""",
    why="Weights and optimizer state are cast without a word, and the loss scaler's state is dropped or missing.",
    example='Trainer(precision="bf16-true").fit(model, ckpt_path=saved_under_bf16_mixed)',
    fix="""Resume under the checkpoint's precision, and save and load optimizer state in float32. Turn the rule off if
        you mean the change.""",
    limits="""Only checkpoints written under the guard record their precision; others go in `not_checked`. State is
        judged at the first update, if the framework loaded the checkpoint. Quantized state is not judged. Accelerate
        does not say how many steps a checkpoint holds, and SGD's momentum is a single gradient after one step: where
        both have only 16 bits, it goes in `not_checked`.""",
)

_CHANGES = {
    "dtype": (
        "{tensors} changed from {before} to {after} by step {step:,}",
        "the rest of the run trains in another precision",
        "cast a copy (copy.deepcopy(model).to(...)) or use autocast, and leave the live model as it is",
    ),
    "round trip": (
        "{tensors} went from {before} to {after} and back before step {step:,}",
        "each round trip throws away the small updates since the last one",
        "evaluate or save a copy (copy.deepcopy(model).to(...)), or evaluate under autocast",
    ),
    "matmul": (
        "the float32 matmul level changed from {before} to {after} by step {step:,}",
        "every float32 matmul now keeps another number of bits",
        "put the code that changes it inside `with precision_hooks.set_float32_matmul_precision(...):`, which restores",
    ),
    "spawn": (
        "the float32 matmul level is {after} in the spawned ranks, but was {before} in their parent",
        "a spawned process does not inherit torch's flags",
        "{set_level}",
    ),
    "autocast": (
        "autocast changed from {before} to {after} by step {step:,}",
        "the rest of the run computes in another precision",
        "leave the framework's autocast in place: unwrap_model needs keep_fp32_wrapper=True, and every block its end",
    ),
}


@DRIFT.check
def changed(fact: Change, run: Run) -> Findings:
    if fact.kind == "spawn" and run.options.matmul_precision:
        return
    for tensors in by_model(t for t in fact.tensors if not run.excludes(t)) if fact.tensors else [[]]:
        words = {**fact._asdict(), "tensors": count(len(tensors), "parameter")}
        words["set_level"] = pass_option("matmul_precision", fact.before, run)
        message, why, fix = (text.format(**words) for text in _CHANGES[fact.kind])
        yield DRIFT.finding(message, why=why, fix=fix, about=tensors)


@RESUME.check
def resumed_differently(fact: Resumed, run: Run) -> Findings:
    if fact.saved != str(run.precision):
        saved = ask_for(SPELLINGS[fact.saved], run) if fact.saved in SPELLINGS else fact.saved
        yield RESUME.finding(
            f"the checkpoint was written under {fact.saved}, and this run is {run.precision}",
            why="weights and optimizer state are cast without a word, and the loss curve will not continue as it was",
            fix=f"resume with {saved}; or, if you mean it, {pass_option('severity', {RESUME.name: 'off'}, run)}",
        )


@RESUME.check
def state_came_back_rounded(fact: RoundedState, run: Run) -> Findings:
    if fact.dtypes:
        yield RESUME.finding(
            f"{fact.optimizer}'s state came back from the checkpoint rounded to {dtypes(fact.dtypes.values())}: "
            + ", ".join(map(str, fact.dtypes)),
            why="the optimizer keeps it in float32, so the run does not go on from where it stopped",
            fix="torch's load_state_dict casts state to the weights' dtype: override it in the optimizer, "
            "and put the saved float32 tensors back after it"
            if fact.is_cast_on_load
            else "save optimizer state in float32, and load it while the weights are float32",
            explained_by=lambda cause: cause.rule == RESUME.name,
        )
