import linecache
import os

import pytest

from precision_hooks.report import Finding
from precision_hooks.util.source import code_of, short_paths


@pytest.fixture
def script(tmp_path, monkeypatch):
    folder = tmp_path / "my project"
    (folder / "src").mkdir(parents=True)
    monkeypatch.chdir(folder)
    (path := folder / "src/train.py").write_text("x = t.bfloat16()\n\n    y = x.cos()\n")
    return os.path.realpath(path)


def test_paths_are_shortened_from_the_working_folder_or_the_package(script):
    library = f"{os.getcwd()}/.venv/lib/site-packages/trl/loss.py"
    text = f"from {script}:1 and {library}:20 up to cos (at {script}:3), or /elsewhere/net.py:7"
    assert (
        short_paths(text)
        == "from src/train.py:1 and trl/loss.py:20 up to cos (at src/train.py:3), or /elsewhere/net.py:7"
    )


def test_a_finding_names_its_file_once_and_shows_each_line_once(script):
    evidence = (f"the rounding came in at {script}:1", f"at {script}:3", f"again at {script}:3")
    found = Finding("rule", "warning", "it is off", f"keep float32 from {script}:1", evidence=evidence)
    assert str(found).splitlines()[1:] == [
        "  --> src/train.py:3",
        "      3 | y = x.cos()",
        "  evidence: the rounding came in at line 1",
        "      1 | x = t.bfloat16()",
        "  evidence: again at line 3",
        "  fix: keep float32 from line 1",
    ]
    assert found.to_dict()["evidence"] == list(evidence)


def test_only_source_is_read(script, monkeypatch):
    with open("notes.txt", "w") as file:
        file.write("private\n")
    monkeypatch.setitem(linecache.cache, "<cell 1>", (4, None, ["a = 1\n"], "<cell 1>"))
    lines = [f"{os.getcwd()}/notes.txt:1", f"{script}:99", "/gone.py:1", "", "<cell 1>:1"]
    assert list(map(code_of, lines)) == ["", "", "", "", "a = 1"]
