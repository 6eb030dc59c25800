"""`compare_to_float32`, its table and its page."""

import copy
import json
import re
from html.parser import HTMLParser

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import precision_hooks.api.compare
from precision_hooks import Finding, PrecisionError, Report, compare_to_float32
from precision_hooks.compat.calls import SUITS_COMPILE
from tests.support import BF16, FP16, FP32, Moments, Net, points, python, squared_error, stack_of

X, Y = points(1)[0]


def compare(net, x=X, dtype=BF16, backward=True, scale=1.0):
    with compare_to_float32(net) as comparison:
        with torch.autocast("cpu", dtype, enabled=dtype != FP32):
            loss = squared_error(net, (x, Y))
        if backward:
            (scale * loss).backward()
    return comparison


def outputs_of(net, call):
    seen = {}
    hooks = [m.register_forward_hook(lambda _, x, y, n=n: seen.update({n: y})) for n, m in net.named_modules()]
    call()
    for hook in hooks:
        hook.remove()
    return seen


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_each_module_has_its_dtype_its_error_and_its_largest_value(mode):
    net = Net()
    exact = outputs_of(net, lambda: net(X))
    with compare_to_float32(net) as comparison, mode(), torch.autocast("cpu"):
        real = outputs_of(net, lambda: net(X))
    assert set(comparison.modules) == set(exact) and comparison.gradient_cosine is None
    for name, measured in comparison.modules.items():
        error = (real[name].float() - exact[name]).norm() / exact[name].norm()
        assert (measured.dtype, measured.largest) == (real[name].dtype, real[name].abs().max().item())
        assert measured.error == pytest.approx(error.item(), rel=1e-3)
    assert comparison.check() is None and comparison.findings == [] and abs(comparison.table.unexplained) < 0.05


@pytest.mark.parametrize("backward", [True, False])
def test_a_fault_is_a_finding_and_check_raises(backward):
    comparison = compare(stack_of(1, Moments), backward=backward)
    (finding,) = comparison.findings
    assert isinstance(finding, Finding) and (finding.rule, finding.names) == ("amplified-rounding", ("layers.0.norm",))
    assert "fp32_modules=['norm']" in finding.fix and re.search(r"layers\.0\.norm !", str(comparison))
    with pytest.raises(PrecisionError, match="sub in layers") as caught:
        comparison.check()
    assert caught.value.report.findings == [finding]


def test_an_overflow_that_reaches_the_output_fails_the_check():
    (finding,) = compare(Net(), 1e5 * X, FP16, backward=False).findings
    assert finding.rule == "non-finite" and "cast in up gave inf or NaN in float16" in finding.message


def test_the_table_of_a_deep_model_fits_a_screen():
    lines = str(compare(stack_of(40, lambda: nn.LayerNorm(8), 0))).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 120 and any("layers.{0..39}.mix" in line for line in lines)
    labels = [line[:22].split()[0] for line in lines[: lines.index("")] if line[:22].strip()]
    assert labels == ["bfloat16", "output", "loss", "gradients", "largest"]
    assert re.fullmatch(r"No [^.]*(\.\d[^.]*)?\.", lines[-1])


def test_it_tells_whether_float16_would_do():
    assert "of float16's limit" in str(compare(Net())) and "too large for float16, in up" in str(
        compare(Net(), 1e5 * X)
    )


def test_it_counts_gradients_that_underflow():
    shares = [compare(Net(), dtype=FP16, scale=scale).table.gradient_underflow for scale in (1, 1e-8)]
    assert shares[0] < 0.01 and shares[1] > 0.9


def test_the_loss_is_shown_without_the_scalers_factor_and_old_gradients_do_not_count():
    net = Net()
    for weight in net.parameters():
        weight.grad = torch.randn_like(weight)
    with compare_to_float32(net) as comparison, torch.autocast("cpu", FP16):
        torch.amp.GradScaler("cpu", 128).scale(loss := squared_error(net, (X, Y))).backward()
    assert comparison.table.loss == loss.item() and 0.9999 < comparison.gradient_cosine <= 1


def test_a_float32_run_has_no_error():
    comparison = compare(Net(), dtype=FP32)
    assert {module.error for module in comparison.modules.values()} == {0} and comparison.gradient_cosine == 1
    assert str(comparison).endswith("Nothing ran in 16 bits, so nothing was lost to them.")


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_training_in_the_block_is_unchanged_and_quiet(dtype):
    def train(net):
        torch.manual_seed(1)
        optimizer = torch.optim.AdamW(net.parameters(), 1e-2)
        for _ in range(3):
            with torch.autocast("cpu"):
                squared_error(net, (X.to(dtype), Y)).backward()
            optimizer.step()
            optimizer.zero_grad()

    plain = copy.deepcopy(net := Net(dropout=0.2).to(dtype))
    train(plain)
    with compare_to_float32(net) as comparison:
        train(net)
    assert all(map(torch.equal, net.parameters(), plain.parameters()))
    assert (comparison.findings, comparison.not_checked) == ([], [])


def test_beside_other_dispatch_modes_and_transforms():
    def contexts():
        return create_selective_checkpoint_contexts(lambda *args, **kwargs: CheckpointPolicy.PREFER_RECOMPUTE)

    with compare_to_float32(net := Net()) as comparison, torch.autocast("cpu"):
        loss = checkpoint(net, X, use_reentrant=False, context_fn=contexts).sum() + torch.vmap(net)(X).sum()
        loss.backward()
    assert comparison.not_checked == [] and comparison.gradient_cosine > 0.99


def test_compiled_code_stays_compiled_and_is_compared():
    graphs, net = [], Net()
    net.norm.forward = torch.compile(lambda x: x.sin(), backend=lambda graph, inputs: graphs.append(graph) or graph)
    comparison = compare(net)
    assert len(graphs) == 1
    if SUITS_COMPILE:
        assert comparison.modules["norm"].error > 0 and not comparison.not_checked
    else:
        assert comparison.output_error is comparison.gradient_cosine is None
        with pytest.raises(PrecisionError, match=r"torch 2\.13 can(.|\n)*could not be compared"):
            comparison.check()


def test_misuse_is_refused_in_plain_words():
    with pytest.raises(PrecisionError, match=r"takes a torch\.nn\.Module, not function"):
        compare_to_float32(compare)
    with pytest.raises(ZeroDivisionError), compare_to_float32(Net()) as comparison:
        raise ZeroDivisionError
    with pytest.raises(PrecisionError, match="no results until"):
        comparison.check()
    with pytest.raises(PrecisionError, match="runs once"), comparison:
        pass
    with compare_to_float32(Net()) as comparison:
        pass
    assert str(comparison).endswith("No module ran, so there was nothing to compare.") and comparison.to_html()


def test_long_work_shows_progress(monkeypatch, capsys):
    compare(Net())
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(precision_hooks.api.compare, "_PROGRESS_EVERY", -1)
    compare(Net())
    assert re.search(r"forward pass: \d+ ops.*backward pass", capsys.readouterr().err, re.DOTALL)


def test_a_report_with_a_comparison_is_strict_json_and_reads_back():
    report = compare(Net(), 1e5 * X, FP16).report
    stored = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert stored["version"] == 4 and Report.from_dict(stored).to_dict() == stored
    assert str(Report.from_dict(stored)) == str(report) and "float16 against float32" in str(report)


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_stay_text():
    name, net = '<img src=x onerror="alert(1)">', nn.Sequential()
    net.add_module(name, stack_of(2, Moments))
    comparison = compare(net)
    page = Tags(comparison.to_html())
    assert not {tag for tag, _ in page.tags} & {"img", "script", "link", "iframe"}
    assert not re.search(r"https?:|url\(|@import", comparison.to_html())
    assert name in page.text and comparison.findings[0].message in page.text
    assert any(tag == "circle" and values.get("class") == "jump" for tag, values in page.tags)
    assert comparison._repr_html_() in comparison.to_html() and "<html" not in comparison._repr_html_()


def test_it_needs_torch_alone():
    script = """import sys, torch, precision_hooks
with precision_hooks.compare_to_float32(net := torch.nn.Linear(4, 4)) as comparison, torch.autocast("cpu"):
    net(torch.ones(2, 4)).sum().backward()
print(comparison.modules[""].dtype, {"accelerate", "lightning", "transformers"} & set(sys.modules))"""
    assert python("-c", script).stdout == "torch.bfloat16 set()\n"


def test_the_page_explains_its_columns_and_names_each_block():
    page = Tags(compare(stack_of(4, lambda: nn.LayerNorm(8), 0)).to_html())
    assert all(f"layers.{at}" in page.text for at in range(4)) and [tag for tag, _ in page.tags].count("rect") == 2
    assert "The part of the output's squared error" in page.text and "Between that gradient and float32's" in page.text
