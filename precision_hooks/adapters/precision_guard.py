"""`PrecisionGuard`: one callback for Lightning, Fabric and `transformers.Trainer`. It imports none of them."""

import inspect
from typing import Any

from ..compat.patching import PROCESS
from ..options import OPTIONS
from .accelerate.trainer_calls import TRAINER_CALLS, TransformersCallback
from .lightning.callback import LightningCallback
from .lightning.spawn import LAUNCHES

_BASES = {
    "lightning.pytorch.callbacks.callback": "Callback",
    "pytorch_lightning.callbacks.callback": "Callback",
    "transformers.trainer_callback": "TrainerCallback",
}


class PrecisionGuard(LightningCallback, TransformersCallback):
    """Checks that the precision you asked for is the one you get. `report` holds what the latest run found."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._listen()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_own_loop": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._listen()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        """Both Trainers have this hook, and each part acts only on a run of its own."""
        LightningCallback.on_train_end(self)
        TransformersCallback.on_train_end(self)

    def _listen(self) -> None:
        """No hook tells a callback that ranks are about to be spawned, or that `train()` has begun or failed."""
        for calls in (LAUNCHES, TRAINER_CALLS):
            calls.keep_for(self)


class LaunchedGuard(PrecisionGuard):
    """The one that `precision-hooks run` adds."""

    yields = True


def _inherit(module: Any) -> None:
    """Each Trainer and each CLI wants its own package's base class. Importing a package would reset its log level."""
    PrecisionGuard.__bases__ = (*PrecisionGuard.__bases__, getattr(module, _BASES[module.__name__]))


def _describe_options(init: Any) -> None:
    """What LightningCLI and `help` see."""
    parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    init.__doc__, init.__annotations__ = "Guard each run of a Trainer or a Fabric.\n\nArgs:\n", {}
    for name, option in OPTIONS.items():
        default = [] if option["default"] == () else option["default"]
        init.__annotations__[name] = kind = option["accepts"] | None
        text = f"{option['help']}; changes the run" if option["changes"] else option["help"]
        init.__doc__ += f"    {name}: {text}\n"
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind))
    init.__signature__ = inspect.Signature(parameters)


_describe_options(PrecisionGuard.__init__)
PrecisionGuard.__module__ = "precision_hooks"  # the path that configs and pickles store
for _name in _BASES:
    PROCESS.when_imported(_name, _inherit)
