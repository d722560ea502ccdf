"""Reads shapes from the columns of a CSV file."""

import re
from pathlib import Path

from octile._measure.shape import UNGROUPED, Shape, parse_shape
from octile._tune.csv_rows import Row, is_number, read_rows

_SIZES = ("m", "n", "k")
_COLUMNS = ("op", "groups", *_SIZES)
# Digits, perhaps in groups of three, and perhaps with decimals that are all zero.
_WHOLE_NUMBER = re.compile(
    r"\+?(?P<digits>\d{1,12}|[1-9]\d{0,2}(?P<mark>[,.'\u2019\s])\d{3}((?P=mark)\d{3}){0,2})"
    r"((?!(?P=mark))[.,]0+)?"
)


def _is_header(cells: list[str]) -> bool:
    return set(_SIZES) <= {cell.lower() for cell in cells}


def _is_comment(cells: list[str]) -> bool:
    """Not every row that starts with "#": "#1" is a name, and "#N/A" a spreadsheet's error."""
    if cells[0] == "#" and _is_header(cells):
        return False
    has_values = any(map(is_number, cells)) or any(cell.startswith("#") for cell in cells[1:])
    return cells[0].startswith("#") and not has_values


def _size(name: str, cell: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell):
        raise ValueError(f"{name} is {cell!r}, which has two readings; write only its digits")
    if re.fullmatch(r"0\d\d", cell):
        raise ValueError(f"{name} is {cell!r}; is there a comma inside a number?")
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


def _column_names(path: Path, header: Row) -> list[str]:
    names = [cell.lower() for cell in header.cells]
    if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {repeated[0]}; rename one")
    return names


def _check_titles(path: Path, titles: list[Row], names: list[str]) -> None:
    for row in titles:
        try:
            shape = _shape(names, row.cells)
        except ValueError:
            continue
        raise ValueError(
            f"{path}, line {row.number}: {shape} stands above the header; move the header up"
        )


def read_shapes(path: Path) -> list[Shape]:
    rows = read_rows(path, _is_header)
    if not rows:
        raise ValueError(f"{path} has no header that names the columns m, n and k; add one")
    start = next(position for position, row in enumerate(rows) if _is_header(row.cells))
    header, names = rows[start], _column_names(path, rows[start])
    _check_titles(path, rows[:start], names)
    shapes: list[Shape] = []
    for row in rows[start + 1 :]:
        # Joined files have several headers. A comment that names the columns gives way to one.
        is_tentative = _is_comment(header.cells) and not shapes
        if _is_header(row.cells) and (is_tentative or not _is_comment(row.cells)):
            header, names = row, _column_names(path, row)
        elif not _is_comment(row.cells):
            try:
                shapes.append(_shape(names, row.cells))
            except ValueError as error:
                raise ValueError(f"{path}, line {row.number}: {error}") from None
    if not shapes:
        raise ValueError(f"{path} has no shapes below its header")
    return shapes
