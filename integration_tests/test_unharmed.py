"""Sound runs that once crashed, stopped or changed under the guard."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.attention.bias import causal_lower_right

from integration_tests.support import loop, plain_loop
from precision_hooks import guard_model
from precision_hooks.compat.distributed import own_part
from tests.support import BF16, Net, adamw, points, python, rules, sgd, squared_error

DEEP = """
import threading, torch, precision_hooks

def train():
    net = torch.nn.GRU(1, 4)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with precision_hooks.guard_model(net, compare="full"):
        net(torch.randn(5000, 1, 1))[0].sum().backward()
        optimizer.step()
    print("survived")

threading.stack_size(4 << 20)
threading.Thread(target=train).start()
"""


def test_a_very_deep_graph_can_be_freed():
    result = python("-c", DEEP)
    assert (result.returncode, result.stdout) == (0, "survived\n"), result.stderr


class Tagged(torch.Tensor):
    pass


def test_a_tensor_subclass_can_be_built_in_a_watched_step():
    def loss(net, batch):
        rows = batch[0][None, None]
        mixed = nn.functional.scaled_dot_product_attention(rows[:, :, 8:], rows, rows, causal_lower_right(24, 32))
        return squared_error(net, batch) + Tagged(mixed).as_subclass(torch.Tensor).sum()

    losses = []
    for options in ({}, False):
        torch.manual_seed(0)
        losses.append(loop(Net(), points(3), loss=loss, options=options).losses)
    assert losses[0] == losses[1] and "__new__" not in vars(torch.Tensor)


@pytest.mark.skipif(not hasattr(torch.library, "register_autocast"), reason="this torch has no register_autocast")
@pytest.mark.parametrize("is_registered_late", [False, True])
def test_a_float32_custom_op_that_calls_another_keeps_its_result(is_registered_late):
    def register():
        library.define("inner(Tensor x) -> Tensor")
        library.impl("inner", lambda x: x @ x.T, "CPU")
        library.define("outer(Tensor x) -> Tensor")
        library.impl("outer", torch.ops.unharmed.inner, "CompositeImplicitAutograd")
        torch.library.register_autocast("unharmed::outer", "cpu", torch.float32, lib=library)

    def loss(net, batch):
        value = squared_error(net, batch)
        register() if is_registered_late else None
        results.append(torch.ops.unharmed.outer(batch[0]))
        return value

    results, net, x = [], Net(), points(1)[0][0]
    with torch.library._scoped_library("unharmed", "FRAGMENT") as library:
        None if is_registered_late else register()
        with guard_model(net):
            plain_loop(net, sgd()(net.parameters()), points(1), autocast=BF16, loss=loss)
    assert torch.equal(results[0], x @ x.T)


class Packed(nn.Module):
    """Whole numbers in bfloat16 storage, in a plain parameter, as FSDP leaves bitsandbytes' weights."""

    def __init__(self, is_known):
        super().__init__()
        bits = torch.randint(-(2**15), 2**15, (8, 8), dtype=torch.int16).index_fill(0, torch.tensor(0), -1)
        self.weight = nn.Parameter(bits.view(BF16), requires_grad=False)
        if is_known:
            self.quant_storage = BF16

    def forward(self, x):
        return x @ self.weight.view(torch.int16).div(2**15)


@pytest.mark.parametrize("wrapper", ["none", "unknown layer", "fsdp1", "fsdp2"])
def test_packed_bits_are_not_read_as_numbers(wrapper, one_rank):
    from torch.distributed import fsdp

    net = nn.Sequential(Packed(wrapper != "unknown layer"), Net())
    if wrapper == "fsdp1":
        net[0] = fsdp.FullyShardedDataParallel(net[0], device_id=torch.device("cpu"))
    elif wrapper == "fsdp2":
        fsdp.fully_shard(net[0], mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (1,)))
    batches = points(8)
    batches[6] = (batches[6][0] * torch.nan, batches[6][1])
    with guard_model(net, stop_on_non_finite=True, check_every=2) as guard:
        plain_loop(net, optimizer := adamw()(net.parameters()), batches[:6])
        assert rules(guard.report) == []
        with pytest.raises(RuntimeError, match="gradients of step 7"):
            plain_loop(net, optimizer, batches[6:])


def test_the_padding_of_a_zero_3_partition_is_left_out(one_rank):
    parameter = SimpleNamespace(ds_tensor=torch.tensor([1, 2, 3, torch.nan]), ds_numel=3)
    assert own_part(parameter).tolist() == [1, 2, 3]


@pytest.mark.gpu
def test_fsdp_with_cpu_offload_runs_on_its_card(one_rank):
    from torch.distributed import fsdp

    net = fsdp.FullyShardedDataParallel(Net(), device_id=0, cpu_offload=fsdp.CPUOffload(offload_params=True))
    with guard_model(net, precision="32-true") as guard:
        assert next(net.parameters()).is_cpu and guard.report.device == "cuda:0"
