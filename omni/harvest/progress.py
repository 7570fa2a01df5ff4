"""What `omni harvest` shows as it goes."""

import shutil
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from omni.harvest.formats import format_named
from omni.harvest.formats.interface import Sample
from omni.harvest.manifest import Manifest, RowFailure
from omni.harvest.run import Observer


class Display(Observer):
    def __init__(self, out: Path) -> None:
        self._out = out
        self._num_bytes = 0
        # A reason may quote the input, which is not to be read as markup.
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("rows {task.description}"), TimeRemainingColumn()
        self._bar = Progress(*columns, console=self._console, refresh_per_second=2)
        self._task = self._bar.add_task("", start=False)

    def on_start(self, manifest: Manifest, remaining_bytes: int) -> None:
        say, free = self._console.print, shutil.disk_usage(self._out).free
        if manifest.num_done:
            say(f"Resuming: {manifest.num_done} of {manifest.num_rows} rows are done.")
        what = f"{manifest.num_rows - manifest.num_done} rows, layers {manifest.layers}, {manifest.dtype}"
        say(f"{what}: an estimated {decimal(remaining_bytes)}, with {decimal(free)} free.")
        if remaining_bytes > free:
            say("That won't fit. The harvest stops when the disk is full, and resumes once there is room.")
        if caution := format_named(manifest.format).caution(manifest):
            say(caution)
        self._bar.reset(self._task, total=manifest.num_rows, completed=manifest.num_done)
        self._bar.start()

    def on_row(self, outcome: Sample | RowFailure) -> None:
        if isinstance(outcome, RowFailure):
            self._console.print(f"row {outcome.row} failed: {outcome.reason}")
        else:
            self._num_bytes += outcome.num_bytes
        self._bar.update(self._task, advance=1, description=decimal(self._num_bytes))

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
