from itertools import islice

import pytest

from precision_hooks.facts import ShadowedPasses
from precision_hooks.guard.history import describe_shadowed, with_row
from precision_hooks.observe.reasons import next_average_step, next_look


def first_steps(following, count, after=3):
    def steps(step):
        while True:
            yield (step := following(step))

    return list(islice(steps(after), count))


@pytest.mark.parametrize(
    ("every", "expected"),
    [
        (1000, [100, 200, 400, 800, 1000, 2000, 3000]),
        (250, [100, 200, 250, 500, 750, 1000, 1250]),
        (400, [100, 200, 400, 800, 1200, 1600, 2000]),
        (2, [4, 6, 8, 10, 12, 14, 16]),
    ],
)
def test_the_steps_of_later_looks(every, expected):
    assert first_steps(lambda step: next_look(step, every), 7) == expected


def test_the_steps_for_averages():
    assert first_steps(lambda step: next_average_step(step, has_average=False), 4) == [20, 1000, 4000, 16_000]
    assert first_steps(lambda step: next_average_step(step, has_average=True), 4) == [20, 40, 80, 160]


def test_a_long_history_is_thinned_evenly_and_keeps_its_ends():
    rows = []
    for step in range(1, 4001):
        rows = with_row(rows, {"step": step})
    steps = [row["step"] for row in rows]
    assert (len(steps), steps[0], steps[-1]) == (1000, 1, 4000)
    assert max(after - before for before, after in zip(steps, steps[1:], strict=False)) <= 8  # noqa: RUF007


def test_the_closing_line_says_what_was_shadowed_and_when():
    assert describe_shadowed(ShadowedPasses((1,), 1, 1.0, False)) == "100% of ops shadowed in step 1"
    long_run = ShadowedPasses((1, 100, 200, 400, 800, 50_000), 54, 0.979, True)
    assert describe_shadowed(long_run) == "97% of ops shadowed on sampled rows in 54 steps from 1 to 50,000"
