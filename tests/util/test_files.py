import json
from pathlib import Path

import pytest

from precision_hooks import PrecisionError, Report
from precision_hooks.report.page import render_page
from precision_hooks.report.table import Table
from precision_hooks.util.files import PAGE, PLAN, PLAN_HEADER, REPORT, check_writable, write_output

OURS = {
    REPORT: json.dumps(Report().to_dict()),
    PAGE: render_page(Table(), ()),
    PLAN: f'{PLAN_HEADER}\nprecision: "bf16-mixed"\n',
}
THEIRS = [
    b"import torch\n",
    b'{"model_type": "llama", "version": 1}',
    b"<!doctype html>\n<p>My own page</p>",
    f"{OURS[PLAN]}exclude: [head]\n".encode(),
    b"PK\x03\x04\x00\xff\xfe",
    b"[" * 100_000,
]


@pytest.mark.parametrize("kind", OURS, ids=lambda kind: kind.name)
def test_a_file_of_another_kind_is_never_replaced(kind):
    Path("link").symlink_to("file")
    for content in (*THEIRS, *(text.encode() for other, text in OURS.items() if other is not kind)):
        Path("file").write_bytes(content)
        for path in map(Path, ("file", "link")):
            with pytest.raises(PrecisionError, match=f"something else in it than a {kind.name}"):
                check_writable(path, kind)
            with pytest.raises(FileExistsError):
                write_output(path, OURS[kind], kind)
        assert Path("file").read_bytes() == content


@pytest.mark.parametrize("kind", OURS, ids=lambda kind: kind.name)
def test_a_blank_file_or_one_of_ours_is_replaced(kind):
    for content in ("", "\n", OURS[kind]):
        Path("file").write_text(content)
        check_writable(Path("file"), kind)
        write_output(Path("file"), OURS[kind] + "\n", kind)
        assert Path("file").read_text() == OURS[kind] + "\n"
