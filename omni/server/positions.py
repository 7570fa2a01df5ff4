"""The positions that captures and edits name, as places in one request's sequence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from omni.program.gradient import before
from omni.program.sites import Site, is_encoders
from omni.program.source import Source
from scheduling.capture import PARTS, Capture, select_positions


@dataclass(frozen=True, eq=False)
class Positions:
    """Those of a model, or of one half of an encoder-decoder."""

    prompt_length: int
    count: int  # the most that the request can compute
    media: Sequence[int] = ()
    assistant: Sequence[int] | None = None  # if anyone was known to want them
    origin: int = 0  # where position 0 lies in the sequence
    encoders: "Positions | None" = None  # in a decoder's, those of the half before it
    is_encoders: bool = False

    def after(self, source: Source) -> "Positions":
        length = source.length
        return replace(self, origin=source.origin, encoders=Positions(length, length, assistant=(), is_encoders=True))

    def of(self, sites: Iterable[Site]) -> "Positions":
        """Those of the half that has these sites."""
        return self.encoders if self.encoders is not None and any(is_encoders(each.name) for each in sites) else self

    def check(self, capture: Capture, sites: Iterable[Site]) -> None:
        """For a request's own capture, of these sites."""
        half = self.of(sites)
        capture.check_order(half.prompt_length)
        if half.is_encoders and isinstance(capture.positions, str) and not half.select(capture.positions):
            raise ValueError(f"the encoder has no positions {capture.positions!r}: it reads only the prompt")

    def select(self, named: Sequence[int] | str) -> Sequence[int]:
        """Some may never be reached."""
        meant = select_positions(named, self.prompt_length, self.media, self.assistant)
        if self.is_encoders:
            return before(meant, self.count)
        if isinstance(meant, range):
            return range(meant.start + self.origin, meant.stop + self.origin)
        return [position + self.origin for position in meant] if self.origin else meant

    def reached(self, owner: str, named: Sequence[int] | str) -> Sequence[int]:
        """An edit's. Raises a `ValueError` if it would do nothing at some of them."""
        if named in PARTS:
            raise ValueError(f"{owner}'s positions can't be {named!r}: only a capture or a monitor can choose a part")
        length, count, positions = self.prompt_length, self.count, self.select(named)
        unreached = [each for each in ([] if isinstance(named, str) else named) if not -length <= each < count]
        if unreached or not positions or positions[0] >= self.origin + count:
            start = f"{owner}'s positions {unreached[:8] or named!r} are never reached"
            if self.is_encoders:
                raise ValueError(f"{start}: the encoder reads only the prompt, at positions 0 to {count - 1}")
            raise ValueError(
                f"{start}: this request computes positions 0 to {count - 1}, of which {length} are its prompt and "
                f"{len(self.media)} are media. Name others, or raise max_tokens"
            )
        return positions
