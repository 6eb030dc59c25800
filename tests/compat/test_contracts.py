"""What we rely on in each private name of torch's. When a new torch breaks one, its test says which, and what for."""

import ast
import functools
import re
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from precision_hooks.compat import (
    backends,
    calls,
    capture,
    compiler,
    composites,
    dispatch,
    distributed,
    events,
    frames,
    fx_graphs,
    graph,
    taps,
    tensors,
    walk,
    wrappers,
)
from precision_hooks.compat.patching import Lifetime
from tests.support import BF16, FP32, ROOT, Net


def relies_on(names):
    """The test's docstring says what for."""

    def decorate(test):
        @functools.wraps(test)
        def run(*args, **kwargs):
            try:
                test(*args, **kwargs)
            except Exception as error:
                raise AssertionError(
                    f"torch {torch.__version__} has changed one of: {names}. {test.__doc__}"
                ) from error

        return run

    return decorate


def test_every_private_name_has_a_contract():
    covered = set(re.findall(r"\w+", " ".join(path.read_text() for path in Path(__file__).parent.glob("*.py"))))
    used, own = (
        set(),
        {
            "_replace",
            "_getframe",
            "_current_frames",
            "_Listener",
            "_Result",
            "_is_open",
            "_ref",
            distributed.KEPT,
            "_is_wrapped_by_precision_hooks",
            events.SIMULATED,
        },
    )
    for path in (ROOT / "precision_hooks/compat").glob("*.py"):
        if path.name == "patch_list.py":  # test_patch_list.py looks for its names
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                own.add(node.name)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                used.add(node.attr)
            elif isinstance(node, ast.Constant | ast.ImportFrom):
                used.update(str(node.value if isinstance(node, ast.Constant) else node.module).split("."))
    missing = {name for name in used if re.fullmatch(r"_[a-z]\w+", name, re.IGNORECASE)} - own - covered
    assert not missing, " ".join(sorted(missing))


@relies_on("_current_autograd_node, _current_graph_task_id")
def test_the_running_node():
    """In a backward pass, the node that is running can be told."""
    seen, y = [], torch.ones(2, requires_grad=True).sin()
    y.grad_fn.register_hook(lambda *args: seen.append((graph.running_node_number(), graph.backward_call_number())))
    y.sum().backward()
    assert seen[0][0] == graph.node_number(y.grad_fn) and seen[0][1] >= 0 and graph.running_node_number() is None


@relies_on("_forward_metadata_inference, _backward_metadata_inference, _shape_inference")
def test_a_pipelines_shape_inference():
    """A stage runs its module on uninitialised memory in a method of one of these names."""
    from torch.distributed.pipelining import PipelineStage

    assert hasattr(PipelineStage, "_forward_metadata_inference") or hasattr(PipelineStage, "_shape_inference")


@pytest.mark.skipif(not calls.SUITS_COMPILE, reason="graphs are replayed from torch 2.13 on")
@relies_on(
    "_VariableFunctions, _nn, _linalg, _fft, _special, _jit_internal, _tensor, _to_copy, _sym_, _check, _assert, "
    "_log_api_usage_once, _autograd, _get_data_attr, _qualified_op_name, _print, _backward, _subclasses, _is_view"
)
def test_what_a_node_may_call():
    """torch's own ops can be told from everything else, whichever way dynamo spells them."""
    functional, ops = nn.functional, torch.ops
    computing = [torch.add, functional.linear, functional.layer_norm, functional.max_pool2d, torch.einsum, torch._check]
    computing += [torch.linalg.norm, torch.fft.rfft, torch.special.erf, ops.aten.mm, ops.prims.iota.default, getattr]
    computing += [torch._C._is_autocast_available, torch.get_autocast_dtype]
    others = [
        torch.set_autocast_enabled,
        print,
        torch.manual_seed,
        torch.set_default_dtype,
        torch.distributed.all_reduce,
        ops.aten._print,
    ]
    assert all(map(fx_graphs.only_computes, computing)) and not any(map(fx_graphs.only_computes, others))
    assert all(map(fx_graphs.computing_method, ("float", "view", "split", "__rsub__", "size", "contiguous", "to")))
    assert not any(map(fx_graphs.computing_method, ("backward", "register_hook", "share_memory_", "untyped_storage")))
    assert fx_graphs.op_name(ops.aten.add_.Tensor) == "aten::add_" and fx_graphs.declares_writes(ops.aten.add_)
    assert not fx_graphs.has_own_dispatch(torch._subclasses.FakeTensor)


@pytest.mark.skipif(not calls.SUITS_COMPILE, reason="graphs are replayed from torch 2.13 on")
@relies_on(
    "_enter_autocast, _exit_autocast, _sdpa_kernel, _backend_from_string, _cur_sdpa_kernel_backends, "
    "_get_sdp_priority_order, _set_sdp_priority_order"
)
def test_blocks_in_a_graph():
    """Dynamo turns these blocks into calls of known functions, and attention's backends can be put back."""
    attention, targets = torch.nn.attention, []

    def function(x):
        with attention.sdpa_kernel(attention.SDPBackend.MATH), torch.autocast("cpu"), torch.no_grad():
            return x.sin()

    def backend(module, examples):
        targets.extend(node.target for node in module.graph.nodes if node.op == "call_function")
        return module

    torch.compile(function, backend=backend)(torch.ones(1))
    assert len(targets) >= 6 and all(map(fx_graphs.sets_restorable_state, targets))
    with Lifetime() as during:
        fx_graphs.restore_attention_backends(during)
        torch.backends.cuda.enable_flash_sdp(False)
    assert torch.backends.cuda.flash_sdp_enabled()


@relies_on("_make_wrapper_subclass, _disabled_torch_function_impl")
def test_a_wrapper_tensor():
    """A subclass can have a shape and no memory, and is handed each op."""

    class Named(wrappers.WrapperTensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.tensor(len(func.name()))

    blank = Named.blank((1 << 20, 1 << 20), torch.ones(1), requires_grad=False)
    assert blank.shape == (1 << 20, 1 << 20) and blank.sin() == len("aten::sin")


@pytest.mark.skipif(not calls.SUITS_COMPILE, reason="an older torch skips only the finalizer itself")
@relies_on("FrameExecStrategy, set_code_exec_strategy")
def test_a_finalizer_inside_a_compiled_call():
    """Dynamo can be told to leave a function, and all that it calls."""
    graphs = []

    class Entry:
        def __del__(self):
            double(self.values)

    def double(values):
        return values * 2

    @torch.compile(backend=lambda module, examples: graphs.append(module) or module)
    def run(entries):
        torch._dynamo.skip_frame()
        entries.clear()

    compiler.never_compile(Entry.__del__)
    entries = [Entry()]
    entries[0].values = torch.ones(1)
    run(entries)
    assert graphs == entries == []


class Recorder:
    def __init__(self):
        self.heard = []

    def __getattr__(self, name):
        return lambda *args: self.heard.append(name)


class Names(dispatch.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        schema = dispatch.schema_of(func)
        self.seen.append((None if schema.is_view else schema.name, dispatch.callers_autocast("cpu")[0]))
        return dispatch.redispatch(func, args, kwargs or {})


@relies_on("_python_dispatch, _schema, _unsafe_view, _RestorePythonTLSSnapshot")
def test_a_dispatch_mode():
    """A mode sees ops under ATen's names, can tell views, and can read its caller's autocast."""
    x = torch.ones(2, 2)
    with Names() as mode:
        torch.ops.aten._unsafe_view(x.t().neg(), [2, 2])
        with torch.autocast("cpu"):
            x.abs()
    assert mode.seen == [(None, False), ("neg", False), (None, False), ("abs", True)]


@relies_on(
    "_dispatch_has_kernel, _dispatch_has_kernel_for_dispatch_key, _dispatch_tls_local_exclude_set, "
    "_dispatch_tls_local_include_set, _ForceDispatchKeyGuard, _dispatch_keyset_full, _dispatch_keyset_full_after"
)
def test_redispatch():
    """A mode's handler can switch its caller's autocast back on, for ops that call further ops."""
    x = torch.randn(4, 4)
    with torch.autocast("cpu"):
        expected = nn.functional.bilinear(x, x, x[None])
        dispatch.place_mode(mode := Names(), on=True)
        try:
            assert torch.equal(nn.functional.bilinear(x, x, x[None]), expected)
        finally:
            dispatch.place_mode(mode, on=False)


@relies_on(
    "_dispatch_get_registrations_for_dispatch_key, _get_dispatch_stack_at, _are_functorch_transforms_active, "
    "_ExcludeDispatchKeyGuard, _destroy"
)
def test_hooks_on_composite_ops():
    """A kernel for PythonTLSSnapshot sees a composite op before a mode sees its parts, and can pass it on whole."""
    x, mode = torch.eye(2), Names()
    with Lifetime() as lifetime:
        lifetime.listen(composites.COMPOSITE_HOOKS, mode)
        with mode:
            torch.linalg.svdvals(x)
            torch.vmap(torch.linalg.svdvals)(x[None])
    with mode:
        torch.linalg.svdvals(x)
    assert [name for name, _ in mode.seen if name] == ["linalg_svdvals", "_linalg_svd", "_linalg_svd"]


class Capturing(nn.Module):
    def forward(self, x):
        return x + (1 if capture.is_capturing() else 0)


@relies_on("_is_tracing, _dispatch_tls_is_dispatch_key_included, _get_dispatch_mode, _TorchDispatchModeKey")
def test_graph_capture():
    """These tell a tool that records a graph from an ordinary run."""
    x, module = torch.zeros(1), Capturing()
    graphs = torch.jit.trace(module, x, check_trace=False), make_fx(module)(x), make_fx(module, pre_dispatch=True)(x)
    assert module(x) == 0 and [graph(x) for graph in graphs] == [1, 1, 1]


@relies_on("torch.jit._trace._trace_impl, torch.export._trace._export_to_torch_ir")
def test_recordings():
    """Every jit.trace and every strict export goes through one of these."""
    heard, x = [], torch.zeros(1)
    with Lifetime() as lifetime:
        lifetime.listen(capture.RECORDINGS, lambda run: heard.append(True) or run())
        torch.jit.trace(torch.neg, x, check_trace=False)
        torch.export.export(nn.Identity(), (x,), strict=True)
    assert len(heard) == 2


@pytest.mark.parametrize("make", [Names, torch.overrides.BaseTorchFunctionMode])
@relies_on(
    "_len_torch_dispatch_stack, _pop_torch_dispatch_stack, _push_on_torch_dispatch_stack, _len_torch_function_stack, "
    "_pop_torch_function_stack, _push_on_torch_function_stack, _get_current_function_mode_stack, "
    "_GLOBAL_DEVICE_CONTEXT"
)
def test_the_stacks_of_modes(make):
    """A mode can be put under the user's own, and taken out again."""
    ours = make()
    torch.set_default_device("cpu")
    with torch.device("cpu"), make():
        assert not dispatch.place_mode(ours, on=True)
    torch.set_default_device(None)
    vars(torch._GLOBAL_DEVICE_CONTEXT).pop("device_context", None)  # an older torch trips over the None left there
    assert dispatch.place_mode(ours, on=False) and not dispatch.place_mode(ours, on=False)


@relies_on("_engine_run_backward, _current_graph_task_id")
def test_backward_passes():
    """Every backward pass goes through it, and its accumulate_grad tells it from torch.autograd.grad."""
    heard, x = [], torch.ones(1, requires_grad=True)
    with Lifetime() as lifetime:
        lifetime.listen(events.BACKWARD, lambda call, during: heard.append((call.trains, call.is_nested)))
        torch.utils.checkpoint.checkpoint(torch.sum, x, use_reentrant=True).backward()
        torch.autograd.grad(x.sum(), x)
    assert heard == [(True, False), (True, True), (False, False)]


@relies_on(
    "_dynamo.eval_frame, _is_skip_guard_eval_unsafe_stance, _callback_from_stance, compile_wrapper, "
    "_maybe_set_eval_frame, _stance"
)
def test_compiled_calls():
    """Dynamo calls one of these functions at the start of each compiled call."""
    listener, compiled = Recorder(), torch.compile(torch.neg, backend="eager")
    with Lifetime() as lifetime:
        lifetime.listen(calls.COMPILED_CALLS, listener)
        compiled(torch.ones(1))
    assert listener.heard[0] == "before_compiled_call"
    assert not calls.SUITS_COMPILE or listener.heard[1:] == ["after_compiled_call"]


@relies_on(
    "_global_forward_pre_hooks, _global_forward_hooks, _global_forward_hooks_always_called, "
    "_global_optimizer_pre_hooks, _global_optimizer_post_hooks, _has_any_global_hook"
)
def test_global_hooks():
    """What is put in these tables is called for every module and every optimizer."""
    listener, layer = Recorder(), nn.Linear(1, 1)
    with Lifetime() as lifetime:
        lifetime.listen(calls.MODULE_CALLS, listener)
        lifetime.listen(events.STEPS, listener)
        with pytest.raises(RuntimeError):
            layer(torch.ones(2))
        torch.optim.SGD(layer.parameters()).step()
    assert listener.heard == ["before_module", "after_module", "before_update", "after_update"]


@relies_on("_call_impl, _is_fwd_grad_enabled")
def test_frames():
    """The stack shows the module that is being called, and a Function's forward differs from a no_grad block."""

    class Look(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            callers = [f.f_locals["self"] for f in frames.frames() if f.f_code.co_name == frames.MODULE_CALL]
            assert callers == [module] and frames.records_gradients()
            return x

    module = nn.Module()
    module.forward = Look.apply
    module(torch.ones(1))
    assert not torch.no_grad()(frames.records_gradients)()


@relies_on(
    "_version, _storage_address, _is_zerotensor, _indices, _values, _saved_other, _saved_self, "
    "_pytree, _set_grad_enabled, _has_storage"
)
def test_tensors():
    """Writes are counted, views share an address, and a product's node keeps its factor."""
    x = torch.ones(2)
    assert tensors.version(x.add_(1)) == 1 and tensors.storage_id(x[1:]) == tensors.storage_id(x)
    assert not tensors.untracked(torch.is_grad_enabled) and torch.is_grad_enabled()
    assert tensors.plain(x) is x and tensors.plain(torch._efficientzerotensor(2)) is None
    assert [part.tolist() for part in tensors.sparse_parts(x.to_sparse())] == [[[0, 1]], [2, 2]]
    assert [float(f) for f in tensors.saved_factors((x.requires_grad_() * 3).grad_fn)] == [3]


@relies_on("_forward_cls, _is_replica, _functions.AccumulateGrad, torch.cuda._initialized")
def test_graphs_and_replicas():
    """A node knows the Function that made it, and a replica knows that it is one."""
    x = torch.ones(1, requires_grad=True)
    first, second = graph.nodes([torch.utils.checkpoint.checkpoint(torch.neg, x, use_reentrant=True)])
    assert graph.function_of(first).__name__ == "CheckpointFunction" and second.variable is x
    assert graph.nearest_leaves([x.neg().sum()]) == [x] and not capture.in_cuda_graph()
    assert walk.is_replica(Net()._replicate_for_data_parallel()) and not walk.is_replica(Net())


@relies_on("_sequence_nr, _get_sequence_nr, _foreach_norm, _base")
def test_what_origins_need():
    """An op's node is the latest one, norms of float16 come in float32, and a view knows its base."""
    weight = nn.Parameter(torch.ones(2, 2))
    assert graph.node_number(weight.neg().grad_fn) == graph.latest_node_number()
    assert tensors.norms([torch.full((4,), 6e4).half()])[0] == 12e4
    assert tensors.is_parameter(weight.requires_grad_(False).t()) and not tensors.is_parameter(weight + 1)


@relies_on("GradScaler._scale")
def test_the_loss_scale():
    """The scaler keeps its scale in a tensor, which can be read without waiting for the device."""
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(torch.ones(()))
    assert tensors.loss_scale(scaler).data_ptr() == scaler._scale.data_ptr() and scaler._scale == 8


@relies_on("_get_fp32_precision_getter, _is_mkldnn_bf16_supported, _is_mkldnn_fp16_supported")
def test_backends():
    """The quick getter agrees with the public setting, and oneDNN can be asked about both 16-bit dtypes."""
    assert {backends.onednn_supports("bf16"), backends.onednn_supports("fp16")} <= {False, True}
    if hasattr(torch.backends.cudnn, "conv"):
        torch.set_float32_matmul_precision("high")
        assert backends.fp32_precision("cuda", "matmul") == "tf32"


@relies_on(
    "_parameters, _buffers, _modules, _orig_mod, _checkpoint_wrapped_module, Fabric's _forward_module and "
    "_original_module, _forward_hooks, _forward_pre_hooks, _forward_pre_hooks_with_kwargs, _forward_hooks_always_called"
)
def test_modules():
    """A module keeps its tensors, children and hooks in these tables, and wrappers their content under these keys."""
    from lightning import Fabric
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    norm = nn.BatchNorm1d(2)
    wrapped = Fabric(accelerator="cpu").setup_module(nn.Sequential(torch.compile(checkpoint_wrapper(norm))))
    assert {name for entry in walk.entries(wrapped) for name in entry.names} == {f"0.{k}" for k in norm.state_dict()}
    assert {walk.PARAMETERS, walk.BUFFERS, walk.CHILDREN} <= set(vars(norm))
    walk.add_shared_pre_hook(layer := nn.Identity(), lambda module, args, kwargs: ((2,), kwargs))
    assert layer(1) == 2
    walk.add_shared_pre_hook(norm, print)
    norm.register_forward_hook(print, always_call=True)
    walk.remove_forward_hooks(norm, lambda hook: hook is print)
    assert not any(table for name, table in vars(norm).items() if name.startswith("_forward"))


@pytest.mark.parametrize("use_orig_params", [False, True])
@relies_on(
    "FSDP1's _handle, _flat_param, _fqns, _local_shard, _param_infos, _shared_param_infos, _shapes, _params, "
    "_ignored_buffer_names, _inter_node_pg, _fsdp_wrapped_module"
)
def test_fsdp1(use_orig_params, one_rank):
    """A unit's flat parameter knows the names, shapes and true dtype of its parts."""
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

    net = Net()
    shapes = {name: tuple(p.shape) for name, p in net.named_parameters()}
    settings = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
    unit = FullyShardedDataParallel(net, mixed_precision=MixedPrecision(BF16), **settings)
    unit(torch.ones(1, 8))
    found = list(distributed.shards([unit]))
    assert [(shard.shape, shard.dtype) for shard in found] == [(shape, FP32) for shape in shapes.values()]
    assert [*distributed.flat_names(unit._handle.flat_param)] == [*shapes] and walk.unwrap(unit) is net
    assert distributed.ignored_buffers(unit) == set() and distributed.data_parallel_size(unit) == 1


@relies_on(
    "FSDP2's _get_fsdp_state, _fsdp_param_groups, _fsdp_param_group, _module_info, _unsharded_param, _local_tensor"
)
def test_fsdp2(one_rank):
    """A unit's groups lead to each sharded parameter, and to the module that owns it."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    layer = fully_shard(nn.Linear(2, 3, bias=False), mesh=init_device_mesh("cpu", (1,)))
    (shard,) = distributed.shards([layer])
    assert (shard.module, shard.key, tensors.plain(shard.tensor).shape) == (layer, "weight", (3, 2))
    leaves = [node.variable for node in graph.nodes([layer(torch.ones(2))]) if hasattr(node, "variable")]
    assert id(leaves[0]) in map(id, distributed.gradient_holders([layer]))


@relies_on("_DisableTorchDispatch, _is_alias_of, _base, _schema")
def test_what_the_shadow_reads():
    """Modes can be switched off, a view knows its base, and an op declares what it writes."""
    x, add = torch.ones(2), torch.ops.aten.add_.Tensor
    with Names() as mode, dispatch.hidden_from_modes():
        x.add(1)
    assert not mode.seen and tensors.base_of(x[:1]) is x
    assert dispatch.schema_of(add) == ("add_", ("self", "other", "alpha"), ("self",), False)
    with torch.inference_mode():
        assert [dispatch.is_copy_by_view_op((x,), x.to(dtype)) for dtype in (FP32, BF16)] == [False, True]


@relies_on("DDP's _comm_hooks, _get_default_store")
def test_ddp_and_the_store(one_rank):
    """DDP lists its communication hooks, and the process group has a key-value store."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    ddp = nn.parallel.DistributedDataParallel(Net())
    ddp.register_comm_hook(None, fp16_compress_hook)
    assert distributed.communication_hooks(ddp) == [fp16_compress_hook]
    assert distributed.default_store().add("key", 2) == 2


@relies_on("_InferenceMode, _execution_engine")
def test_gradients_of_our_own():
    """Autograd can be switched on inside inference mode, and its engine can be called directly."""

    def slope():
        x = torch.ones(1, requires_grad=True)
        return graph.gradients([3 * x], [x], [torch.ones(1)])

    with torch.inference_mode():
        assert dispatch.with_autograd(slope) == (3,) and not torch.is_grad_enabled()


@relies_on("_resolve_process_group")
def test_a_group_by_its_name(one_rank):
    """Functional collectives name their group."""
    assert distributed.rank_in(torch.distributed.group.WORLD.group_name) == 0


@pytest.mark.skipif(not calls.SUITS_COMPILE, reason="graphs are replayed from torch 2.13 on")
@relies_on("call_user_compiler, _compiler_name, _functorch, _ops, _higher_order_ops, _wrapped_call_impl, __compiled_fn")
def test_compiled_graphs():
    """Each graph passes through it, with its modules and lines, and is then kept in a global that we can find."""
    captured, calls_seen, net = [], [], nn.Sequential(Net())

    def capture_graph(module, backend, compile_graph):
        captured.append((fx_graphs.GraphCopy.of(module), backend))
        return functools.partial(compile_graph())

    torch.compiler.reset()
    with Lifetime() as lifetime:
        compiler.on_compile(lifetime, capture_graph)
        torch.compile(lambda x: net(x.add_(1)), backend="aot_eager")(torch.ones(1, 8))
    ((only, backend),) = captured
    last, inputs = only.graph.output_node().prev, only.graph.find_nodes(op="placeholder")
    assert sum(fx_graphs.was_written(*fx_graphs.example_tensors(node)) for node in inputs) == 1
    assert not backend.may_fuse and backend.backward_autocast
    assert compiler.module_calls(last)[-1][1].endswith("head") and any(compiler.source_lines(last))
    assert compiler.higher_order_name(torch.ops.higher_order.flex_attention) == "flex_attention"
    (earlier := torch.compile(lambda x: x + 1, backend="eager"))(torch.ones(1))
    with Lifetime() as lifetime:
        compiler.wrap_earlier_graphs(lifetime, lambda real: lambda *args: calls_seen.append(1) or real(*args))
        earlier(torch.ones(1))
    assert calls_seen == [1]


@relies_on("_compiled_call_impl, _call_impl, torch.jit._recursive")
def test_taps():
    """A module's call goes through what this attribute holds, and dynamo pays it no heed."""
    seen, layer = [], nn.Linear(1, 1)
    with Lifetime() as lifetime:
        taps.tap(lifetime, layer, lambda module, proceed, args, kwargs: seen.append(module) or proceed(*args, **kwargs))
        layer(torch.ones(1))
        torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)(torch.ones(1))
    assert seen == [layer] and layer._compiled_call_impl is None


def test_the_private_names_of_engines_are_there():
    """The tests on two ranks show what they do."""
    from torch.distributed.fsdp import _runtime_utils
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    assert _runtime_utils._cast_forward_inputs and FSDPState._pre_forward
    engine = pytest.importorskip("deepspeed").DeepSpeedEngine
    assert engine._take_model_step and engine._cast_inputs_half


@pytest.mark.skipif(torch.__version__ >= "2.13", reason="only an older FSDP2 has one group in a unit")
@relies_on("_get_managed_modules")
def test_an_older_fully_shard(one_rank):
    """It calls this before it takes the parameters."""
    from torch.distributed.fsdp import fully_shard

    from precision_hooks import PrecisionError, shard_fp32_modules

    shard_fp32_modules(net := Net(), "norm")
    with pytest.raises(PrecisionError, match=r"needs torch 2\.13"):
        fully_shard(net)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 has several groups in a unit from torch 2.13 on")
@relies_on(
    "_fully_shard, _init_param_group, _apply_to_module, _mp_policy, _get_mesh_info, _get_post_forward_mesh_info, "
    "_init_utils, _init_param_handle_from_params, _init_param_reduce_dtypes, _ignored_params, _device_mesh, "
    "_use_orig_params"
)
def test_float32_groups(one_rank):
    """Either FSDP takes its parameters through these, and a unit can have a second group."""
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    from precision_hooks import fsdp_policy, shard_fp32_modules

    first, second = Net(), Net()
    shard_fp32_modules(first, "norm"), shard_fp32_modules(second, "norm", reshard_after_forward=False)
    settings = {"mixed_precision": fsdp_policy("bf16", version=1), "device_id": torch.device("cpu")}
    for model in (FullyShardedDataParallel(first, **settings), fully_shard(second, mp_policy=fsdp_policy("bf16"))):
        kept = {shard.gathered_as for shard in distributed.shards(list(model.modules())) if shard.is_kept}
        assert kept == {FP32} and model(torch.ones(1, 8)).dtype == BF16
