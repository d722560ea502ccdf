"""Splits a CSV file into rows, however a spreadsheet saved it."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import chardet

# Offered more, the detector misreads short files. Any other code page passes for cp1252, which
# keeps its digits and delimiters.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_DELIMITERS = ",;\t|"
_END = ""  # a line that follows the file's, and ends up in a row if a quote is left open
_LEAST_NUMBERS_IN_A_ROW = 3


class Row(NamedTuple):
    number: int  # of its first line
    cells: list[str]
    lines: list[str]  # several, where a quoted cell has line ends in it


def is_number(cell: str) -> bool:
    return re.fullmatch(r"[\s\"#+]*\d[\d\s\"'\u2019.,]*", cell) is not None


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    encoding = chardet.detect(data, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError(
            f"{path} is a workbook or holds control characters; save it as plain CSV text"
        )
    return data.decode(encoding, errors="replace")


def _split(path: Path, lines: list[str], delimiter: str) -> list[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, start = [], 0
    try:
        for cells in reader:
            rows.append(Row(start + 1, [*map(str.strip, cells)], lines[start : reader.line_num]))
            start = reader.line_num
    except csv.Error as error:
        raise ValueError(f"{path}, line {start + 1}: {error}; is a quote left open?") from None
    return rows


def _check_quotes(path: Path, rows: list[Row], delimiter: str) -> None:
    """A stray quote takes all that follows into its cell, up to the next quote or the end."""
    for number, _, lines in rows:
        counts = [sum(map(is_number, line.split(delimiter))) for line in lines]
        is_row = [count >= _LEAST_NUMBERS_IN_A_ROW for count in counts]
        # A row's own numbers are on its first line or its last, beside the quoted cell.
        hides_rows = sum(is_row) > 1 or any(is_row[1:-1])
        hides_rows |= lines[0].lstrip().startswith("#") and any(is_row[1:])
        if hides_rows or _END in lines[1:]:
            raise ValueError(
                f"{path}, line {number}: a quote is not closed, and hides what follows it; "
                "close it or remove it"
            )


def read_rows(path: Path, is_header: Callable[[list[str]], bool]) -> list[Row]:
    """Those that are not blank, with the delimiter that yields a header. Empty if none does."""
    lines = [*io.StringIO(_text(path), newline=""), _END]
    for delimiter in _DELIMITERS:
        rows = _split(path, lines, delimiter)
        if any(is_header(row.cells) for row in rows):
            _check_quotes(path, rows, delimiter)
            return [row for row in rows if any(row.cells)]
    for delimiter in _DELIMITERS:  # a title's quote may hide the header
        _check_quotes(path, _split(path, lines, delimiter), delimiter)
    return []
