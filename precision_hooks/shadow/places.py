"""Where an op ran, also in a module that nobody told us of: a frozen VAE, a reward model."""

from collections.abc import Mapping

from torch import nn

from ..compat.frames import MODULE_CALL, frames
from ..compat.walk import places, unwrap
from ..facts import Named, Site
from ..trace.sites import here


class Places:
    """`modules` are by `id`. Any other module is named from the outermost one at work that holds it."""

    def __init__(self, modules: Mapping[int, Named]) -> None:
        self.modules = dict(modules)
        self.strangers: dict[str, nn.Module] = {}  # held, so that no other module takes their `id`
        self._guarded = {named.model for named in modules.values()}
        self._training: set[str] = set()
        self._sites: dict[tuple[int, str], Site] = {}

    def site(self) -> Site:
        if (site := here(self.modules)).module is None and self.meet_caller():
            site = here(self.modules)
        return self._sites.setdefault((id(site.module), site.line), site)

    def is_guarded(self, module: Named | None) -> bool:
        """Where no model is known at all, as in a whole script, a guard would get those that train."""
        if module is None or self._guarded:
            return module is None or module.model in self._guarded
        return module.model in self._training

    def meet_caller(self) -> bool:
        """Name the outermost module that is being called, unless a known one is at work. Returns whether it did."""
        calls = [frame.f_locals.get("self") for frame in frames() if frame.f_code.co_name == MODULE_CALL]
        if not calls or any(id(module) in self.modules for module in calls):
            return False
        methods = [frame for frame in frames() if frame.f_code.co_varnames[:1] == ("self",)]
        for owner in (frame.f_locals.get("self") for frame in reversed(methods)):  # as in `vae.encode(...)`
            if isinstance(owner, nn.Module) and id(calls[-1]) in (found := names_in(owner, self._label(owner))):
                self.strangers[label := self._label(owner)] = owner
                if any(weight.requires_grad for weight in owner.parameters()):
                    self._training.add(label)
                self.modules = found | self.modules
                return True
        return False

    def _label(self, root: nn.Module) -> str:
        taken, name = {named.model for named in self.modules.values()}, type(unwrap(root)).__name__
        labels = (f"{name} #{number}" if number > 1 else name for number in range(1, len(taken) + 2))
        return next(label for label in labels if label not in taken)


def names_in(root: nn.Module, label: str) -> dict[int, Named]:
    """Each module's first name, by its `id`."""
    return {id(module): Named(label, (prefix[:-1],), classes) for prefix, module, classes in [*places(root)][::-1]}
