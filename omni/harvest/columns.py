"""Which of a table's columns holds the prompts, and which line of a CSV file names the columns."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

_MASK_COLUMN = "loss_mask"
_LIST_COLUMNS = ("input_ids", "messages", "conversations")
_USUAL_COLUMNS = ("text", *_LIST_COLUMNS, "prompt")
_MAX_LINES = 100  # among which the header is sought
_MAX_SUBTITLES = 3  # further down, a line that names the column is taken for data
_DELIMITERS = ",\t;|"
_COMMENT = re.compile(r'\s*"?#(?!"?\s*[,\t;|])')  # a lone # is the name of a column
_EXCEL_DELIMITER = re.compile(r'"?sep=([^"\n])"?\s*', re.IGNORECASE)


def text_fault(name: str, column: str | None) -> str | None:
    """Text in a column that is named for lists is a list that was printed, unless the user chose that column."""
    if column or name.strip().casefold() not in _LIST_COLUMNS:
        return None
    return (
        f"the column {name!r} holds text, not lists: save them as lists in JSON Lines or Parquet, "
        f"or give --column {name.strip()} to harvest the text as it is"
    )


def wanted_columns(names: list[str], column: str | None) -> list[str]:
    """The prompts' column, then the loss masks' if there is one."""
    if len(masks := _fitting_columns(names, _MASK_COLUMN)) > 1:
        raise ValueError(f"the columns {masks} could each be the loss masks: rename one")
    return [choose_column(names, column), *masks]


def _fitting_columns(names: Iterable[str], column: str | None) -> list[str]:
    """An exact name wins; otherwise case and surrounding spaces don't count."""
    for wanted in [(column,)] if column else [_USUAL_COLUMNS[:1], _USUAL_COLUMNS]:
        folded = [each.strip().casefold() for each in wanted]
        exact = [name for name in names if name in wanted]
        if found := exact or [name for name in names if name.strip().casefold() in folded]:
            return found
    return []


def choose_column(names: Iterable[str], column: str | None, hint: str = "") -> str:
    found = _fitting_columns(names, column)
    if len(found) > 1:
        raise ValueError(f"the columns {found} could each be the prompts: name one with --column, or rename one")
    if not found:
        raise ValueError(f"no column {column or 'text'!r} among {list(names)}: name the prompts with --column{hint}")
    return found[0]


class Header(NamedTuple):
    number: int  # of its line, from 1
    line: str
    delimiter: str

    @property
    def cells(self) -> list[str]:
        return next(csv.reader([self.line], delimiter=self.delimiter, skipinitialspace=True))

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(text: Iterable[str], column: str | None, usual_delimiter: str) -> Header:
    """The first line that names the column, below any title and comments. Else the first, for the caller to refuse."""
    numbered = ((number, line) for number, line in enumerate(text, 1) if line.strip().strip(_DELIMITERS))
    lines = list(islice(numbered, _MAX_LINES)) or [(1, "\n")]
    delimiters = sorted(_DELIMITERS, key=lambda each: each != usual_delimiter)
    if len(lines) > 1 and (stated := _EXCEL_DELIMITER.fullmatch(lines[0][1])):
        lines, delimiters = lines[1:], [stated[1]]
    plain = [each for each in lines if not _COMMENT.match(each[1])]
    # numpy writes its header as a comment.
    for header in (*_headers(plain, delimiters, column), *_headers(lines[:1], delimiters, column)):
        below = [each for each in plain if each[0] > header.number]
        _check_not_a_title(header, below[: _MAX_SUBTITLES + 1], delimiters, column)
        return header
    return Header(*(plain or lines)[0], delimiters[0])


def _headers(lines: list[tuple[int, str]], delimiters: list[str], column: str | None) -> Iterator[Header]:
    """Lines that name the column and have only titles above. One below a line as wide is data with that word in it."""
    for index, (number, line) in enumerate(lines):
        for header in (Header(number, line, delimiter) for delimiter in delimiters):
            widths_above = (Header(*above, header.delimiter).width for above in lines[:index])
            if _fitting_columns(header.cells, column) and all(width < max(header.width, 2) for width in widths_above):
                yield header


def _check_not_a_title(header: Header, below: list[tuple[int, str]], delimiters: list[str], column: str | None) -> None:
    """A title such as `Prompt,` reads as a header too, and would make prompts of the first column."""
    if header.width > 1 or not header.cells[0].strip():
        return
    for other in (*_headers(below, delimiters, column), *_headers(below, delimiters, None)):
        if other.width > 1:
            raise ValueError(
                f"line {header.number} ({header.line.strip()!r:.60}) and line {other.number} "
                f"({other.line.strip()!r:.60}) could each be the header: delete the title, or put quotes around text"
            )
