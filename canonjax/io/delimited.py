"""Text tables: separated by commas, tabs, semicolons, bars or blanks."""

import csv
import io
import re
import statistics
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from canonjax.io.cells import MISSING, decimal_mark, is_missing, is_value
from canonjax.io.layout import HEAD, Sheet, check_shape, check_size, find_layout, is_footer

_REMARK = r"(?:#(?!N/?A\b|[A-Z/0]+[!?])|%|//|```)"
_SKIPPED = re.compile(rf"\n *(?:{_REMARK}[^\n]*)?(?=\n)")
_OPENS = re.compile(r'(^|[,;|\s])"([^"]|"")*+$')
_CLOSES = re.compile(r'([^"]|"")*+"([,;|\s]|$)')
_LONGEST_LINE = 1_000_000


def read_delimited(path: Path, encoding: str, decimal: str | None, header: int | None) -> Sheet:
    whole = _decode(path, encoding)
    text, rows = _without_remarks(_unwrapped(whole))
    lines = text.split("\n", HEAD)[:HEAD][: len(rows)]
    check_size("characters in one line", max(map(len, lines), default=0), _LONGEST_LINE)
    separator = _separator(lines, decimal)
    head = [_fields(line, separator) for line in lines]
    check_shape(0, max(map(len, head), default=0))
    names, start, notes = find_layout(head, rows, header)
    if start >= len(head):
        raise ValueError("it holds no rows of numbers")
    width = _usual_width(head[start:])
    if not names and not start and header is None:
        names = _names_in_remark(whole, rows[0], separator, width)
    if separator == "," and not decimal and len(names) < 2:
        _check_lone_comma(head[:start], head[start:], rows[start])
    text, rows = _without_footer(text[sum(len(line) + 1 for line in lines[:start]) :], rows[start:], separator, notes)
    names = _aligned(names, head[start:], width, separator)
    check_shape(len(rows), max(width, len(names)))
    mark = decimal or decimal_mark(cell for row in head[start:] for cell in row)
    body = _parse(text, rows, separator, names, head[start:][: len(rows)], mark)
    return Sheet(body, names, rows[: len(body)], notes, mark, doubtful=".," if separator == ";" else ",")


def _decode(path: Path, encoding: str) -> str:
    advice = "Save it as UTF-8, or name its encoding with --encoding (encoding= in Python), such as cp1252 or utf-16"
    try:
        text = path.read_text(encoding=encoding)
    except UnicodeError as error:
        raise ValueError(f"it is not {encoding} text ({error}). {advice}") from None
    except LookupError:
        raise ValueError(f"encoding must name a text encoding such as utf-8 or cp1252, found {encoding!r}") from None
    if "\0" in text:
        raise ValueError(f"it is not {encoding} text: it holds zero bytes. {advice}")
    return text.removeprefix("\N{BYTE ORDER MARK}")


def _unwrapped(text: str) -> str:
    """The text with each quoted cell on one line. Blank lines take the place of the others, to keep the numbering."""
    if '"' not in text:
        return text
    lines = text.split("\n")
    odd = [i for i, line in enumerate(lines) if line.count('"') % 2]
    for first, last in pairwise(odd):
        if _OPENS.search(lines[first]) and _CLOSES.match(lines[last]) and not re.match(_REMARK, lines[first]):
            lines[first : last + 1] = [" ".join(lines[first : last + 1]), *[""] * (last - first)]
    return "\n".join(lines)


def _without_remarks(text: str) -> tuple[str, np.ndarray]:
    """The text less its blank and comment lines, and the remaining lines' numbers."""
    text = "\n" + text.rstrip("\n") + "\n"
    kept, pieces, line, end = np.ones(text.count("\n") - 1, dtype=bool), [], 0, 0
    for match in _SKIPPED.finditer(text):
        line += text.count("\n", end, match.start())
        pieces.append(text[end : match.start()])
        kept[line], line, end = False, line + 1, match.end()
    return "".join([*pieces, text[end:]])[1:-1], np.flatnonzero(kept) + 1


def _fields(line: str, separator: str) -> list[str]:
    line = line.replace("\t", " ").strip(" ") if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _separator(lines: list[str], decimal: str | None) -> str:
    """The first separator that splits half the rows of data, unless blanks split them more cleanly."""
    sample = [line for line in lines if re.search(r"\d", line)]
    sample = sample[len(sample) // 2 :][-20:]
    by_blanks = [_fields(line, " ") for line in sample]
    for separator in "\t;|,":
        rows = [_fields(line, separator) for line in sample]
        lone = separator == decimal and all(is_value(line.strip()) for line in sample)
        if 2 * sum(len(row) > 1 for row in rows) >= len(rows) and _clean(rows) >= _clean(by_blanks) and not lone:
            return separator
    return " " if 2 * sum(len(row) > 1 for row in by_blanks) >= len(sample) else "\t"


def _clean(rows: list[list[str]]) -> int:
    return sum(len(row) > 1 and all(is_value(cell) or is_missing(cell) for cell in row) for row in rows)


def _usual_width(rows: list[list[str]]) -> int:
    return statistics.mode([len(row) for row in rows if any(row)] or [1])


def _names_in_remark(text: str, first_row: int, separator: str, width: int) -> list[str]:
    """NumPy, gnuplot and MATLAB users write the header as the last comment above the data."""
    above = text.split("\n", first_row - 1)[:-1] if first_row > 1 else []
    remark = next((line.strip() for line in reversed(above) if line.strip()), "")
    for line in (remark.lstrip("#%/ "), remark):
        for names in (_fields(line, separator), _fields(line, " ")):
            if (
                len(names) == width
                and all(names)
                and not any(map(is_value, names))
                and not re.search("```|[:=] ", remark)
            ):
                return names
    return []


def _check_lone_comma(above: list[list[str]], data: list[list[str]], row: int) -> None:
    paired = all(len(cells) <= 2 and re.fullmatch(r"-?\d+", "".join(cells)) for cells in data)
    if paired and above and len(above[-1]) == 1:
        raise ValueError(
            f"row {row}: {','.join(data[0])!r} may be one number or two, under a single name. Name the decimal mark "
            "with --decimal . or --decimal , (decimal= in Python)"
        )


def _without_footer(text: str, rows: np.ndarray, separator: str, notes: list[str]) -> tuple[str, np.ndarray]:
    end, count = len(text), len(rows)
    while count > 1:
        cut = text.rfind("\n", 0, end)
        fields = _fields(text[cut + 1 : end], separator)
        if is_footer(fields + [""] * (separator in ",;|")):
            notes.append(f"Passed over row {rows[count - 1]}, which stands below the data.")
        elif any(fields):
            break
        end, count = cut, count - 1
    return text[:end], rows[:count]


def _aligned(names: list[str], data: list[list[str]], width: int, separator: str) -> list[str]:
    """Names over their columns, where the header has more or fewer fields than the data."""
    if separator == " " and len(names) != width:
        names = re.findall(r"\S+(?: [\[(]\S*[\])])?", " ".join(names))
    if len(names) == width - 1 and names and any(row[-1] for row in data if len(row) == width):
        return ["", *names]  # R leaves its column of row numbers unnamed
    return [] if separator == " " and len(names) != width else names


def _parse(
    text: str, rows: np.ndarray, separator: str, names: list[str], head: list[list[str]], mark: str | None
) -> pd.DataFrame:
    """All the rows, by pandas. Only rows that end oddly are looked at again."""
    named = max((j + 1 for j, name in enumerate(names) if name), default=0)
    width = max(named, min(_usual_width(head), len(names))) if named else _usual_width(head)
    spare = max(width, *map(len, head)) + 1
    try:
        body = pd.read_csv(
            io.BytesIO(text.encode()), sep=r"\s+" if separator == " " else separator, header=None, names=range(spare),
            skipinitialspace=True, skip_blank_lines=False, keep_default_na=False, na_values=list(MISSING),
            decimal=mark if mark and mark != separator else ".", low_memory=False,
            dtype=object if not mark and separator == ";" else None,  # 1.234 may turn out to be ambiguous
        )  # fmt: skip
    except pd.errors.ParserError:
        _check_widths(text, rows, range(len(rows)), separator, names, width)
        raise
    while width > max(named, 1) and body[width - 1].isna().all():
        width -= 1
    odd = body.iloc[:, width:].notna().any(axis=1) | body[width - 1].isna()
    if len(body) != len(rows):
        _check_quotes(text, rows)
    elif odd.any():
        _check_widths(text, rows, np.flatnonzero(odd).tolist(), separator, names, width)
    return body.iloc[:, :width]


def _check_quotes(text: str, rows: np.ndarray) -> None:
    for row, line in zip(rows, text.split("\n"), strict=True):
        if line.count('"') % 2:
            raise ValueError(f"row {row} opens a quotation mark and does not close it")


def _check_widths(
    text: str, rows: np.ndarray, positions: range | list[int], separator: str, names: list[str], width: int
) -> None:
    lines = text.split("\n")
    for i in positions:
        if lines[i].count(separator) == width - 1 and separator != " " and '"' not in lines[i]:
            continue
        _check_quotes(lines[i], rows[i : i + 1])
        fields = _fields(lines[i], separator)
        if not all(map(is_missing, fields[width:])) or (len(fields) < width and any(fields)):
            column = min(len(fields), width)
            name = f" ({names[column]})" if column < len(names) and names[column] else ""
            raise ValueError(
                f"row {rows[i]}, column {column + 1}{name}: the row has {len(fields)} fields, expected {width}"
            )
