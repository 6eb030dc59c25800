"""A quick set of generated programs, and proof that the generator's checks can fail. `make fuzz` runs many more."""

import textwrap

import pytest
import torch

from integration_tests.fuzz.parts import PARTS
from integration_tests.fuzz.program import SETTINGS, Program, generate
from tests.support import python

needs_replay = pytest.mark.skipif(torch.__version__ < "2.13", reason="graphs are replayed from torch 2.13 on")


@needs_replay
def test_a_quick_set_has_no_fault():
    result = python(
        "-m", "integration_tests.fuzz", "--quick", "--first", 0, "--programs", 12, "--shrink", 0, timeout=900
    )
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]


def test_seeds_repeat_and_reach_every_part_and_setting():
    programs = [generate(seed) for seed in range(2000)]
    assert programs[:20] == [generate(seed) for seed in range(20)]
    assert all(Program.from_json(program.to_json()) == program for program in programs)
    unreached = set(PARTS) - {name for program in programs for name in program.parts}
    assert all(name.startswith("Fp8") for name in unreached)  # torchao may be missing
    for name, values in SETTINGS.items():
        assert {getattr(program, name) for program in programs} == set(values)


@pytest.mark.parametrize("text", ['{"layers": ["Typo"]}', '{"layers": ["Mlp"], "loop": "typo"}'])
def test_a_misspelt_program_is_refused(text):
    with pytest.raises(ValueError, match=r"[Tt]ypo"):
        Program.from_json(text)


# This spoils the package for programs with one part, so that one process can try them all.
SPOILED = """
    import os, sys, torch
    import precision_hooks
    from integration_tests.fuzz import __main__ as fuzz, figures, isolation, loop
    from integration_tests.fuzz.program import Program

    def spoiled_guard(model, *args, **options):
        if "BatchNorm" in str(model):
            os.abort()
        if "Dropout" in str(model):
            torch.rand(1)
        if "Gated" in str(model):
            torch.backends.cuda.enable_flash_sdp(False)
        return precision_hooks.guard_model(model, *args, **options)

    def spoiled_figures(comparison, honest=figures.Told.by):
        told = honest(comparison)
        return told._replace(output_error=1.2 * told.output_error)

    loop.guard_model, figures.Told.by = spoiled_guard, spoiled_figures
    programs = [["BatchNorm"], ["Mlp", ["Residual", "Dropout"], "Scan"], ["Gated"]]
    fuzz.programs_for = lambda arguments: [Program(layers) for layers in programs]
    code = fuzz.main()

    def spin():
        while True:
            pass

    print(isolation.isolated(spin, seconds=1).problem)
    sys.exit(code)
"""


@needs_replay
def test_planted_faults_are_found_and_shrunk_and_a_crash_ends_nothing():
    result = python("-c", textwrap.dedent(SPOILED), timeout=600)
    assert result.returncode == 1, result.stderr[-2000:]
    for expected in (
        "with a guard: its process ends with -6",
        "random state",
        """--check untouched --program '{"layers": ["Dropout"]}'""",
        "these differ: attention backends",
        "3 FAULTS: the output's error is false",
        "it hangs",
    ):
        assert expected in result.stdout, result.stdout
