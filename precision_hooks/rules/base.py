"""What a rule is: a name, a page, and checks that each read one kind of fact."""

import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, get_type_hints

from ..facts import Named, Run, Site
from ..report import Finding
from ..util.source import short_paths


class Candidate(NamedTuple):
    """A finding, unless an earlier one explains it: then it becomes that one's evidence."""

    finding: Finding
    explained_by: Callable[[Finding], bool]


Findings = Iterator[Candidate]
Check = Callable[[Any, Run], Findings]
_Check = TypeVar("_Check", bound=Check)
_Item = TypeVar("_Item", bound=Named)


@dataclass(eq=False)
class Rule:
    """`explained_by` names the rules whose finding on the same tensors takes this one's as its evidence."""

    name: str
    summary: str  # one short sentence
    what: str
    why: str
    example: str
    fix: str
    limits: str
    severity: str = "warning"  # as every rule that is added after a release starts
    explained_by: tuple[str, ...] = ()
    applies: Callable[[Run], bool] = lambda run: True  # if not, it is never listed in `not_checked`
    needs_compile: bool = False
    checks: dict[type, Check] = field(default_factory=dict, repr=False)

    def check(self, function: _Check) -> _Check:
        """Register a check. The annotation of its first parameter is the fact that it reads."""
        self.checks[next(iter(get_type_hints(function).values()))] = function
        return function

    def finding(
        self,
        message: str,
        *,
        why: str,
        fix: str,
        about: Iterable[Named] = (),
        at: Site | None = None,
        evidence: Iterable[str] = (),
        severity: str | None = None,
        explained_by: Callable[[Finding], bool] = lambda cause: False,
    ) -> Candidate:
        """A finding `about` tensors of one model, or `at` a place inside the step."""
        items = [*about, *([at.module] if at and at.module else [])]
        found = Finding(
            rule=self.name,
            severity=severity or self.severity,
            message=short_paths(message),
            fix=short_paths(fix),
            why=short_paths(why),
            names=tuple(item.name for item in items if item.name),
            model=items[0].model if items else None,
            evidence=(*evidence, *([f"at {at.line}"] if at and at.line else [])),
        )
        return Candidate(found, lambda c: explained_by(c) or (c.rule in self.explained_by and same_tensors(c, found)))

    def page(self) -> str:
        """The rule's page, in Markdown."""
        parts = {"What": self.what, "Why": self.why, "Example": "", "Fix": self.fix, "Known limits": self.limits}
        blocks = [f"## {self.name}", f"Default severity: {self.severity}."]
        for title, text in parts.items():
            paragraph = " ".join(f"**{title}.** {text}".split())
            blocks.append(textwrap.fill(paragraph, 100, break_long_words=False, break_on_hyphens=False))
            if title == "Example":
                blocks.append(f"```python\n{textwrap.dedent(self.example).strip()}\n```")
        return "\n\n".join(blocks)


def same_tensors(known: Finding, new: Finding) -> bool:
    return known.model == new.model and set(new.names) <= set(known.names)


def by_model(items: Iterable[_Item]) -> list[list[_Item]]:
    groups: dict[str | None, list[_Item]] = {}
    for item in items:
        groups.setdefault(item.model, []).append(item)
    return list(groups.values())
