"""torchao's and bitsandbytes' real optimizers, as `transformers.Trainer` offers them by name."""

import pytest
import torch

from precision_hooks import guard_accelerator
from precision_hooks.observe.optimizer.state import Block, sample_state
from tests.support import BF16, finding, llama, rules, unmoved, weights

pytestmark = pytest.mark.filterwarnings("ignore::precision_hooks.PrecisionWarning")
NAMES = {"adamw_torch_8bit": "torchao", "adamw_torch_4bit": "torchao", "adamw_bnb_8bit": "bitsandbytes"}


@pytest.fixture(autouse=True)
def without_compiling():
    """torchao compiles its step for each shape, which takes minutes."""
    with torch.compiler.set_stance("force_eager"):
        yield


def train(optim, rate, steps, **settings):
    from transformers import Trainer, TrainingArguments

    net = llama(hidden_size=64, intermediate_size=64, num_hidden_layers=1).to(BF16)  # smaller state is not quantized
    rows, before = [{"input_ids": row, "labels": row} for row in torch.randint(48, (steps, 8))], weights(net)
    settings |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    settings |= {"per_device_train_batch_size": 1, "lr_scheduler_type": "constant", "max_steps": steps}
    trainer = Trainer(net, TrainingArguments("out", optim=optim, learning_rate=rate, **settings), None, rows)
    with guard_accelerator(trainer.accelerator, fail_on="never", exclude=["norm", "inv_freq"]) as guard:
        trainer.train()
    assert not any("lost-updates" in entry for entry in guard.report.not_checked)
    return guard.report, unmoved(before, net)


@pytest.mark.parametrize("name", NAMES)
def test_weights_that_stand_still_are_told(name):
    pytest.importorskip(NAMES[name])
    report, still = train(name, 1e-6, 4)
    assert still > 0.9 and 'optim="stable_adamw"' in finding(report, "lost-updates").fix


@pytest.mark.parametrize("name", NAMES)
def test_later_steps_are_measured_with_the_quantized_state(name):
    pytest.importorskip(NAMES[name])
    assert "of all updates in 33 steps" in finding(train(name, 1e-4, 33)[0], "lost-updates").message
    assert rules(train(name, 2e-3, 17)[0]) == []


@pytest.mark.parametrize(
    ("name", "arguments"), [("stable_adamw", None), ("adamw_torch_8bit", "bf16_stochastic_round=True")]
)
def test_an_optimizer_that_makes_up_for_rounding_stays_quiet(name, arguments):
    pytest.importorskip(NAMES.get(name, "optimi"))
    assert rules(train(name, 1e-5, 17, optim_args=arguments)[0]) == []


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [("stable_adamw", None, ["lost-updates"]), ("adamw_torch_8bit", "bf16_stochastic_round=True", [])],
)
def test_weight_decay_beside_the_compensation(name, arguments, expected):
    """optimi decays the weights outside its Kahan sum, and torchao inside its stochastic rounding."""
    pytest.importorskip(NAMES.get(name, "optimi"))
    assert rules(train(name, 1e-3, 8, optim_args=arguments, weight_decay=1.0)[0]) == expected


def stepped(make):
    weight = torch.nn.Parameter(torch.randn(96, 80))
    optimizer, weight.grad = make([weight]), torch.randn(96, 80)
    optimizer.step()
    return optimizer.state[weight], Block(weight.shape, turn=1)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_sampled_state_is_what_torchao_decodes(name):
    state, block = stepped(getattr(pytest.importorskip("torchao.optim"), name))
    for key in ("exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(sample_state(state, block)[key], block.of(state[key].dequantize()))


def test_sampled_state_is_what_bitsandbytes_decodes():
    bnb = pytest.importorskip("bitsandbytes")
    bnb.optim.GlobalOptimManager.get_instance().initialize()  # a Trainer leaves its first tensor set to 32 bits
    state, block = stepped(bnb.optim.AdamW8bit)
    for number in "12":
        codes, scales, table = (state[key + number] for key in ("state", "absmax", "qmap"))
        whole = bnb.functional.dequantize_blockwise(codes, absmax=scales, code=table, blocksize=256)
        torch.testing.assert_close(sample_state(state, block)[f"state{number}"], block.of(whole))
