"""The examples that train on bytes take only text."""

import gzip
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"
TEXT = "the cat sat on the mât\n".encode() * 3


@pytest.mark.parametrize(
    ("script", "reader", "arguments"),
    [("elastic.py", "read_text", ()), ("moe/train.py", "read_documents", (12,))],
)
def test_file_that_is_not_text_is_refused(tmp_path, monkeypatch, script, reader, arguments):
    monkeypatch.syspath_prepend(EXAMPLES / "moe")
    read, path = runpy.run_path(str(EXAMPLES / script))[reader], tmp_path / "book"
    path.write_bytes(TEXT)
    assert len(read(path, *arguments)) in (len(TEXT), 3)
    for content in (gzip.compress(TEXT), b"book.txt".ljust(512, b"\0") + TEXT):
        path.write_bytes(content)
        with pytest.raises(SystemExit, match="book is not UTF-8 text"):
            read(path, *arguments)
