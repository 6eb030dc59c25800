"""Which of the trainer's modules make most of its rounding error."""

import re
from typing import NamedTuple

from ...analysis.record import record_pass
from ...analysis.summary import summarize_pass
from ...compat.walk import places
from ...util.names import summarize
from ...util.patterns import suggest_modules
from .episodes import Episode
from .logits import logits_of
from .trainer import TrainersModel

_TOKENS = 128  # of one sequence, since the shadow keeps a float32 copy of each activation
_WORTH_KEEPING = 0.15  # the share from which a kind of module is worth its cost in float32


class Shares(NamedTuple):
    by_module: dict[str, float]
    by_kind: dict[str, float]  # equal layers together, from the largest
    fp32_modules: list[str]


def error_shares(trainer: TrainersModel, episode: Episode) -> Shares | None:
    model = max(trainer.roots, key=lambda root: sum(each.numel() for each in root.parameters()), default=None)
    if model is None:
        return None
    ids = trainer.ids_of(episode)[: episode.prompt_length + _TOKENS][-_TOKENS:]
    with trainer.sandboxed(), record_pass(model) as recorded:
        logits_of(trainer.model(ids[None]), len(ids)).float().log_softmax(-1)
    table = summarize_pass(recorded.recording).table
    shares = {row.name: row.share for row in (table.rows if table else ()) if row.share is not None}
    if not shares:
        return None
    layers: dict[str, list[str]] = {}
    for name in shares:
        layers.setdefault(re.sub(r"\b\d+\b", "", name), []).append(name)
    kinds = sorted(((sum(map(shares.__getitem__, names)), names) for names in layers.values()), reverse=True)
    everything = [place.prefix[:-1] for place in places(model)]
    innermost = [(share, names) for share, names in kinds if not any(_holds(names[0], other) for other in shares)]
    kept = [name for at, (share, names) in enumerate(innermost) if not at or share >= _WORTH_KEEPING for name in names]
    by_kind = {}
    for share, names in kinds:
        label = summarize(names, 60) or "the model"
        by_kind[label if (share, names) in innermost else f"{label}, outside its children"] = share
    return Shares(shares, by_kind, suggest_modules(kept, everything) if kept else [])


def _holds(name: str, other: str) -> bool:
    return other != name and (not name or other.startswith(f"{name}."))
