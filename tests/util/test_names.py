import itertools
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from precision_hooks.util.names import summarize
from precision_hooks.util.patterns import Patterns, suggest

PARTS = [
    "0",
    "1",
    "2",
    "3",
    "10",
    "007",
    "norm",
    "layer_norm",
    "q_proj",
    "k_proj",
    "proj",
    "weight",
    "bias",
    "a,b",
    "{x}",
    "*",
]
NAMES = st.lists(
    st.lists(st.sampled_from(PARTS), min_size=1, max_size=4).map(".".join), min_size=1, max_size=40, unique=True
)
quick = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def expand(pattern):
    """As a shell expands braces."""
    choices = []
    for braces, letter in re.findall(r"\{((?:\\.|[^\\}])*)\}|(\\.|.)", pattern):
        items = re.findall(r"((?:\\.|[^\\,])*),", braces + ",") if not letter else [letter]
        spans = [re.fullmatch(r"(\d+)\.\.(\d+)", item) or item for item in items]
        choices.append(
            [str(n) for s in spans for n in ([s] if isinstance(s, str) else range(int(s[1]), int(s[2]) + 1))]
        )
    return [re.sub(r"\\(.)", r"\1", "".join(parts)) for parts in itertools.product(*choices)]


@quick
@given(NAMES)
def test_groups_expand_to_exactly_the_names(names):
    patterns = summarize(names, width=10**6).split(", ") if names else []
    assert sorted(name for pattern in patterns for name in expand(pattern)) == sorted(names)


@quick
@given(NAMES, st.randoms())
def test_a_suggested_pattern_matches_exactly_its_names(everything, random):
    names = random.sample(everything, random.randint(1, min(4, len(everything))))
    patterns = suggest(names, everything)
    assert patterns or len(names) == len(everything) or sum(map(len, names)) > 60
    assert not patterns or {name for name in everything if Patterns(patterns).match([name])} == set(names)


def test_layers_fold_into_one_line():
    names = [f"layers.{n}.mlp.{kind}_proj.weight" for n in range(30) for kind in ("gate", "up", "down")]
    assert summarize(names) == "layers.{0..29}.mlp.{gate,up,down}_proj.weight"


def test_what_does_not_fit_is_counted():
    text = summarize([f"block{n}.part{n}" for n in range(10_000)])
    assert len(text) < 400 and text.endswith(f"and {10_000 - text.count('block'):,} more")
