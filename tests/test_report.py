import json
import os
from pathlib import Path

import pytest

from precision_hooks import Finding, Report
from precision_hooks.guard.console import Console
from precision_hooks.util.files import write_whole
from tests.support import ROOT

FINDING = Finding(
    "param-dtype", "error", "2 are wrong", "cast them", "it matters", ("a.0", "a.1"), "Net", (0, 1, 2), ("seen",)
)
REPORT = Report("bf16-mixed", "cuda:0", "native", "highest", 8, findings=[FINDING], not_checked=["non-finite: hidden"])


def test_the_text():
    assert str(REPORT).splitlines() == [
        "precision_hooks: bf16-mixed on cuda:0 (native), float32 matmul: highest, 8 ranks",
        "",
        "error[param-dtype]: 2 are wrong",
        "    a.{0,1}",
        "  ranks: 0..2",
        "  evidence: seen",
        "  why: it matters",
        "  fix: cast them",
        "",
        "not checked: non-finite: hidden",
    ]


def test_names_stay_text():
    name = "evil\n\x1b[2J{0}%s\udc80"
    report = Report(findings=[Finding("param-dtype", "error", "m", "f", names=(name,))])
    assert "evil\\n\\x1b[2J" in str(report) and "\x1b" not in str(report)
    Console(report, Path("report.json"), rank=0).save()
    assert json.loads(Path("report.json").read_text())["findings"][0]["names"] == [name]


def test_the_stored_format_in_the_manual_opens_whole():
    stored = json.loads((ROOT / "docs/report.md").read_text().split("```json")[1].split("```")[0])
    assert Report.from_dict(stored).to_dict() == stored and stored["version"] == 4
    with pytest.raises(ValueError, match="format version 2"):
        Report.from_dict({**stored, "version": 2})


def test_a_half_written_report_never_replaces_a_whole_one(monkeypatch, capsys):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    write_whole(Path("report.json"), whole := json.dumps(Report().to_dict()))
    monkeypatch.setattr(os, "fsync", full_disk)
    output = Console(REPORT, Path("report.json"), rank=0)
    output.save()
    output.save()
    assert [path.read_text() for path in Path().iterdir()] == [whole]
    assert capsys.readouterr().err.count("No space left") == 1


def test_a_module_that_is_called_by_a_number_reads_as_a_name():
    assert '\n    "0" in Sequential\n' in str(
        Finding("non-finite", "error", "m", "f", names=("0",), model="Sequential")
    )


def test_at_the_prompt_and_in_a_notebook():
    assert repr(REPORT) == str(REPORT)
    page = REPORT._repr_html_()
    assert all(text in page for text in ("bf16-mixed on cuda:0", "2 are wrong", "cast them", "non-finite: hidden"))
    assert "No findings" not in page and "No findings" not in Report()._repr_html_()
    assert "No findings" in Report("32-true", "cpu", "native", "highest", models=["Net"])._repr_html_()


def test_names_stay_text_in_a_notebook():
    name = "<img src=x onerror=alert(1)>"
    found = Finding("param-dtype", "error", name, name, names=(name,), evidence=(name,))
    page = Report("32-true", "cpu", changes=[name], findings=[found], not_checked=[name])._repr_html_()
    assert "<img" not in page and page.count("&lt;img") == 6
