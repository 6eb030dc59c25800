"""The names of modules, and which module and which line of the user's is running now."""

import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

from torch import fx, nn

from ..compat.compiler import module_calls, source_lines
from ..compat.frames import MODULE_CALL, frames, local_values, method_owners, module_calls_under_way
from ..compat.walk import Place, places, unwrap
from ..facts import Named, Site
from .interpreter import GraphRun, running

NOWHERE = Site(None, "")
_NOT_THE_USERS = frozenset(
    {"torch", "accelerate", "lightning", "pytorch_lightning", "lightning_fabric", "deepspeed", "precision_hooks"}
    | {"contextlib", "functools", "lightning_utilities"}
)
_is_users: dict[int, tuple[bool, CodeType]] = {}  # by `id`, since code is slow to hash


class ModuleIndex:
    """Each module's first name, by its `id`.

    A module that nobody told us of, such as a frozen VAE, is named from the outermost one at work that holds it.
    """

    def __init__(self, models: Mapping[str, list[Place]]) -> None:
        self.names: dict[int, Named] = {}
        self.unregistered_modules: dict[str, nn.Module] = {}  # held, so that no other module takes their `id`
        self.calls_around = 0  # of modules, that were under way when it was made
        self._guarded = set(models)
        self._guesses = not models  # as for a whole script: a guard would get the models that train
        self._sites: dict[object, Site] = {}
        for label, paths in models.items():
            self._add(label, paths)

    @classmethod
    def of(cls, model: nn.Module) -> "ModuleIndex":
        index = cls({type(unwrap(model)).__name__: list(places(model))})
        index.calls_around = module_calls_under_way()
        return index

    @property
    def graph_run(self) -> GraphRun | None:
        """That of the compiled graph whose ops this thread is running."""
        return running.graph

    def is_guarded(self, module: Named | None) -> bool:
        return module is not None and module.model in self._guarded

    def site(self) -> Site:
        """This runs for every op."""
        run = running.graph
        return self._site_on_stack() if run is None or run.node is None else self._site_in_graph(run.node, run)

    def _site_on_stack(self) -> Site:
        frame: FrameType | None = sys._getframe(2)  # noqa: SLF001
        module = user = called = None
        while frame is not None and (module is None or user is None):
            code = frame.f_code
            if code.co_name == MODULE_CALL:
                if module is None:
                    called = frame.f_locals.get("self")
                    module = self.names.get(id(called))
            elif user is None:
                known = _is_users.get(id(code))
                if known[0] if known else is_users(frame):
                    user = frame
            frame = frame.f_back
        if module is None and called is not None and self._name_unregistered(called):
            return self._site_on_stack()
        key = (id(module), id(user.f_code), user.f_lineno) if user else (id(module), 0, 0)
        site = self._sites.get(key)
        if site is None:
            line = f"{user.f_code.co_filename}:{user.f_lineno}" if user else ""
            site = self._sites[key] = Site(module, line, self.is_guarded(module))
        return site

    def site_of(self, node: fx.Node, run: GraphRun) -> Site:
        """For a node of a compiled graph. The module is None if it is in none that the graph calls."""
        found = run.module_of(node)
        if found is not None and id(found) not in self.names:
            self._name_unregistered(found, [run.module_at(path) for _, path in module_calls(node)])
        module = self.names.get(id(found))
        line = next((f"{path}:{number}" for path, number in source_lines(node) if _is_users_file(path)), "")
        return self._sites.setdefault((id(module), line), Site(module, line, self.is_guarded(module)))

    def _site_in_graph(self, node: fx.Node, run: GraphRun) -> Site:
        site = self.site_of(node, run)
        if site.module is not None and site.line:
            return site
        around = self._site_on_stack()
        module, line = site.module or around.module, site.line or around.line
        return self._sites.setdefault((id(module), line), Site(module, line, self.is_guarded(module)))

    def _name_unregistered(self, called: nn.Module, callers: Sequence[Any] = ()) -> bool:
        for owner in (*reversed(list(method_owners())), *callers):  # as in `vae.encode(...)`
            paths = list(places(owner)) if isinstance(owner, nn.Module) else []
            if any(place.module is called for place in paths):
                label = unique_label(owner, self._guarded | self.unregistered_modules.keys())
                self.unregistered_modules[label] = owner
                self._add(label, paths)
                if self._guesses and any(weight.requires_grad for weight in owner.parameters()):
                    self._guarded.add(label)
                return True
        return False

    def _add(self, label: str, paths: list[Place]) -> None:
        for prefix, module, classes in paths:
            if id(module) not in self.names:
                self.names[id(module)] = Named(label, (prefix[:-1],), classes)


def unique_label(model: nn.Module, taken: Iterable[str]) -> str:
    name = type(unwrap(model)).__name__.removeprefix("FSDP") or "model"
    same = sum(known.partition(" #")[0] == name for known in taken)
    return f"{name} #{same + 1}" if same else name


def is_users(frame: FrameType) -> bool:
    code = frame.f_code
    if id(code) not in _is_users:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_generated = code.co_filename.startswith("<eval_with_key")  # by torch.fx
        _is_users[id(code)] = package not in _NOT_THE_USERS and not is_generated, code
    return _is_users[id(code)][0]


@functools.cache
def _is_users_file(path: str) -> bool:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _NOT_THE_USERS)
    return not any(path.startswith(file.removesuffix("__init__.py")) for file in files if file)


def users_line() -> str:
    return next((f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in frames() if is_users(frame)), "")


def users_locals() -> tuple[str, list[object]]:
    """The name of the user's function that is running, and the values of its variables.

    Inside torch.nn.functional it has none: `ctc_loss`, for one, fills a tensor of lengths without an op.
    """
    for frame in frames():
        if frame.f_globals is vars(nn.functional):
            return frame.f_code.co_name, []
        if is_users(frame):
            name = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
            return name.rpartition("<locals>.")[2], list(local_values(frame).values())
    return "", []
