"""Text tables: separated by commas, tabs, semicolons, bars or blanks."""

import re
from itertools import chain, islice, pairwise, zip_longest
from pathlib import Path

import numpy as np
import pandas as pd

from canonjax.io.cells import decimal_mark, is_ambiguous, is_missing, is_value
from canonjax.io.fields import parse_rows, split_fields, usual_width
from canonjax.io.layout import HEAD, Sheet, check_shape, check_size, find_layout, is_footer, surely_gives_units

_REMARK = r"(?:#(?!N/?A\b|[A-Z/0]+[!?])|%|//|```)"
_SKIPPED = re.compile(rf"\n(?=[ \n#%/`]) *(?:{_REMARK}[^\n]*)?(?=\n)")
_OPENS = re.compile(r'(^|[,;|\s])"([^"]|"")*+$')
_CLOSES = re.compile(r'([^"]|"")*+"([,;|\s]|$)')
_LONGEST_LINE = 1_000_000


def read_delimited(path: Path, encoding: str, decimal: str | None, header: int | None) -> Sheet:
    whole = _decode(path, encoding)
    text, rows, blanks = _without_remarks(_unwrapped(whole))
    lines = [match[0] for match in islice(re.finditer(".+", text), HEAD)]
    check_size("characters in one line", max(map(len, lines), default=0), _LONGEST_LINE)
    separator = _separator(lines, decimal)
    head = [split_fields(line, separator) for line in lines]
    check_shape(0, max(map(len, head), default=0))
    names, start, notes = find_layout(head, rows, header)
    text, rows = _without_footer(text[sum(len(line) + 1 for line in lines[:start]) :], rows[start:], separator, notes)
    if not (data := head[start:][: len(rows)]):
        raise ValueError("it holds no rows of numbers")
    if not names and header is None:
        names = _names_in_remark(whole, rows[0], separator, usual_width(data))
    if separator == "," and not decimal and len(names) < 2:
        _check_lone_comma(head[:start], data, rows[0])
    if separator == " " and names:
        names = _spaced_names(names, lines[:start], usual_width(data), notes)
    if 0 < len(names) == usual_width(data) - 1 and any(row[-1] for row in data if len(row) > len(names)):
        names = ["", *names]  # R leaves its column of row numbers unnamed
    mark = decimal or decimal_mark(chain.from_iterable(data))
    in_doubt = not mark and _points_may_group(data, separator)
    body = parse_rows(text, rows, separator, names, data, None if in_doubt else mark or ".")
    rows = rows[: len(body)]
    if body.shape[1] == 1:
        body, rows = _with_empty_cells(body, rows, blanks)
    return Sheet(body, names, rows, notes, mark, doubtful=".," if in_doubt else ",")


def _points_may_group(data: list[list[str]], separator: str) -> bool:
    """Whether 1.234 may be over a thousand: among semicolons, or beside whole numbers like 987 unless among commas."""
    columns = [column for column in zip_longest(*data, fillvalue="") if any(map(is_ambiguous, column))]
    mixed = any(re.fullmatch(r"-?\d{1,3}", cell) for column in columns for cell in column)
    return bool(columns) if separator == ";" else mixed and separator != ","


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
    return text.removeprefix("\N{BYTE ORDER MARK}").removesuffix("\x1a")  # DOS ends a file with Ctrl-Z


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


def _without_remarks(text: str) -> tuple[str, np.ndarray, np.ndarray]:
    """The text less its blank and comment lines, the remaining lines' numbers, and the blank ones'."""
    text = "\n" + text.rstrip("\n") + "\n"
    kept, pieces, line, end = np.ones(text.count("\n") - 1, dtype=bool), [], 0, 0
    blank = ~kept
    for match in _SKIPPED.finditer(text):
        line += text.count("\n", end, match.start())
        pieces.append(text[end : match.start()])
        blank[line] = match[0].isspace()
        kept[line], line, end = False, line + 1, match.end()
    return "".join([*pieces, text[end:]])[1:-1], np.flatnonzero(kept) + 1, np.flatnonzero(blank) + 1


def _with_empty_cells(body: pd.DataFrame, rows: np.ndarray, blanks: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """In a single column a blank line is an empty cell, apart from those that follow every row."""
    lines = np.union1d(rows, blanks[(blanks > rows[0]) & (blanks < rows[-1])])
    if len(lines) == len(rows):
        return body, rows
    at = np.searchsorted(lines, rows)
    spacing = np.diff(at).min()
    places = np.concatenate([[0], (np.diff(at) // spacing).cumsum()])
    body = body.set_axis(places).reindex(range(places[-1] + 1))
    return body, lines[np.interp(body.index, places, at).astype(int)]


def _separator(lines: list[str], decimal: str | None) -> str:
    """The first separator that splits half the rows of data, unless blanks split them more cleanly."""
    sample = [line for line in lines if re.search(r"\d", line)]
    sample = sample[len(sample) // 2 :][-20:]
    by_blanks = [split_fields(line, " ") for line in sample]
    for separator in "\t;|,":
        rows = [split_fields(line, separator) for line in sample]
        lone = separator == decimal and all(is_value(line.strip()) for line in sample)
        named = re.fullmatch(rf"[^\s\d]\S*{re.escape(separator)}\S+", "".join(lines[:1]))  # a header without blanks
        fits = named and len(split_fields(lines[0], separator)) == usual_width(rows)
        cleaner = fits or _clean(rows) >= _clean(by_blanks)
        if 2 * sum(len(row) > 1 for row in rows) >= len(rows) and cleaner and not lone:
            return separator
    return " " if 2 * sum(len(row) > 1 for row in by_blanks) >= len(sample) else "\t"


def _clean(rows: list[list[str]]) -> int:
    rows = [[re.sub(r"^(\d\d?)\. (\d\d?)\. (?=\d{4})", r"\1.\2.", cell) for cell in row] for row in rows]  # 31. 1. 2024
    return sum(len(row) > 1 and all(is_value(cell) or is_missing(cell) for cell in row) for row in rows)


def _names_in_remark(text: str, first_row: int, separator: str, width: int) -> list[str]:
    """NumPy, gnuplot and MATLAB users write the header as the last comment above the data."""
    above = text.split("\n", first_row - 1)[:-1] if first_row > 1 else []
    remarks = [line.strip() for line in above if line.strip()][-2:]
    *upper, last = [_remark_as_names(line, separator, width) for line in remarks] or [[]]
    return upper[0] if last and any(upper) and surely_gives_units(upper[0], last) else last


def _remark_as_names(remark: str, separator: str, width: int) -> list[str]:
    if re.match(_REMARK, remark) and not re.search("```|[:=] ", remark):
        for line in (remark.lstrip("#%/ "), remark):
            for names in (split_fields(line, separator), split_fields(line, " ")):
                if len(names) == width and all(names) and not any(map(is_value, names)):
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
        fields = split_fields(text[cut + 1 : end], separator)
        if is_footer(fields + [""] * (separator in ",;|")):
            notes.append(f"Passed over row {rows[count - 1]}, which stands below the data.")
        elif any(fields):
            break
        end, count = cut, count - 1
    return text[:end], rows[:count]


def _spaced_names(words: list[str], above: list[str], width: int, notes: list[str]) -> list[str]:
    """Among blanks, a name may have several words: a unit in brackets, or any where wider gaps part the columns."""
    line = next((line for line in above if split_fields(line, " ") == words), "")
    readings = [words, re.split(r"\s{2,}|\t", line.strip()), re.findall(r"\S+(?: [\[(]\S*[\])])?", line)]
    for count in (width, width - 1):
        for names in readings:
            if len(names) == count:
                return names
    notes.append(f"The header has {len(words)} words for {width} columns, so the columns go by their numbers.")
    return []
