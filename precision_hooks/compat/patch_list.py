"""Everything that the package changes in other libraries: what, when and why.

docs/patches.md is made from this list. The tests fail for a patch that is not on it, and for one that is left on.
"""

import sys
from collections.abc import Iterator
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple

import torch

from .events import HOOK_KEY
from .patching import is_wrapper

KERNELS = "kernels"  # in the place of a name: those registered for `PythonTLSSnapshot`


class When(Enum):
    GUARD = "While a guard is open"
    TRACING = "While a pass is watched or compared"
    COMPILING = "While one graph is compiled, or one compiled call ends"
    OPTION = "Only with `fp32_modules` or `keep_fp32`"
    RERUN = "While `recommend_precision`, `compare_implementations` or `compare_rollout` runs your code"
    ACCELERATE = "While a guard is open, under Accelerate or `transformers.Trainer`"
    LIGHTNING = "While a guard is open, under Lightning or Fabric"
    DEEPSPEED = "While a guard is open, under DeepSpeed"
    CALLBACK = "While a `PrecisionGuard` object exists"
    COMMAND = "Only under the `precision-hooks` command"
    UNPICKLING = "While a model that an old version pickled is loaded"


class Patch(NamedTuple):
    """Attributes of a module, or of a class in it. A class stands for its subclasses too."""

    when: When
    module: str
    owner: str  # the class; empty for the module itself
    names: str  # separated by spaces. Not every version of a library has each
    why: str

    def covers(self, owner: object, name: str) -> bool:
        """Lightning has two packages, and tests have stand-ins, so a class is known by its name alone."""
        if name not in self.names.split():
            return False
        if isinstance(owner, ModuleType):
            return owner.__name__ == self.module
        return any(cls.__name__ == self.owner for cls in (owner if isinstance(owner, type) else type(owner)).__mro__)

    def owners(self) -> list[Any]:
        """Those that the program has imported."""
        module = sys.modules.get(self.module)
        found = [vars(module).get(self.owner) if self.owner else module] if module else []
        for each in found:
            found += type.__subclasses__(each) if isinstance(each, type) else []
        return [each for each in found if each is not None]


_DYNAMO = "torch._dynamo.eval_frame"
_MODULES = "torch.nn.modules.module"
_FSDP = "torch.distributed.fsdp"
# fmt: off
PATCHES = (
    Patch(When.GUARD, "torch.autograd", "", "_engine_run_backward",
          "To hear of each backward pass, whoever starts it. Code that runs yours again uses it too."),
    Patch(When.GUARD, "torch.optim.optimizer", "", "_global_optimizer_pre_hooks _global_optimizer_post_hooks",
          "One entry in each table, to hear of each optimizer step."),
    Patch(When.GUARD, "torch.amp", "GradScaler", "scale unscale_ step",
          "To find the loss scaler and the loss before its factor, and to tell a skipped step."),
    Patch(When.GUARD, "torch.utils", "", "swap_tensors",
          "It refuses a tensor to which there is a weak reference, so the guard's references step aside."),
    Patch(When.GUARD, "torch._dynamo.output_graph", "OutputGraph", "call_user_compiler",
          "To keep a copy of each new graph for its replay. The wrapper around a compiled graph stays, and is inert."),
    Patch(When.GUARD, _MODULES, "Module", "_compiled_call_impl",
          "Set on each guarded model and its children, not on the class, to see their calls and outputs. A forward "
          "hook would be pickled with the model, and traced by dynamo."),
    Patch(When.GUARD, "torch._dynamo.variables.nn_module", "UnspecializedNNModuleVariable",
          "var_getattr tp_getattro_impl", "To hide that slot from dynamo."),
    Patch(When.GUARD, "torch.jit._recursive", "", "ignored_attributes", "To hide that slot from TorchScript."),
    Patch(When.GUARD, "torch.nn.parallel", "DistributedDataParallel", "__init__",
          "In a plain loop, to hear that the model has been wrapped."),
    Patch(When.GUARD, "torch.distributed.pipelining.stage", "PipelineStage",
          "_forward_metadata_inference _backward_metadata_inference _shape_inference",
          "A stage first runs on uninitialised memory, which must not be judged."),

    Patch(When.TRACING, _MODULES, "", "_global_forward_pre_hooks _global_forward_hooks "
          "_global_forward_hooks_always_called",
          "One entry in each table, to hear of modules' calls. They are off inside compiled calls."),
    Patch(When.TRACING, _MODULES, "", "_has_any_global_hook", "Or `torch.compile` would warn of those hooks."),
    Patch(When.TRACING, _DYNAMO, "", "_is_skip_guard_eval_unsafe_stance set_skip_guard_eval_unsafe "
          "_callback_from_stance",
          "To hear that a compiled call begins and ends. Also until a guarded run first trains."),
    Patch(When.TRACING, "torch", "inference_mode", "__enter__ __exit__",
          "It puts back the dispatch keys that it began with, which must not include our mode's."),
    Patch(When.TRACING, "torch", "Tensor", "__new__", "Under any dispatch mode, torch refuses to make a subclass."),
    Patch(When.TRACING, "torch", "Tensor", "tolist numpy",
          "They read values back without an op. Only from the first op in 16 or 8 bits on."),
    Patch(When.TRACING, "torch.jit._trace", "", "_trace_impl", "`jit.trace` must record none of our ops or frames."),
    Patch(When.TRACING, "torch.jit", "", "trace_module", "Likewise."),
    Patch(When.TRACING, "torch.export._trace", "", "_export_to_torch_ir",
          "Strict export fails if there is a global module hook."),
    Patch(When.TRACING, "torch.ops.aten", "", KERNELS,
          "A dozen composite ops would give other bits under a dispatch mode. From the first op under autocast on, "
          "also the ninety or so that switch autocast off for their parts. Only threads with a mode meet them."),
    Patch(When.TRACING, "torch.library", "Library", "impl",
          "Under autocast, to give such a kernel to an op that a library registers in mid-pass."),

    Patch(When.COMPILING, "torch._functorch.aot_autograd", "", "prepare_aot_module_simplified aot_stage1_graph_capture",
          "Only for a graph that calls Python: to copy the ATen graph that is traced from it."),
    Patch(When.COMPILING, _DYNAMO, "", "_maybe_set_eval_frame",
          "In a watched pass, the first moment at which the mode may leave."),

    Patch(When.OPTION, _FSDP, "FullyShardedDataParallel", "__init__", "To give the kept modules a float32 unit."),
    Patch(When.OPTION, f"{_FSDP}._init_utils", "", "_init_param_handle_from_params", "Likewise."),
    Patch(When.OPTION, f"{_FSDP}._fully_shard._fully_shard", "",
          "_init_param_group _apply_to_module _get_managed_modules", "The same for FSDP2."),
    Patch(When.OPTION, "deepspeed.runtime.engine", "", "init_autocast_params",
          "To keep DeepSpeed's autocast off their gradients."),

    Patch(When.RERUN, _MODULES, "Module", "__call__",
          "To see each module's inputs and outputs. The commands use it to find a script's models, too."),
    Patch(When.RERUN, "torch.autograd", "Function", "apply", "To hand float32 inputs to a custom Function."),
    Patch(When.RERUN, "torch.amp.autocast_mode", "autocast", "__enter__",
          "In the float32 run, to switch off an autocast that the code enters itself."),
    Patch(When.RERUN, "triton.runtime.jit", "KernelInterface", "__getitem__", "To see a Triton kernel's launch."),

    Patch(When.ACCELERATE, "accelerate.accelerator", "Accelerator",
          "prepare prepare_model prepare_optimizer init_trackers end_training autocast",
          "To check what is prepared, to log to trackers, and to end the run. `autocast` only with op lists."),
    Patch(When.ACCELERATE, "accelerate.optimizer", "AcceleratedOptimizer", "step", "To count real steps."),
    Patch(When.ACCELERATE, "accelerate.data_loader", "", "send_to_device", "To see each batch."),
    Patch(When.ACCELERATE, "transformers.trainer", "Trainer",
          "_load_from_checkpoint _save_optimizer_and_scheduler _load_optimizer_and_scheduler",
          "To store the precision with a checkpoint, and to check it on resuming."),
    Patch(When.ACCELERATE, "transformers.trainer", "Trainer",
          "prediction_step evaluation_loop create_accelerator_and_postprocess",
          "To watch evaluation, and to follow the Trainer to a new Accelerator."),
    Patch(When.ACCELERATE, "transformers.trainer_callback", "CallbackHandler", "on_log", "To add figures to a log."),

    Patch(When.LIGHTNING, "lightning.fabric.plugins", "Precision",
          "convert_module module_init_context convert_input forward_context",
          "To see weights and batches before they are cast. `forward_context` only with op lists."),
    Patch(When.LIGHTNING, "lightning.fabric", "Fabric", "load", "To check a checkpoint's precision."),

    Patch(When.DEEPSPEED, "deepspeed.runtime.engine", "DeepSpeedEngine", "_take_model_step backward scale",
          "To hear of steps, and to see the loss before the engine scales it."),

    Patch(When.CALLBACK, "transformers.trainer", "Trainer", "train evaluate predict",
          "No hook tells a callback that one of these has begun or failed."),
    Patch(When.CALLBACK, "lightning.fabric", "Fabric", "init_module setup setup_module setup_optimizers call",
          "Fabric has no hooks for its set-up."),
    Patch(When.CALLBACK, "lightning.pytorch.strategies.launchers.multiprocessing", "_MultiProcessingLauncher", "launch",
          "To bring the report back from spawned ranks."),

    Patch(When.COMMAND, "accelerate.accelerator", "Accelerator", "__init__", "To guard each Accelerator."),
    Patch(When.COMMAND, "torch.optim", "Optimizer", "__init__", "To find a plain script's optimizer."),
    Patch(When.COMMAND, "lightning.fabric.plugins", "HalfPrecision", "convert_module",
          "`recommend` keeps the weights from before their cast to 16 bits."),
    Patch(When.COMMAND, "deepspeed.runtime.engine", "DeepSpeedEngine", "__init__", "To find a script's engine."),

    Patch(When.UNPICKLING, _MODULES, "Module", "__setstate__", "To turn the old hooks into today's."),
)
# fmt: on


def is_listed(owner: object, name: str) -> bool:
    return any(patch.covers(owner, name) for patch in PATCHES)


def patches_in_place() -> Iterator[tuple[Patch, str]]:
    """Each listed patch that is on now, with its name. The slot on single modules is not looked for."""
    for patch in PATCHES:
        if patch.names == KERNELS and torch._C._dispatch_has_kernel("precision_hooks::run_pending"):
            yield patch, KERNELS
        for owner in patch.owners():
            yield from ((patch, name) for name in patch.names.split() if _is_ours(vars(owner).get(name)))


def _is_ours(value: Any) -> bool:
    if isinstance(value, dict):
        return HOOK_KEY in value
    if isinstance(value, list):
        return "_compiled_call_impl" in value
    if isinstance(value, classmethod):
        return str(value.__func__.__module__).startswith("precision_hooks.")
    return is_wrapper(value)


def manual() -> str:
    """The text of docs/patches.md."""
    parts = [
        "# What is patched, and when",
        "<!-- Generated by `make docs` from precision_hooks/compat/patch_list.py. -->",
        "Importing the package patches nothing. A patch is on only for as long as its section says, and only in a\n"
        "library that the program imports. An attribute gets one wrapper however many guards are open, and a\n"
        "method is patched on its class, so that objects still pickle. If another library wraps an attribute\n"
        "after us, our wrapper stays beneath theirs, and only passes calls on.",
        "Three more things are temporary. A watched pass puts a dispatch mode on its thread, and hooks on the\n"
        "nodes of its autograd graph. Where that mode has to leave in the middle of your code, `sys.settrace` is\n"
        "set until your next line. And an entry in `sys.meta_path` waits for a library that is yet to be imported.",
    ]
    for when in When:
        rows = [f"| {_describe(patch)} | {patch.why} |" for patch in PATCHES if patch.when is when]
        parts += [f"## {when.value}", "\n".join(["| What | Why |", "|---|---|", *rows])]
    return "\n\n".join(parts)


def _describe(patch: Patch) -> str:
    if patch.names == KERNELS:
        return "Kernels for some of ATen's composite ops"
    names = ", ".join(f"`{name}`" for name in patch.names.split())
    return f"{names} of `{patch.owner}`" if patch.owner else f"{names} in `{patch.module}`"
