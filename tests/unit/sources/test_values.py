import os
from pathlib import Path

import pytest

from nova_uniserver.exception import BadInput
from nova_uniserver.sources.values import MAX_BYTES, MAX_LINES, ValuesFile


@pytest.fixture
def path(tmp_path: Path) -> Path:
    return tmp_path / "values"


@pytest.mark.parametrize(
    "content",
    [
        b"0.25\n1\n",
        b"\xef\xbb\xbf0.25\r\n1\r\n",
        b"0.25\r1",
        b"# a title\n\n  .25 # quiet\n\t1.0\n\n",
        b'"0.25",,\n,,\n"1";\n',
        b"2.5E-01\xc2\xa0\n+1.\n",
    ],
)
def test_file_as_people_save_it_reads_like_a_clean_one(
    path: Path, content: bytes
) -> None:
    path.write_bytes(content)
    assert list(ValuesFile(path).values) == [0.25, 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"1.01", "is not between 0 and 1"),
        (b"-0.1", "is not between 0 and 1"),
        (b"1e999", "is not between 0 and 1"),
        (b"0,5", "with a decimal point"),
        (b"0.1 0.2", "one value"),
        (b"#DIV/0!", "is a spreadsheet's error"),
        (b"#N/A", "is a spreadsheet's error"),
        (b"nan", "is not a number"),
        (b"0_1", "is not a number"),
        (b"value", "start any other line with #"),
        (b"\xff\xfe", "is not UTF-8 text"),
    ],
)
def test_bad_line_is_named_with_its_cause(path: Path, line: bytes, cause: str) -> None:
    path.write_bytes(b"0.5\n\n" + line + b"\n")
    with pytest.raises(BadInput) as refusal:
        ValuesFile(path)
    assert str(refusal.value).startswith(f"{path}: line 3: ")
    assert cause in str(refusal.value)


def test_missing_file_is_refused(path: Path) -> None:
    with pytest.raises(BadInput, match="cannot be read: No such file"):
        ValuesFile(path)


def test_pipe_is_refused_without_blocking(path: Path) -> None:
    os.mkfifo(path)
    with pytest.raises(BadInput, match="not a regular file"):
        ValuesFile(path)


def test_file_past_a_limit_is_refused(path: Path) -> None:
    path.write_bytes(b"0\n" * (MAX_LINES + 1))
    with pytest.raises(BadInput, match="limit of 1,000,000 lines"):
        ValuesFile(path)
    path.write_bytes(b"0" * 2**20)
    with pytest.raises(BadInput, match="line 1: is over the limit"):
        ValuesFile(path)
    os.truncate(path, MAX_BYTES + 1)
    with pytest.raises(BadInput, match="limit of 32 MiB"):
        ValuesFile(path)
