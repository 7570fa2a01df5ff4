"""The output folder: who may write to it, and what counts as written."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from omni.harvest.errors import HarvestError
from omni.harvest.files import PARTIAL_SUFFIX, atomic_file
from omni.harvest.manifest import FAILURES, MANIFEST, Manifest, Recipe, RowFailure, read_manifest

_CHANGES = {
    "input_digest": "the input's rows are different",
    "weights_id": "the model's weights are different: weights_id was {old} and is now {new}",
    "config_id": "the model's config, tokenizer or template files are different",
    "program_digest": "--program is different",
}


class Folder:
    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path = path
        if (path / MANIFEST).exists():
            self.manifest = _resumed(read_manifest(path), recipe)
            self._check_same(recipe)
        elif others := [each.name for each in path.iterdir() if not each.name.startswith(".")]:
            raise HarvestError(f"{path} holds {min(others)} and no harvest: give --out a new or empty folder")
        else:
            self._publish(Manifest.begun(recipe))
        for leftover in path.rglob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink()

    def commit(self, num_rows: int, failures: Sequence[RowFailure]) -> None:
        """Count the next shard as written."""
        manifest = self.manifest
        lines = msgspec.json.Encoder().encode_lines(failures)
        with (self.path / FAILURES).open("ab") as log:
            log.truncate(manifest.failures_bytes)  # a killed run may have logged rows that it didn't commit
            log.write(lines)
            log.flush()
            os.fsync(log.fileno())
        self._publish(
            replace(
                manifest,
                shard_ends=[*manifest.shard_ends, manifest.num_done + num_rows],
                num_failed=manifest.num_failed + len(failures),
                failures_bytes=manifest.failures_bytes + len(lines),
            )
        )

    def mark_complete(self) -> None:
        self._publish(replace(self.manifest, complete=True))

    def _publish(self, manifest: Manifest) -> None:
        with atomic_file(self.path / MANIFEST) as file:
            file.write(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        self.manifest = manifest

    def _check_same(self, recipe: Recipe) -> None:
        changes = [
            _CHANGES.get(name, "{name} was {old!r} and is now {new!r}").format(name=name, old=old, new=new)
            for name, new in asdict(recipe).items()
            if (old := getattr(self.manifest, name)) != new
        ]
        if changes:
            raise HarvestError(
                f"{self.path} holds a harvest with other settings ({'; '.join(changes)}): "
                "repeat those to resume it, or give --out another folder"
            )


def _resumed(manifest: Manifest, recipe: Recipe) -> Manifest:
    """The manifest, with the recipe's values wherever the two mean the same."""
    if manifest.weights_id is None:  # its version stands in for the id once, and from now on the id counts
        manifest = replace(manifest, weights_id=recipe.weights_id, config_id=recipe.config_id)
    else:
        manifest = replace(manifest, weights_version=recipe.weights_version)
    if isinstance(manifest.positions, list) and set(manifest.positions) == set(recipe.positions):
        manifest = replace(manifest, positions=recipe.positions)  # it may be from when a list could have any order
    return manifest


@contextmanager
def open_folder(path: Path, recipe: Recipe) -> Iterator[Folder]:
    """Holds a lock that the system drops if this process is killed."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        with (path / ".lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise HarvestError(f"another harvest is writing to {path}: wait for it, or stop it") from None
            yield Folder(path, recipe)
    except OSError as error:
        reason = error.strerror or error
        raise HarvestError(f"can't write to {path}: {reason}. Fix that, and run again to resume") from None
