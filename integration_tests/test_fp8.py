"""What really ran in fp8, under each way in."""

import copy
import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from integration_tests.architectures import tiny
from integration_tests.support import Task, fit, hf_trainer, loop, plain_loop, training_settings
from precision_hooks import PrecisionError, PrecisionGuard, Report, guard_model
from precision_hooks.policy import resolve
from precision_hooks.policy.devices import Support
from precision_hooks.rules import fp8_wording
from tests.support import (
    BF16,
    FP16,
    finding,
    language_loss,
    llama,
    reset_accelerate,
    rules,
    sentences,
    sgd,
    unmoved,
    weights,
)

float8 = pytest.importorskip("torchao.float8")
pytestmark = pytest.mark.filterwarnings("ignore")
E4M3 = torch.float8_e4m3fn
BATCHES = [torch.randn(16, 32, generator=torch.Generator().manual_seed(0))] * 4


def mlp(*widths):
    widths = widths or (32, 64, 64, 32)
    pairs = [(nn.Linear(a, b), nn.GELU()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])


def convert(net, only="", **config):
    def is_wanted(module, name):
        return name != "lm_head" and bool(re.search(only, name))

    return float8.convert_to_float8_training(
        net, config=float8.Float8LinearConfig(**config), module_filter_fn=is_wanted
    )


def squares(net, batch):
    return (net(batch).float() - 1).square().mean()


def train(net, batches=BATCHES, *, loss=squares, autocast=BF16, model=None, **options):
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with guard_model(net, optimizer, **{"fail_on": "never", **options}) as guard:
        plain_loop(model or net, optimizer, batches, autocast=autocast, loss=loss)
    return guard.report


def under_accelerate(net, **recipe):
    from accelerate.utils import AORecipeKwargs

    handlers = [AORecipeKwargs(**{"enable_fsdp_float8_all_gather": False, **recipe})]
    return loop(net, sentences(4), "fp8", loss=language_loss, optimizer=sgd(0.1), kwargs_handlers=handlers).report


def llama_share(converted=14):
    """By hand, for `llama()` on 16 tokens: 14 layers of 32 by 32, a head of 48, and two attentions."""
    layer, head, attention = 2 * 32 * 32, 2 * 32 * 48, 4 * 16 * 32
    return converted * layer / (14 * layer + head + 2 * attention)


@pytest.mark.parametrize("asked", [None, "fp8"])
@pytest.mark.parametrize("config", [{}, {"emulate": True}], ids=["kernel", "emulated"])
def test_a_sound_run_prints_two_lines_and_its_share(asked, config, capsys):
    report = train(convert(llama(), **config), sentences(4), loss=language_loss, precision=asked)
    assert report.flops["float8"] == pytest.approx(llama_share(), rel=0.01)
    assert sum(report.flops.values()) == pytest.approx(1)
    assert (report.precision, rules(report), report.not_checked) == ("fp8", [], [])
    assert finding(report, "emulated-precision").message.startswith("fp8 is emulated")
    first, _ = [line for line in capsys.readouterr().err.splitlines() if line.startswith("precision_hooks: ")]
    assert first.startswith("precision_hooks: fp8 on cpu") and "80% float8" in first
    assert Report.from_dict(report.to_dict()).flops == report.flops


def test_a_run_without_fp8_has_its_flops_too():
    report = train(mlp(), fp32_modules=["2", "4"])
    assert report.flops == {"float32": 0.75, "bfloat16": 0.25}
    assert report.precision == "bf16-mixed" and "FLOPs" not in report.headline


@pytest.mark.parametrize("autocast", [None, BF16])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_guard_changes_nothing_and_counts_the_same(compiled, recipe, autocast):
    if compiled and torch.__version__ < "2.13":
        pytest.skip("graphs are replayed from torch 2.13 on")
    torch.compiler.reset()
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    net = float8.convert_to_float8_training(mlp(), config=config, module_filter_fn=lambda _, name: name != "4")
    twin = copy.deepcopy(net)
    run, run_twin = (torch.compile(each, backend="aot_eager") if compiled else each for each in (net, twin))
    report = train(net, model=run, autocast=autocast, precision="fp8")
    plain_loop(run_twin, torch.optim.SGD(twin.parameters(), 0.01), BATCHES, autocast=autocast, loss=squares)
    torch.testing.assert_close(weights(net), weights(twin), rtol=0, atol=0)
    assert (report.flops["float8"], rules(report), report.not_checked) == (0.75, [], [])


def test_fp8_that_never_ran_stops_the_run_and_the_printed_fix_works():
    with pytest.raises(PrecisionError, match=r"convert_to_float8_training\(model\)") as stop:
        train(mlp(), precision="fp8", fail_on="error")
    assert (stop.value.report.precision, stop.value.report.flops) == ("bf16-mixed", {"bfloat16": 1.0})
    fixed = train(float8.convert_to_float8_training(mlp()), precision="fp8", fail_on="error")
    assert (fixed.flops, rules(fixed)) == ({"float8": 1.0}, [])


def test_without_torchao_the_fix_says_to_install_it(monkeypatch):
    monkeypatch.setattr(fp8_wording, "has_fp8_library", lambda: False)
    assert finding(train(mlp(), precision="fp8"), "precision-ignored").fix.startswith("pip install torchao")


def test_a_device_without_fp8_is_refused_before_the_first_step(monkeypatch):
    table = resolve.device_support("cpu") | {"fp8": Support("unsupported", "needs the fp8 units of 8.9 and later")}
    monkeypatch.setattr(resolve, "device_support", lambda device: table)
    net = mlp()
    before = weights(net)
    with pytest.raises(PrecisionError, match=r"(?s)cannot run fp8 \(needs the fp8 units.*use one of 32-true"):
        train(net, precision="fp8", fail_on="error")
    assert unmoved(before, net) == 1
    emulated = train(convert(mlp(), emulate=True))  # nobody asked, and it does run
    assert (emulated.support, rules(emulated)) == ("emulated", [])


def test_emulation_on_a_device_with_fp8_units_is_told(monkeypatch):
    table = resolve.device_support("cpu") | {"fp8": Support("native", "has the fp8 units")}
    monkeypatch.setattr(resolve, "device_support", lambda device: table)
    assert train(convert(mlp())).findings == []
    assert "emulate=True" in finding(train(convert(mlp(), emulate=True)), "emulated-precision").fix


def test_layers_that_cannot_be_converted_are_listed_with_the_reason():
    net = mlp(32, 40, 200, 40, 32)
    told = finding(train(net, precision="fp8"), "precision-ignored")
    assert "its size, 40 by 200, is no multiple of 16" in told.evidence[0] and told.fix.startswith("pad the sizes")
    assert (told.severity, told.names) == ("error", ("0", "2", "4", "6"))


def test_a_small_part_is_a_warning_that_exclude_ends():
    def run(**options):
        return train(convert(llama(), "[kv]_proj"), sentences(4), loss=language_loss, **options)

    told = finding(run(precision="fp8"), "precision-ignored")
    assert told.severity == "warning" and "only 31% of the layers' work" in told.message  # 4 of 13
    assert "lm_head" not in told.names and "model.layers.0.self_attn.q_proj" not in told.names
    assert "model.layers.1.self_attn.q_proj" in told.names and "module_filter_fn" in told.fix
    assert rules(run(precision="fp8", exclude=["mlp"])) == [] == rules(run())


def test_the_first_and_last_layers_are_no_finding_however_large():
    net = convert(mlp(32, 16, 16, 512), "2")
    report = train(net, precision="fp8")
    assert report.flops["float8"] < 0.03 and rules(report) == []


def test_accelerates_default_conversion(capsys):
    report = under_accelerate(llama())
    assert report.flops["float8"] == pytest.approx(llama_share(13), rel=0.01)
    assert (rules(report), report.not_checked) == ([], [])
    assert capsys.readouterr().err.count("precision_hooks: ") == 2


@pytest.mark.parametrize(
    ("name", "severity", "reason"),
    [("gpt2", "error", "it is a Conv1D, and no nn.Linear"), ("mixtral", "warning", "experts are in one tensor")],
)
def test_accelerate_misses_most_of_some_models(name, severity, reason):
    told = finding(under_accelerate(tiny(name)[0]), "precision-ignored")
    assert told.severity == severity and reason in told.evidence[0]


@pytest.mark.parametrize("way", ["AORecipeKwargs", "ACCELERATE_FP8"])
def test_accelerates_untrained_layers_and_both_cures(way, monkeypatch):
    from accelerate.utils import AORecipeKwargs

    def run(*handlers):
        net = llama()
        before = weights(net)
        report = loop(net, sentences(4), "fp8", loss=language_loss, optimizer=sgd(0.1), kwargs_handlers=handlers).report
        layer = net.model.layers[1].mlp.up_proj.weight
        return report, not torch.equal(getattr(layer, "_tensor", layer), before["model.layers.1.mlp.up_proj.weight"])

    report, has_trained = run()
    assert rules(report) == ["stale-optimizer"] and not has_trained
    fix = finding(report, "stale-optimizer").fix
    if way == "AORecipeKwargs":
        report, has_trained = run(eval(re.search(r"AORecipeKwargs\(.*?\)", fix)[0], {way: AORecipeKwargs}))
    else:
        monkeypatch.setenv(*re.search(r"ACCELERATE_FP8\w+=\w+", fix)[0].split("="))
        report, has_trained = run()
    assert rules(report) == [] and has_trained


def test_an_optimizer_from_before_the_conversion():
    net = mlp()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with guard_model(convert(net, enable_fsdp_float8_all_gather=True), optimizer, fail_on="never") as guard:
        plain_loop(net, optimizer, BATCHES, loss=squares)
    assert "after convert_to_float8_training" in finding(guard.report, "stale-optimizer").fix


@pytest.mark.parametrize("asked", [None, "fp8"])
def test_lightning_with_converted_layers(asked, capsys):
    task = Task(convert(llama()), language_loss, sgd(0.1))
    report = fit(task, sentences(4), precision="bf16-mixed", options={"precision": asked})
    assert (report.precision, rules(report), report.not_checked) == ("fp8", [], [])
    assert report.flops["float8"] == pytest.approx(llama_share(), rel=0.01)
    assert capsys.readouterr().err.count("precision_hooks: ") == 2


@pytest.mark.parametrize("precision", ["bf16-mixed", "32-true"])
def test_lightning_without_them(precision):
    report = fit(
        Task(llama(), language_loss, sgd(0.1)), sentences(4), precision=precision, options={"precision": "fp8"}
    )
    assert (report.precision, finding(report, "precision-ignored").severity) == (precision, "error")


@pytest.mark.parametrize("converted", [True, False])
def test_transformers_trainer(converted):
    guard = PrecisionGuard(precision="fp8", fail_on="never")
    hf_trainer(convert(llama()) if converted else llama(), guard, bf16=True).train()
    assert rules(guard.report) == ([] if converted else ["precision-ignored"])
    assert guard.report.flops.get("float8", 0) == pytest.approx(llama_share(14 * converted), rel=0.01)


def test_fp8_layers_in_a_run_that_asked_for_float32():
    told = finding(train(convert(mlp()), autocast=None, precision="32-true"), "precision-ignored")
    assert "float8_e4m3fn" in told.message


def test_the_rules_on_float16_still_apply():
    net = convert(mlp(), "2")
    assert rules(train(net, autocast=FP16, precision="fp8")) == ["missing-loss-scale"]


@pytest.mark.parametrize("converted", [True, False])
def test_a_run_that_only_evaluates(converted):
    net = convert(mlp()) if converted else mlp()
    with guard_model(net, precision="fp8", fail_on="never") as guard, torch.no_grad():
        [net(batch).sum().item() for batch in BATCHES]
    assert guard.report.flops == {"float8" if converted else "float32": 1.0}
    assert rules(guard.report) == ([] if converted else ["precision-ignored"])


def rounded(x):
    scale = x.detach().abs().amax() / 448
    return (x.detach() / scale).to(E4M3).to(x.dtype) * scale


@pytest.mark.parametrize(
    ("inputs", "weight", "share"),
    [
        (lambda x: x + (rounded(x) - x).detach(),) * 2 + (1.0,),
        (lambda x: rounded(x) + (x - x.detach()),) * 2 + (1.0,),
        (lambda x: x, lambda w: w + (rounded(w) - w).detach(), 0.0),
        (lambda x: rounded(x).tanh(), lambda w: w + (rounded(w) - w).detach(), 0.0),
    ],
    ids=["straight-through", "straight-through with zeros", "weights only", "changed since"],
)
def test_hand_written_emulation_counts_if_both_operands_were_just_rounded(inputs, weight, share):
    class Layer(nn.Linear):
        def forward(self, x):
            return F.linear(inputs(x), weight(self.weight), self.bias)

    assert train(nn.Sequential(Layer(32, 32), nn.GELU(), Layer(32, 32))).flops.get("float8", 0) == share


@torch.library.custom_op("test_fp8::gemm", mutates_args=())
def gemm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.to(x.dtype).T


gemm.register_autograd(lambda context, gradient: (gradient, None))


def test_a_kernel_that_cannot_be_seen_into_proves_nothing():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", (torch.randn(32, 32) / 8).to(E4M3))

        def forward(self, x):
            return gemm(x, self.weight)

    report = train(nn.Sequential(nn.Linear(32, 32), Layer()), precision="fp8")
    assert finding(report, "precision-ignored").severity == "warning"
    assert "the FLOPs leave out 1 layer whose kernels cannot be seen into" in str(report.not_checked)


class TransformerEngineBaseModule(nn.Module):
    """A stand-in with the name and the attributes of Transformer Engine's class, whose kernels show no op either."""

    is_fp8_enabled = True

    def __init__(self):
        super().__init__()
        self.weight, self.fp8, self.fp8_meta = nn.Parameter(torch.randn(32, 32) / 8), False, {}

    def forward(self, x):
        self.fp8 = self.is_fp8_enabled
        with torch._C._DisableTorchDispatch():
            return x.float() @ self.weight.T


@pytest.mark.parametrize("enabled", [True, False])
def test_transformer_engines_layers_are_counted_by_their_flag(enabled, monkeypatch):
    monkeypatch.setattr(TransformerEngineBaseModule, "is_fp8_enabled", enabled)
    net = nn.Sequential(nn.Linear(32, 32), *(TransformerEngineBaseModule() for _ in range(3)))
    report = train(net, autocast=None, precision="fp8")
    assert "Transformer Engine casts and scales inside its own kernels" in str(report.not_checked)
    if enabled:
        assert (report.flops["float8"], rules(report)) == (0.75, [])
    else:
        assert "fp8_autocast()" in finding(report, "precision-ignored").fix


def test_accelerates_silent_fallback_on_a_device_without_fp8(monkeypatch):
    monkeypatch.setattr("accelerate.state.is_habana_gaudi1", lambda: True)
    with pytest.raises(PrecisionError, match="asks for fp8, but Accelerate, which falls back to bf16"):
        loop(mlp(), BATCHES, "fp8", loss=squares, options={"fail_on": "error"})


def under_trainer(net):
    """Unlike `hf_trainer`, it keeps the launcher's variable."""
    from transformers import Trainer, TrainingArguments

    reset_accelerate()
    guard, rows = PrecisionGuard(fail_on="never"), [{"input_ids": ids, "labels": ids} for ids in sentences(1)[0]]
    Trainer(net, TrainingArguments(**training_settings()), train_dataset=rows * 4, callbacks=[guard]).train()
    return guard.report


def test_transformers_trainer_with_fp8_from_the_launcher(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")
    fix = finding(under_trainer(llama()), "stale-optimizer").fix
    assert "AORecipeKwargs" not in fix  # a Trainer builds its own Accelerator
    monkeypatch.setenv(*re.match(r"set (\w+)=(\w+)", fix).groups())
    report = under_trainer(llama())
    assert rules(report) == [] and report.flops["float8"] == pytest.approx(llama_share(13), rel=0.01)


def test_a_trainer_is_told_to_convert_what_accelerate_leaves_out(monkeypatch):
    class TwoLayers(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.layers = nn.Embedding(48, 32), mlp(32, 64, 48)

        def forward(self, input_ids, labels):
            return {"loss": F.cross_entropy(self.layers(self.embedding(input_ids)).mT, labels)}

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")
    fix = finding(under_trainer(TwoLayers()), "precision-ignored").fix
    assert "convert_to_float8_training before the trainer is built" in fix and "AORecipeKwargs" not in fix
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    report = under_trainer(convert(TwoLayers()))
    assert (report.precision, rules(report)) == ("fp8", [])


def test_emulated_mxfp8():
    from torchao.prototype.moe_training.config import MXFP8TrainingOpConfig, MXFP8TrainingRecipe
    from torchao.quantization import quantize_

    net = nn.Sequential(nn.Linear(32, 64, bias=False), nn.GELU(), nn.Linear(64, 32, bias=False)).to(BF16)
    quantize_(net, MXFP8TrainingOpConfig.from_recipe(MXFP8TrainingRecipe.MXFP8_EMULATED_RCEIL))
    report = train(net, [torch.randn(32, 32).to(BF16)] * 4, autocast=None, severity={"lost-updates": "off"})
    assert (report.precision, report.flops, rules(report), report.not_checked) == ("fp8", {"float8": 1.0}, [], [])


def evaluate(net, **options):
    with guard_model(net, **options) as guard, torch.no_grad():
        [net(batch.to(BF16)).sum().item() for batch in BATCHES]
    return guard.report


def test_weights_alone_in_fp8_are_sound_but_are_no_fp8_run():
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    quantize_(net := mlp().to(BF16), Float8WeightOnlyConfig())
    assert rules(evaluate(net)) == []
    assert "only its weights are in fp8" in finding(evaluate(net, precision="fp8"), "precision-ignored").evidence[0]


def test_packed_4_bit_weights_are_listed_as_not_checked():
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    net = mlp().to(BF16)
    net[2].weight = nn.Parameter(NVFP4Tensor.to_nvfp4(net[2].weight.detach()), requires_grad=False)
    report = evaluate(net)
    assert rules(report) == [] and "missing-fp8-scale: the scales of packed 4-bit" in str(report.not_checked)


def test_a_bf16_run_whose_only_other_matmuls_are_float32():
    class Scores(nn.Module):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return x.float() @ x.float().T

    assert rules(train(convert(mlp()).append(Scores()), precision="bf16-mixed")) == []
