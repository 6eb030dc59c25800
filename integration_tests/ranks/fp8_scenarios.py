"""torchao's layers under FSDP2 on two real ranks, with weights that are gathered in fp8."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from integration_tests.ranks.worker import variants
from precision_hooks import fsdp_policy, guard_model
from tests.support import finding, rules


def train(converted, *, compiled=False, guarded=True):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training, precompute_float8_dynamic_scale_for_fsdp

    torch.manual_seed(0)
    torch.compiler.reset()
    net = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(8)))
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True)
    convert_to_float8_training(net, config=config, module_filter_fn=lambda _, name: int(name[0]) in converted)
    for block in net:
        if compiled:
            block.compile(backend="aot_eager")
        fully_shard(block, mp_policy=fsdp_policy("bf16-mixed"))
    fully_shard(net, mp_policy=fsdp_policy("bf16-mixed"))
    optimizer, losses = torch.optim.AdamW(net.parameters(), 1e-2), []
    guard = guard_model(net, optimizer, precision="fp8", fail_on="never") if guarded else None
    for _ in range(4):
        loss = (net(torch.randn(16, 32)).float() - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        precompute_float8_dynamic_scale_for_fsdp(net)
        losses.append(loss.item())
    if guard:
        guard.close()
    return losses, guard and guard.report


@variants("eager", "compiled")
def scenario_a_sound_run(variant):
    losses, report = train(range(1, 7), compiled=variant == "compiled")
    assert losses == train(range(1, 7), compiled=variant == "compiled", guarded=False)[0] and losses[-1] < losses[0]
    assert (report.precision, rules(report), report.not_checked) == ("fp8", [], []), report
    assert report.flops == pytest.approx({"float8": 0.75, "bfloat16": 0.25})


def scenario_too_few_layers():
    assert finding(train([3])[1], "precision-ignored").names == ("1.0", "2.0", "4.0", "5.0", "6.0")
    assert finding(train([])[1], "precision-ignored").severity == "error"
