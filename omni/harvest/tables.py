"""Input files, read one record at a time."""

import csv
import json
import re
import reprlib
import sys
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

import fsspec
import msgspec

from omni.harvest.columns import choose_column, find_header, text_fault, wanted_columns
from omni.harvest.errors import HarvestError, import_extra

TOO_DEEP = "it is nested too deeply to read: flatten it, or leave it out"
_BATCH_ROWS = 256
_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(msgspec.Struct, frozen=True):
    """A row's cells as the file has them, or why they can't be had."""

    value: Any = None
    loss_mask: Any = None
    fault: str | None = None
    others: dict[str, Any] = {}  # by column

    @property
    def plain_others(self) -> dict[str, Any]:
        return {name: cell for name, cell in self.others.items() if _is_plain(name) and _is_plain(cell)}


def is_untyped(path: Path) -> bool:
    return not path.is_dir() and _READERS.get(_kind_of(path)) is _read_csv


def _kind_of(path: Path) -> str:
    return (path.with_suffix("") if fsspec.utils.infer_compression(path.name) else path).suffix.lower()


def read_records(path: Path, column: str | None, media: Collection[str] = ()) -> Iterator[Record]:
    """`media` names columns of images or sounds, which come undecoded."""
    if not path.exists():
        raise HarvestError(f"the input {path} doesn't exist")
    reader = _read_folder if path.is_dir() else _READERS.get(_kind_of(path))
    if reader is None:
        raise HarvestError(f"can't tell how to read {path}: give a saved data set, or one of {', '.join(_READERS)}")
    try:
        yield from reader(path, column, media)
    except UnicodeDecodeError as error:
        byte = f"0x{error.object[error.start]:02x}"
        raise HarvestError(f"{path} is not UTF-8 (it has the byte {byte}): save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise HarvestError(f"can't read {path}: {error}") from None


def _read_text(path: Path, column: str | None, media: Collection[str]) -> Iterator[Record]:
    choose_column(["text"], column)
    return (Record(line.removesuffix("\n")) for line in _read_lines(path) if line.strip())


def _read_json(path: Path, column: str | None, media: Collection[str]) -> Iterator[Record]:
    """The first record settles the column. After it, a bad line or item is one failed row."""
    is_array = next(filter(None, map(str.strip, _read_lines(path))), "").startswith("[")
    entries: Iterator[tuple[int, Any]]
    if is_array:
        unit, entries = "item", enumerate(_parse_json("".join(_read_lines(path))), 1)
    else:
        unit, entries = "line", ((number, line) for number, line in enumerate(_read_lines(path), 1) if line.strip())
    settled = column
    for index, (number, entry) in enumerate(entries):
        try:
            cells = entry if is_array else _parse_json(entry.removesuffix("\n"))
            if isinstance(cells, str):
                settled, record = settled or "text", Record(cells)
            elif isinstance(cells, dict):
                names = wanted_columns(list(cells), settled)
                settled, record = settled or names[0], _record(cells, names, column)
            else:
                raise ValueError(f"a row is an object or a string, not {reprlib.repr(cells)}")
        except ValueError as error:
            if index == 0:
                raise ValueError(f"{unit} {number}: {error}") from None
            yield Record(fault=f"{unit} {number}: {error}")
        else:
            yield record


def _parse_json(text: str) -> Any:
    """With the standard parser, since it reads the NaN that Python writes for a missing number."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        reason = f"{error.msg.removesuffix(' at')} at {place}"
        raise ValueError(f"bad JSON ({reason}): the file must be one array, or have one object a line") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def _read_csv(path: Path, column: str | None, media: Collection[str]) -> Iterator[Record]:
    """Every cell stays text: "007" and "NA" are prompts like any other."""
    csv.field_size_limit(sys.maxsize)
    found = find_header(_read_lines(path), column, "\t" if ".tsv" in path.name.lower() else ",")
    delimiter, num_above = found.delimiter, found.number - 1
    is_padded = f"{delimiter} " in found.line  # else a cell's leading space is part of its text
    lines = islice(_read_lines(path), num_above, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    try:
        # A lone "" is how writers mark an empty cell in a table of one column.
        rows = (cells for cells in reader if "".join(cells).strip() or cells == [""])
        if (header := next(rows, None)) is None:
            return
        advice = "; a header must name the columns, with only titles and # comments above it"
        index = header.index(choose_column(header, column, advice))
        if fault := text_fault(header[index], column):
            raise ValueError(fault)
        for cells in rows:
            if index < len(cells) and not "".join(cells[len(header) :]).strip():
                others = {name.strip(): cell for name, cell in zip(header, cells, strict=False) if name.strip()}
                others.pop(header[index].strip(), None)
                yield Record(cells[index], others=others)
            else:
                counts = f"line {num_above + reader.line_num} has {len(cells)} cells and the header has {len(header)}"
                yield Record(fault=f"{counts}: put quotes around text that holds {delimiter!r}")
    except csv.Error as error:
        hint = 'put quotes around text that holds a quote, and write that one as ""'
        raise ValueError(f"line {num_above + reader.line_num}: {error}: {hint}") from None


def _read_parquet(path: Path, column: str | None, media: Collection[str]) -> Iterator[Record]:
    datasets = import_extra("datasets", "reading Parquet")
    with import_extra("pyarrow.parquet", "reading Parquet").ParquetFile(path) as file:
        features = datasets.Features.from_arrow_schema(file.schema_arrow)
        names = wanted_columns(list(features), column)
        for batch in file.iter_batches(_BATCH_ROWS, columns=_with_plain_columns(names, features, media)):
            yield from _records(batch.to_pydict(), features, names, column)


def _read_folder(path: Path, column: str | None, media: Collection[str]) -> Iterator[Record]:
    datasets = import_extra("datasets", "reading a saved data set")
    table = datasets.load_from_disk(str(path))
    if isinstance(table, datasets.DatasetDict):
        if len(table) != 1:
            raise ValueError(f"it has the splits {list(table)}: name one, as in {path / min(table)}")
        (table,) = table.values()
    names = wanted_columns(table.column_names, column)
    wanted = table.select_columns(_with_plain_columns(names, table.features, media))
    for batch in wanted.with_format("arrow").iter(_BATCH_ROWS):
        yield from _records(batch.to_pydict(), table.features, names, column)


def _with_plain_columns(names: list[str], features: Mapping[str, Any], media: Collection[str]) -> list[str]:
    """Others, such as images, would take long to read."""
    datasets = import_extra("datasets", "reading a table")
    plain = (name for name, kind in features.items() if isinstance(kind, datasets.Value | datasets.ClassLabel))
    return list(dict.fromkeys([*names, *plain, *filter(features.__contains__, media)]))


def _records(batch: dict[str, list[Any]], features: Any, names: list[str], column: str | None) -> Iterator[Record]:
    if "Image(" not in (kind := repr(features[names[0]])) and "Audio(" not in kind:  # the server decodes those
        batch |= features.decode_batch({name: batch[name] for name in names})
    return (_record(dict(zip(batch, cells, strict=True)), names, column) for cells in zip(*batch.values(), strict=True))


def _record(cells: Mapping[str, Any], names: Sequence[str], column: str | None) -> Record:
    """`names` are the prompts' column, and perhaps the loss masks'."""
    others = {name: cell for name, cell in cells.items() if name not in names}
    if isinstance(cells[names[0]], str) and (fault := text_fault(names[0], column)):
        return Record(fault=fault, others=others)
    return Record(cells[names[0]], cells[names[1]] if len(names) > 1 else None, others=others)


def _is_plain(cell: Any) -> bool:
    """JSON can spell half a surrogate pair, which is no text."""
    return not _SURROGATE.search(cell) if isinstance(cell, str) else isinstance(cell, int | float)


_READERS: dict[str, Callable[[Path, str | None, Collection[str]], Iterator[Record]]] = {
    ".txt": _read_text,
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json),
    **dict.fromkeys((".csv", ".tsv"), _read_csv),
    ".parquet": _read_parquet,
}


def _read_lines(path: Path) -> Iterator[str]:
    """The lines of a text file, which may be compressed."""
    for number, line in enumerate(_decompressed(path), 1):
        # With no byte-order mark, UTF-16 can pass for UTF-8, but half of each line break is a NUL.
        if line.startswith("\0") or line.endswith(("\0", "\0\n")):
            raise ValueError(f"line {number} has NUL bytes, as UTF-16 has: save the file as UTF-8, without NULs")
        yield line


def _decompressed(path: Path) -> Iterator[str]:
    compression = fsspec.utils.infer_compression(path.name)
    try:
        with _open_text(path, compression) as file:
            yield from file
    except Exception as error:  # the decompressors' errors share no base class
        if compression is None or isinstance(error, ValueError | PermissionError):
            raise
        raise ValueError(f"it can't be unpacked as {compression} ({error}): fetch or compress it again") from None


def _open_text(path: Path, compression: str | None) -> IO[str]:
    if compression != "zip":
        return fsspec.filesystem("file").open(str(path), "rt", encoding="utf-8-sig", compression=compression)
    # fsspec would read an archive's first entry, and pass over the rest without a word.
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not (name.endswith("/") or name.startswith("__MACOSX/"))]
        if len(names) != 1:
            raise ValueError(f"it holds {len(names)} files, and an input is one: unpack it, and name the file to read")
        return zipfile.Path(archive, names[0]).open(encoding="utf-8-sig")
