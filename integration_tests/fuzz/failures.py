"""Makes one of the ops that the package itself runs fail, as a full device or a missing kernel would."""

import sys
from pathlib import Path

import torch

import precision_hooks
from precision_hooks.trace.interpreter import GraphRun

MESSAGE = "an injected failure"
# None of these takes a Python number as a tensor, which would not survive the way through a Python kernel.
_OPS = """mm addmm bmm convolution _softmax _log_softmax native_layer_norm gelu tanh aminmax amax amin abs
linalg_vector_norm sum.dim_IntList dot stack cat index_select clone isnan""".split()  # noqa: SIM905
_PACKAGE, _TORCH = (str(Path(module.__file__).parent) for module in (precision_hooks, torch))
# Between an op and the code that asks for it: torch's thin wrappers, and the tracer as it hands an op on.
_WRAPPERS = ("_ops.py", "_tensor.py", "functional.py", "_compile.py", "eval_frame.py", "fx/interpreter.py")
_HANDS_ON = ("trace/tracer.py", "compat/dispatch.py", "compat/composites.py")


class Failure:
    """Counts the package's own ops, and raises `error` from the one with the number `at`. It lasts for the process."""

    def __init__(self, at=None, error=RuntimeError):
        self.count, self._at, self._error = 0, at, error
        self._library = torch.library.Library("aten", "IMPL")
        for name in _OPS:
            self._intercept(name)

    def _intercept(self, name):
        original = torch.library.get_kernel(f"aten::{name}", "CPU")

        @torch.compiler.disable
        def kernel(keys, *args, **kwargs):
            if asker := _asker_in_the_package(sys._getframe(1)):
                self.count += 1
                if self.count == self._at:
                    raise self._error(f"{MESSAGE} in {asker}")
            return original.call_boxed(keys, *args, **kwargs)

        self._library.impl(name, kernel, "CPU", with_keyset=True)


def _asker_in_the_package(frame):
    """The package's function that asks for this op, or None if it is the program's own."""
    while frame is not None:
        path = frame.f_code.co_filename
        if path.endswith("trace/interpreter.py") and type(frame.f_locals.get("self")) is GraphRun:
            return None  # under the eager backend, this is the program's one real run of its graph
        if path.startswith(_PACKAGE):
            if not path.endswith(_HANDS_ON):
                return f"{Path(path).name}, {frame.f_code.co_name}"
        elif path != __file__ and not (path.startswith(_TORCH) and path.endswith(_WRAPPERS)):
            return None
        frame = frame.f_back
    return None
