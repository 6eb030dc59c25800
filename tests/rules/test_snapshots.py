"""Every rule, from facts to the whole text of its findings. `--snapshot-update` accepts a change of wording."""

import dataclasses

import pytest

from precision_hooks import facts as f
from precision_hooks.facts.fp8 import Fp8Cast, Fp8Values, StoredFp8
from precision_hooks.facts.kept import Bypass, KeptButLowered
from precision_hooks.policy.devices import Support
from precision_hooks.policy.formats import FLOAT8_E4M3 as E4M3
from precision_hooks.policy.fp8 import Obstacle
from precision_hooks.policy.precision import BF16_MIXED, FP8, FP16_MIXED, FP32, FP64
from precision_hooks.rules import RULES
from tests.facts import model, run_in, tensor
from tests.support import BF16, FP16

MIXED, TRUE, HALF = run_in("bf16-mixed"), run_in("bf16-true"), run_in("16-mixed", settings={"has_scaler": True})
SITE = f.Site(f.Named("Net", ("layer",), ()), "train.py:12")
WEIGHT, NORM = tensor(), tensor("norm.weight", shape=(8,))
FROZEN = tensor("embed.weight", shape=(99, 8), requires_grad=False, trained=False)
BUFFER = tensor("rotary.inv_freq", is_buffer=True, trained=False)
WIDE = FP32.weight_dtype
FSDP, DEEPSPEED = f.Engine("FSDP2", 64, (BF16,), BF16, BF16), f.Engine("DeepSpeed", 64, (FP16,), FP16, master=WIDE)
POSITIONS = f.WholeNumbers(BF16, distinct=1000, distinct_after=507, changed=493, largest=999, gap=1, spacing=4)
COS, CAST = f.OpCall("cos", SITE, WIDE), f.OpCall("cast", f.Site(None, "train.py:9"), BF16)
LINEAR, CLAMP = f.OpCall("linear", SITE, FP16), f.OpCall("clamp", f.Site(None, "train.py:20"), FP16)
LAYER = f.Region(("layer",), ("layer",), ("", "layer", "head"))
JUMP = f.Amplification(COS, 0.0017, 0.32, None, (CAST,), (CAST,), True, (SITE.module,), None)
OVERFLOW = f.HiddenOverflow(LINEAR, 0.4, CLAMP, 0.9, False, (SITE.module,), LAYER)
IN_FP8 = dataclasses.replace(run_in("fp8"), fp8=f.Fp8Use(is_asked=True))
EXPERTS = f.LayerWork(
    f.Named("Net", ("experts",), ()), 800, 0, False, Obstacle("its experts are in one tensor", "split them")
)
KEPT, FIRST_GRADIENT = run_in("bf16-mixed", fp32_modules="layer"), f.GradientAtStep(1, 0.004, 2.0)


def ranks_with(*states):
    return f.RankStates([([rank], f.RankState(*state)) for rank, state in enumerate(states)])


# For each rule: the facts that give a finding, and one that gives none.
CASES = {
    "missing-fp8-scale": (
        [
            (Fp8Values([StoredFp8(SITE, E4M3, 448, 1, 2900)], []), IN_FP8),
            (Fp8Values([], [Fp8Cast(SITE, E4M3, 0.004, 0.6, 0), Fp8Cast(SITE, E4M3, 448, 0, 0.3)]), IN_FP8),
        ],
        (Fp8Values([StoredFp8(SITE, E4M3, 448, 0.002, 2900)], [Fp8Cast(SITE, E4M3, 448, 0.6, 0)]), IN_FP8),
    ),
    "float16-headroom": (
        [(f.Float16Growth(f.LargestActivation(31_000.0, FP16, SITE), 4000, 520.0, 1), HALF)],
        (f.Float16Growth(f.LargestActivation(31_000.0, FP16, SITE), 4000, 25_000.0, 1), HALF),
    ),
    "gradient-rounded": (
        [(f.GradientDrift(FIRST_GRADIENT, f.GradientAtStep(400, 1.4, 1.5, SITE)), MIXED)],
        (f.GradientDrift(FIRST_GRADIENT, f.GradientAtStep(400, 1.4, 0.001, SITE)), MIXED),
    ),
    "unsupported-precision": (
        [
            (f.DeviceSupport(FP64, Support("unsupported", "Metal has no float64"), ("32-true", "16-mixed")), MIXED),
            (f.Engine("DDP", 8, nccl=(2, 9, 9)), TRUE),
        ],
        (f.DeviceSupport(FP64, Support("native", "has it"), ()), MIXED),
    ),
    "backward-autocast": (
        [(f.BackwardAutocast([SITE], FP16, float("inf")), HALF), (f.BackwardAutocast([SITE], BF16, 0.4), MIXED)],
        (f.BackwardAutocast([SITE], BF16, 0.01), MIXED),
    ),
    "decision-rounded": (
        [
            (f.ChangedChoice(COS._replace(name="topk"), "top-2 picks", 60, 128, 128, False, (LINEAR,), ()), MIXED),
            (f.ChangedChoice(CLAMP, "clips", 1, 1, 8, True, (CAST,), ()), MIXED),
        ],
        (f.ChangedChoice(COS._replace(name="topk"), "top-2 picks", 6, 128, 128, False, (LINEAR,), ()), MIXED),
    ),
    "result-rounded": (
        [
            (f.RoundedResult(CAST, CAST, 101_000.0, 0.4, 0, ()), MIXED),
            (f.RoundedResult(CAST, CAST, 256.0, 0.5, 1000, ()), MIXED),
            (f.RunningSum(CAST, 500), MIXED),
        ],
        (f.RoundedResult(CAST, CAST, 101_000.0, 0.01, 0, ()), MIXED),
    ),
    "frozen-weights-drift": (
        [(f.FrozenChange([FROZEN], 100, 0.02, 800, 1000), MIXED)],
        (f.FrozenChange([FROZEN], 100, 0.02, 260, 1000), MIXED),
    ),
    "emulated-precision": (
        [
            (f.DeviceSupport(BF16_MIXED, Support("emulated", "compute capability 7.0"), ()), MIXED),
            (f.DeviceSupport(FP8, Support("emulated", "has no fp8 units"), ()), IN_FP8),
        ],
        (f.DeviceSupport(BF16_MIXED, Support("native", "has it"), ()), MIXED),
    ),
    "precision-ignored": (
        [
            (f.Matmuls({BF16: 6}, {BF16: 800}, SITE, "", {"bfloat16": 1.0}, [EXPERTS]), IN_FP8),
            (
                f.Matmuls(
                    {BF16: 6},
                    {BF16: 800},
                    SITE,
                    "",
                    {"bfloat16": 0.8, "float8": 0.2},
                    [EXPERTS, f.LayerWork(SITE.module, 200, 200)],
                ),
                IN_FP8,
            ),
            *((KeptButLowered((SITE.module,), LINEAR._replace(dtype=BF16), bypass), KEPT) for bypass in Bypass),
            (f.Requests((f.Request(f.OPTION, BF16_MIXED), f.Request("the script", FP16_MIXED))), HALF),
            (f.Requests((f.Request("the variable", FP32, "set it to bf16", misspelt="BF16"),)), MIXED),
            (f.Matmuls({WIDE: 6}, {WIDE: 600}, SITE), MIXED),
            (f.Matmuls({FP16: 6}, {FP16: 600}, SITE, "some ops could not be seen"), TRUE),
            (f.Matmuls({BF16: 2, WIDE: 6}, {BF16: 900, WIDE: 100}, SITE), run_in("32-true")),
            (f.Replicas(BF16, {FP16: 600}), MIXED),
            (model(NORM, engine=FSDP), run_in("bf16-true", keep_fp32="norm")),
        ],
        (f.Matmuls({WIDE: 6, BF16: 1}, {WIDE: 600, BF16: 1}, SITE), MIXED),
    ),
    "unused-pattern": (
        [(f.PatternUse("exclude", ("'typo'",)), MIXED), (f.PatternUse("fp32_ops", ("softmax",)), MIXED)],
        (f.PatternUse("exclude", ()), MIXED),
    ),
    "param-dtype": (
        [
            (model(WEIGHT, NORM), MIXED),
            (model(WEIGHT, is_guess=True), MIXED),
            (model(WEIGHT, tensor("norm.weight", WIDE, (8,))), TRUE),
            (model(WEIGHT, loader="transformers"), MIXED),
            (model(tensor(dtype=FP16)), HALF),
            (model(FROZEN, NORM, loader="peft"), MIXED),
            (model(tensor(dtype=WIDE), NORM), TRUE),
            (model(WEIGHT, tensor("norm.weight", WIDE, trained=False)), TRUE),
        ],
        (model(FROZEN, tensor(dtype=WIDE)), MIXED),
    ),
    "rank-mismatch": (
        [
            (ranks_with(({"float32 matmul level": "high"}, {}), ({"float32 matmul level": "highest"}, {})), MIXED),
            (ranks_with(({}, {"Net": {"w": ("2", "float32")}}), ({}, {"Net": {"w": ("2", "bfloat16")}})), MIXED),
        ],
        (ranks_with(({}, {"Net": {"w": ("2", "float32")}}), ({}, {"Net": {"w": ("3", "bfloat16")}})), MIXED),
    ),
    "low-precision-sum": (
        [
            (f.GradientSum(64, [WEIGHT]), TRUE),
            (f.GradientSum(2, [tensor(dtype=WIDE)]), run_in("bf16-mixed", FSDP)),
            (f.GradientSum(1, [WEIGHT]), run_in("16-mixed", DEEPSPEED)),
        ],
        (f.GradientSum(63, [WEIGHT]), TRUE),
    ),
    "lost-updates": (
        [
            (f.LostMerge([FROZEN], 0.989), MIXED),
            (f.Updates("AdamW", [(NORM, 1.0, 1e-3), (WEIGHT, 0.1, 1e-3)]), TRUE),
            (f.Updates("AdamW", [(NORM, 1.0, 2e-4), (WEIGHT, 0.4, 2e-4)]), TRUE),
            (f.UpdatesSoFar("AdamW", 200, 0.42, [(NORM, 1.0), (WEIGHT, 0.4)]), TRUE),
            (f.LostDecay("AdamW", 100, 0.01, [WEIGHT]), TRUE),
        ],
        (f.Updates("AdamW", [(WEIGHT, 0.1, 1e-3)]), TRUE),
    ),
    "stalled-average": (
        [(f.Average([FROZEN], 100, 90, 100), MIXED), (f.Average([WEIGHT], 100, 90, 100, is_named=False), MIXED)],
        (f.Average([FROZEN], 100, 10, 100), MIXED),
    ),
    "eps-underflow": (
        [(f.ZeroGradientStep("AdamW", 1e-8, [tensor(dtype=FP16)]), run_in("16-true"))],
        (f.ZeroGradientStep("AdamW", 1e-8, [tensor(dtype=FP16)]), run_in("16-true", exclude="layer")),
    ),
    "stale-optimizer": (
        [(f.Strays("AdamW", [(8, 8)], [WEIGHT]), MIXED), (f.Strays("AdamW", [(3,)], [WEIGHT]), MIXED)],
        (f.Strays("AdamW", [(3,)], []), MIXED),
    ),
    "step-under-autocast": ([(f.StaleCache([WEIGHT], "train.py:20"), MIXED)], (f.StaleCache([], ""), MIXED)),
    "buffer-rounded": (
        [
            (f.BufferCasts([(BUFFER, BF16, 0.003)]), TRUE),
            (f.BufferCasts([], [BUFFER]), TRUE),
            (f.RunningStatistics([BUFFER]), TRUE),
        ],
        (f.BufferCasts([(BUFFER, BF16, 0.0)]), TRUE),
    ),
    "input-rounded": (
        [
            (f.InputCast("batch['t']", POSITIONS), TRUE),
            (f.InputCollapse("batch[0]", "column 2", BF16, 377, 1, 5004.2, 1.0), TRUE),
        ],
        (f.InputCast("batch['t']", POSITIONS._replace(distinct_after=1000, changed=0)), TRUE),
    ),
    "integers-rounded": (
        [(f.RangeCast(SITE, POSITIONS), MIXED)],
        (f.RangeCast(SITE, POSITIONS._replace(distinct_after=1000)), MIXED),
    ),
    "low-precision-loss": ([(f.LogProbabilities(SITE, BF16, 32_000), TRUE)], (f.LogProbabilities(SITE, BF16, 9), TRUE)),
    "missing-loss-scale": (
        [(f.Backward(False, "train.py:14"), run_in("16-true")), (f.Backward(False, ""), run_in("16-mixed", DEEPSPEED))],
        (f.Backward(True, ""), HALF),
    ),
    "scaled-clip": (
        [(f.ScaledGradients(65536, 3e4, 0.7, "train.py:15"), HALF)],
        (f.ScaledGradients(65536, 3e4, 3e4, ""), HALF),
    ),
    "loss-scale-collapse": (
        [(f.LossScale(2**16, 2**-10, 0.5, origin), HALF) for origin in (None, ("sqrt", SITE))],
        (f.LossScale(2**16, 0.5, 0.5), HALF),
    ),
    "double-unscale": (
        [(f.ScaledGradients(1024, 512, 0.5, "train.py:15"), HALF)],
        (f.ScaledGradients(1024, 512, 0.7, "", is_unscaled=True), HALF),
    ),
    "non-finite": (
        [
            (f.BadOutput(9, SITE.module, f.Origin("log", SITE)), HALF),
            (f.BadOutput(1, None), MIXED),
            (f.NonFiniteLoss(LINEAR, (SITE.module,), LAYER), HALF),
            (f.NonFinite(1, "forward", "addmm", SITE, in_gradients=True, watched=(False, False)), HALF),
            (f.NonFinite(2, "backward", "sqrt", SITE, watched=(True, True, False), weights=[WEIGHT]), MIXED),
            (f.NonFinite(1, "forward", "mean", SITE, watched=(False, False)), MIXED),
            (f.NonFinite(5000, "batch", weights=[WEIGHT, NORM], state=[WEIGHT]), MIXED),
            (f.NonFinite(5000, "batch or forward", statistics=[BUFFER]), HALF),
            *((f.NonFinite(9, first), MIXED) for first in ("unwatched", "update", "weights", "loss", "state")),
            (f.Halt(5000, "gradients", [WEIGHT], f.NonFinite(5000, "forward", "log", SITE)), MIXED),
            (f.Halt(5000, "update"), MIXED),
        ],
        None,  # the probe tells only of inf and NaN
    ),
    "precision-drift": (
        [
            (f.Change("dtype", "float32", "float16", 20, [WEIGHT]), MIXED),
            (f.Change("round trip", "float32", "bfloat16", 20, [WEIGHT]), MIXED),
            (f.Change("matmul", "highest", "medium", 20), MIXED),
            (f.Change("spawn", "high", "highest", 0), MIXED),
            (f.Change("autocast", "bf16-mixed", "off", 20), MIXED),
        ],
        (f.Change("spawn", "high", "highest", 0), run_in("bf16-mixed", matmul_precision="highest")),
    ),
    "amplified-rounding": (
        [
            (JUMP, MIXED),
            (JUMP._replace(region=LAYER), MIXED),
            (
                JUMP._replace(op=COS._replace(name="sub"), feeds=CLAMP._replace(name="div"), casts=(), region=LAYER),
                TRUE,
            ),
            (JUMP._replace(roundings=(LINEAR,), casts=(), region=LAYER._replace(whole=())), TRUE),
        ],
        (JUMP, run_in("bf16-mixed", exclude="layer")),
    ),
    "hidden-overflow": (
        [
            (OVERFLOW, HALF),
            (
                OVERFLOW._replace(
                    op=LINEAR._replace(site=LINEAR.site._replace(is_guarded=False)), share=None, after=None
                ),
                HALF,
            ),
        ],
        (OVERFLOW, run_in("16-mixed", exclude="layer")),
    ),
    "resume-mismatch": (
        [
            (f.Resumed("bf16-mixed"), TRUE),
            (f.RoundedState("AdamW", {"exp_avg": BF16, "exp_avg_sq": BF16}, is_cast_on_load=False), MIXED),
            (f.RoundedState("MasterAdamW", {"master": BF16}, is_cast_on_load=True), TRUE),
        ],
        (f.Resumed("bf16-true"), TRUE),
    ),
}


def texts(rule, fact, run):
    return [str(candidate.finding) for candidate in RULES[rule].checks[type(fact)](fact, run)]


@pytest.mark.parametrize("rule", RULES)
def test_findings(rule, snapshot, monkeypatch):
    monkeypatch.setattr("precision_hooks.compat.units.FSDP2_HAS_GROUPS", True)
    faulty, sound = CASES[rule]
    found = [texts(rule, *case) for case in faulty]
    assert all(found) and (sound is None or texts(rule, *sound) == [])
    assert {type(fact) for fact, _ in faulty} == set(RULES[rule].checks)
    assert "\n\n".join(text for group in found for text in group) == snapshot
