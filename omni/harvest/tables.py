"""Input files, read one record at a time."""

import csv
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import fsspec
import msgspec

from omni.harvest.errors import HarvestError, import_extra

MASK_COLUMN = "loss_mask"
_LIST_COLUMNS = ("input_ids", "messages", "conversations")
_USUAL_COLUMNS = ("text", *_LIST_COLUMNS, "prompt")
_DELIMITERS = ",\t;|"
_BATCH_ROWS = 256


class Record(msgspec.Struct, frozen=True):
    """A row's cells as the file has them, or why they can't be had."""

    value: Any = None
    loss_mask: Any = None
    fault: str | None = None


def read_records(path: Path, column: str | None) -> Iterator[Record]:
    if not path.exists():
        raise HarvestError(f"the input {path} doesn't exist")
    kind = (path.with_suffix("") if fsspec.utils.infer_compression(path.name) else path).suffix.lower()
    reader = _read_folder if path.is_dir() else _READERS.get(kind)
    if reader is None:
        raise HarvestError(f"can't tell how to read {path}: give a saved data set, or one of {', '.join(_READERS)}")
    try:
        yield from reader(path, column)
    except UnicodeDecodeError as error:
        byte = f"0x{error.object[error.start]:02x}"
        raise HarvestError(f"{path} is not UTF-8 (it has the byte {byte}): save it as UTF-8") from None
    except (OSError, EOFError, ValueError) as error:
        raise HarvestError(f"can't read {path}: {error}") from None


def _read_text(path: Path, column: str | None) -> Iterator[Record]:
    _choose(["text"], column)
    return (Record(line.removesuffix("\n")) for line in _lines(path) if line.strip())


def _read_json_lines(path: Path, column: str | None) -> Iterator[Record]:
    """The first record settles the column. After it, a bad line is one failed row."""
    decode = msgspec.json.Decoder(dict[str, Any] | str).decode
    settled = column
    lines = ((number, line) for number, line in enumerate(_lines(path), 1) if line.strip())
    for index, (number, line) in enumerate(lines):
        try:
            cells = decode(line)
            if isinstance(cells, str):
                settled, record = settled or "text", Record(cells)
            else:
                names = _wanted(list(cells), settled)
                settled, record = settled or names[0], _record([cells[name] for name in names], names[0], column)
        except ValueError as error:
            if index == 0:
                hint = "; JSON Lines has one object a line" if isinstance(error, msgspec.DecodeError) else ""
                raise ValueError(f"line {number}: {error}{hint}") from None
            yield Record(fault=f"line {number}: {error}")
        else:
            yield record


def _read_csv(path: Path, column: str | None) -> Iterator[Record]:
    """Every cell stays text: "007" and "NA" are prompts like any other."""
    csv.field_size_limit(sys.maxsize)
    first = next((line for line in _lines(path) if line.strip().strip(_DELIMITERS)), "")
    # The delimiter is the one that splits the wanted column out of the header.
    fitting = (each for each in _DELIMITERS if _candidates(next(csv.reader([first], delimiter=each)), column))
    usual = "\t" if ".tsv" in path.name.lower() else ","
    delimiter = min(fitting, key=lambda each: each != usual, default=usual)
    is_padded = f"{delimiter} " in first  # else a cell's leading space is part of its text
    reader = csv.reader(_lines(path), delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    try:
        # A lone "" is how writers mark an empty cell in a table of one column.
        rows = (cells for cells in reader if "".join(cells).strip() or cells == [""])
        header = next(rows, [])
        index = header.index(_choose(header, column, "; the first line must name the columns"))
        if fault := _text_fault(header[index], column):
            raise ValueError(fault)
        for cells in rows:
            if index < len(cells) and not "".join(cells[len(header) :]).strip():
                yield Record(cells[index])
            else:
                counts = f"line {reader.line_num} has {len(cells)} cells and the header has {len(header)}"
                yield Record(fault=f"{counts}: put quotes around text that holds {delimiter!r}")
    except csv.Error as error:
        hint = 'put quotes around text that holds a quote, and write that one as ""'
        raise ValueError(f"line {reader.line_num}: {error}: {hint}") from None


def _read_parquet(path: Path, column: str | None) -> Iterator[Record]:
    datasets = import_extra("datasets", "reading Parquet")
    with import_extra("pyarrow.parquet", "reading Parquet").ParquetFile(path) as file:
        features = datasets.Features.from_arrow_schema(file.schema_arrow)
        names = _wanted(list(features), column)
        for batch in file.iter_batches(_BATCH_ROWS, columns=names):
            yield from _records(features.decode_batch(batch.to_pydict()), names, column)


def _read_folder(path: Path, column: str | None) -> Iterator[Record]:
    datasets = import_extra("datasets", "reading a saved data set")
    table = datasets.load_from_disk(str(path))
    if isinstance(table, datasets.DatasetDict):
        if len(table) != 1:
            raise ValueError(f"it has the splits {list(table)}: name one, as in {path / min(table)}")
        (table,) = table.values()
    names = _wanted(table.column_names, column)
    for batch in table.with_format(None).select_columns(names).iter(_BATCH_ROWS):
        yield from _records(batch, names, column)


def _lines(path: Path) -> Iterator[str]:
    with fsspec.filesystem("file").open(str(path), "rt", encoding="utf-8-sig", compression="infer") as file:
        yield from file


def _records(batch: dict[str, list[Any]], names: list[str], column: str | None) -> Iterator[Record]:
    return (_record(cells, names[0], column) for cells in zip(*(batch[name] for name in names), strict=True))


def _record(cells: Sequence[Any], name: str, column: str | None) -> Record:
    fault = _text_fault(name, column) if isinstance(cells[0], str) else None
    return Record(*cells) if fault is None else Record(fault=fault)


def _text_fault(name: str, column: str | None) -> str | None:
    """Text in a column that is named for lists is a list that was printed, unless the user chose that column."""
    if column or name.strip().casefold() not in _LIST_COLUMNS:
        return None
    return (
        f"the column {name!r} holds text, not lists: save them as lists in JSON Lines or Parquet, "
        f"or give --column {name.strip()} to harvest the text as it is"
    )


def _wanted(names: list[str], column: str | None) -> list[str]:
    """The prompts' column, then the loss masks' if there is one."""
    if len(masks := _candidates(names, MASK_COLUMN)) > 1:
        raise ValueError(f"the columns {masks} could each be the loss masks: rename one")
    return [_choose(names, column), *masks]


def _candidates(names: Iterable[str], column: str | None) -> list[str]:
    """An exact name wins; otherwise case and surrounding spaces don't count."""
    for wanted in [(column,)] if column else [_USUAL_COLUMNS[:1], _USUAL_COLUMNS]:
        folded = [each.strip().casefold() for each in wanted]
        exact = [name for name in names if name in wanted]
        if found := exact or [name for name in names if name.strip().casefold() in folded]:
            return found
    return []


def _choose(names: Iterable[str], column: str | None, hint: str = "") -> str:
    found = _candidates(names, column)
    if len(found) > 1:
        raise ValueError(f"the columns {found} could each be the prompts: name one with --column, or rename one")
    if not found:
        raise ValueError(f"no column {column or 'text'!r} among {list(names)}: name the prompts with --column{hint}")
    return found[0]


_READERS: dict[str, Callable[[Path, str | None], Iterator[Record]]] = {
    ".txt": _read_text,
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json_lines),
    **dict.fromkeys((".csv", ".tsv"), _read_csv),
    ".parquet": _read_parquet,
}
