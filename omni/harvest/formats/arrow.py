"""A folder that `datasets.load_from_disk` opens, built a shard at a time: `save_to_disk` would copy it all again."""

import uuid
from pathlib import Path
from typing import Any

import msgspec

from omni.harvest.files import atomic_file
from omni.harvest.manifest import Recipe


def write_table(folder: Path, index: int, table: Any) -> None:
    import pyarrow

    folder.mkdir(exist_ok=True)
    with atomic_file(folder / _file_name(index)) as file, pyarrow.ipc.new_stream(file, table.schema) as stream:
        stream.write_table(table)


def write_index(folder: Path, num_shards: int, recipe: Recipe, tensor_type: str | None = None) -> None:
    state: dict[str, Any] = {
        "_data_files": [{"filename": _file_name(index)} for index in range(num_shards)],
        "_fingerprint": uuid.uuid5(uuid.NAMESPACE_OID, repr(recipe)).hex,  # keys the caches that `datasets` keeps
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": tensor_type,
        "_output_all_columns": False,
        "_split": None,
    }
    # The features are read from the tables' own schema.
    for name, contents in (("dataset_info.json", {}), ("state.json", state)):
        with atomic_file(folder / name) as file:
            file.write(msgspec.json.encode(contents))


def _file_name(index: int) -> str:
    return f"data-{index:05d}.arrow"
