"""What sound and video files have in common: opening one safely, and judging its length."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

import av
from av.container import InputContainer
from av.stream import Stream

from omni.config import ServerConfig

# No playlists, which would have FFmpeg open the files and URLs that they name.
_FORMATS = "wav,mp3,flac,ogg,aac,aiff,caf,mov,matroska,avi,gif"
_EXACT_DURATION = {"flac", "mov", "matroska"}  # the others' may be a guess from the bit rate
_SLACK_SECONDS = 0.25  # codecs pad, and an edit list may trim


@contextmanager
def opened(what: str, data: bytes) -> Iterator[InputContainer]:
    try:
        options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        with av.open(BytesIO(data), "r", container_options=options) as container:
            yield container
    except av.FFmpegError as error:
        raise ValueError(
            f"{what} can't be decoded ({error.strerror}): it is truncated, damaged or in a format that isn't read. "
            "Use WAV, MP3, FLAC, Ogg, WebM or MP4"
        ) from None


def check_length(what: str, seconds: float, config: ServerConfig) -> None:
    if seconds > config.max_media_s:
        raise ValueError(f"{what} is longer than {config.max_media_s:g} s (--max-media-s): cut it into pieces")


def check_whole(what: str, container: InputContainer, stream: Stream, end_seconds: float) -> None:
    """FFmpeg stops quietly where a file was cut."""
    name = container.format.name.split(",")[0]
    if name not in _EXACT_DURATION:
        return
    if len(container.streams) == 1 or name == "matroska":
        declared = (container.duration or 0) / av.time_base
    else:
        declared = float((stream.duration or 0) * (stream.time_base or 0))
    if name == "matroska" and end_seconds < declared - _SLACK_SECONDS:  # it declares only its longest track's length
        container.seek(0)
        ends = (
            (each.pts + (each.duration or 0)) * each.time_base for each in container.demux() if each.pts is not None
        )
        end_seconds = float(max(ends, default=0))
    if end_seconds < declared - _SLACK_SECONDS:
        raise ValueError(f"{what} is truncated: it declares {declared:.1f} s, and holds {end_seconds:.1f} s")
