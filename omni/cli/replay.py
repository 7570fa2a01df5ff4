"""`omni replay`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from omni.config import ServerConfig
from omni.errors import OmniError, reraising
from omni.guided.recording import Recording

_MAX_GUIDE_KB = ServerConfig().max_guide_kb


def replay(
    files: Annotated[list[Path], typer.Argument(help="JSON files of recorded generations.")],
    max_guide_kb: Annotated[float, typer.Option(help="The largest grammar, as on the server.")] = _MAX_GUIDE_KB,
) -> None:
    """Check recorded generations against their grammars, with no weights."""
    recordings = [(path, _read(path)) for path in files]
    passed = [each for path, recording in recordings for each in _replay(path, recording, max_guide_kb)]
    if not passed:
        raise OmniError(f"no cases in {', '.join(map(str, files))}")
    typer.echo(f"{sum(passed)} of {len(passed)} cases passed")
    if not all(passed):
        raise typer.Exit(1)


def _read(path: Path) -> Recording:
    with reraising((OSError, ValueError), OmniError, f"can't read {path}"):
        return msgspec.json.decode(path.read_bytes(), type=Recording)


def _replay(path: Path, recording: Recording, max_guide_kb: float) -> list[bool]:
    if not recording.cases:
        return []
    from omni.guided.recording_check import RecordingCheck  # imports torch

    with reraising((ValueError, RuntimeError), OmniError, f"can't replay {path}"):
        replayer = RecordingCheck(recording, max_guide_kb)
    passed = []
    for name, case in recording.cases.items():
        try:
            replayer.check(case)
        except ValueError as error:
            typer.echo(f"FAIL {name} ({path}): {error}")
            passed.append(False)
        else:
            grammar = case.grammar
            note = "" if grammar.covers_all else f": masks not checked, since coverage is {grammar.coverage!r}"
            typer.echo(f"PASS {name} ({path}){note}")
            passed.append(True)
    return passed
