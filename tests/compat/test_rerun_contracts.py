"""What compat/reruns.py relies on in torch's private names."""

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from precision_hooks.compat import reruns
from precision_hooks.compat.patching import Lifetime
from tests.compat.test_contracts import relies_on


@relies_on("_backward_hooks")
def test_a_tensors_gradient_hooks_can_be_listed():
    """A parameter's stand-in gets the hooks that change its gradient."""
    leaf = torch.ones(2, requires_grad=True)
    assert reruns.gradient_hooks(leaf) == []
    leaf.register_hook(torch.neg)
    leaf.register_post_accumulate_grad_hook(print)
    assert reruns.gradient_hooks(leaf) == [torch.neg]


@relies_on("_dispatch_key_for_device")
def test_a_kernel_can_be_called_directly():
    """The float32 run sees the ops inside a custom op."""
    assert reruns.call_kernel(torch.ops.aten.neg.default, torch.device("cpu"), (torch.ones(()),), {}) == -1


@relies_on("_autograd, _get_sequence_nr, _sequence_nr")
def test_autograd_numbers_its_nodes():
    """A tensor with a graph from before a run is told from the run's own."""
    earlier, first = torch.ones(2, requires_grad=True).exp(), reruns.next_node_number()
    assert reruns.node_number(earlier.grad_fn) < first <= reruns.node_number(earlier.exp().grad_fn)


@relies_on("_callback_from_stance, and the variable `callback` of a compiled function's wrapper")
def test_compiled_calls_are_seen_while_they_run_eagerly():
    """An eager run finds out which modules are inside compiled code."""
    seen = []
    with Lifetime() as during, torch.compiler.set_stance("force_eager"):
        reruns.before_compiled_calls(during, lambda: seen.append("compiled"))
        for wrap in (torch.compiler.disable, torch.compile):
            wrap(lambda: seen.append(reruns.is_in_compiled_call()))()
    assert seen == [False, "compiled", True]


@relies_on("_compiled_call_impl, _call_impl")
def test_the_calls_of_one_module_can_be_wrapped():
    """Blocks that are compiled one by one are compared with no hook that dynamo would trace."""
    module = nn.Identity()
    with Lifetime() as during:
        reruns.around_calls_of(during, module, lambda proceed, module, x: proceed(module, x) + 1)
        assert module(1) == 2
    assert module(1) == 1


@relies_on("_python_dispatch._disable_current_modes")
def test_modes_can_be_suspended():
    """Our own ops in the middle of a run are not the run's."""
    with FlopCounterMode(display=False) as counter, reruns.without_dispatch_modes():
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 0


@relies_on("_are_functorch_transforms_active")
def test_a_transform_is_noticed():
    """Tensors inside one have no values to sketch."""
    seen = [reruns.is_in_transform()]
    torch.vmap(lambda x: seen.append(reruns.is_in_transform()) or x)(torch.ones(2))
    assert seen == [False, True]


@relies_on("_functorch.pyfunctorch.temporarily_clear_interpreter_stack")
def test_a_leaf_can_be_made_inside_a_transform():
    """A module's first call may be under `vmap`, and its parameters then get their stand-ins."""

    def scaled(x):
        with reruns.outside_transforms():
            weight = torch.ones(()).requires_grad_()
        return x * weight

    assert torch.vmap(scaled)(torch.ones(2)).requires_grad
