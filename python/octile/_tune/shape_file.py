"""Reads shapes from a CSV file, however a spreadsheet saved it."""

import codecs
import csv
import io
import re
from pathlib import Path

from octile._measure.shape import UNGROUPED, Shape, parse_shape

_SIZES = ("m", "n", "k")
_COLUMNS = ("op", "groups", *_SIZES)
# Digits, perhaps in groups of three, and perhaps with decimals that are all zero.
_WHOLE_NUMBER = re.compile(
    r"\+?(?P<digits>\d{1,12}|[1-9]\d{0,2}(?P<mark>[,.'\u2019\s])\d{3}((?P=mark)\d{3}){0,2})"
    r"((?!(?P=mark))[.,]0+)?"
)

_Rows = list[tuple[int, list[str]]]  # each with its line's number


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{path} is a workbook; save it as CSV")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    # Of a Windows code page, only the space between thousands matters. The rest is in notes.
    return data.decode("utf-8-sig", errors="surrogateescape").replace("\udca0", " ")


def _rows(text: str, delimiter: str) -> _Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith("#")]


def _header_and_rows(path: Path) -> tuple[list[str], _Rows]:
    """The delimiter is the one that yields a header. What stands above the header is a title."""
    text = _text(path)
    for delimiter in ",;\t|":
        try:
            rows = _rows(text, delimiter)
        except csv.Error:
            continue
        for position, (_, cells) in enumerate(rows):
            names = [cell.lower() for cell in cells]
            if set(_SIZES) <= set(names):
                return names, rows[position + 1 :]
    raise ValueError(f"{path} has no header that names the columns m, n and k; add one")


def _size(name: str, cell: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell):
        raise ValueError(f"{name} is {cell!r}, which has two readings; write only its digits")
    match = _WHOLE_NUMBER.fullmatch(cell)
    size = int(re.sub(r"\D", "", match["digits"])) if match else 0
    if size == 0:
        raise ValueError(f"{name} is {cell!r}; it must be a positive whole number, in digits")
    return size


def _shape(names: list[str], cells: list[str]) -> Shape:
    if any(cells[len(names) :]):
        raise ValueError("it has more cells than the header; is there a comma inside a number?")
    row = dict(zip(names, cells, strict=False))
    op = row.get("op", "").lower() or "dense"
    groups = _size("groups", row.get("groups") or ("1" if op in UNGROUPED else ""))
    if op in UNGROUPED and groups > 1:
        raise ValueError(f"groups is {groups} but op is {op}; name an op that has groups")
    sizes = [groups] * (op not in UNGROUPED) + [_size(name, row.get(name, "")) for name in _SIZES]
    return parse_shape(f"{op}:{'x'.join(map(str, sizes))}")


def read_shapes(path: Path) -> list[Shape]:
    names, rows = _header_and_rows(path)
    if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {repeated[0]}; rename one")
    shapes = []
    for line, cells in rows:
        if [cell.lower() for cell in cells] == names:
            continue  # where files were joined
        try:
            shapes.append(_shape(names, cells))
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
    if not shapes:
        raise ValueError(f"{path} has no shapes below its header")
    return shapes
