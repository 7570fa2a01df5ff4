"""What sound and video files have in common: opening one safely, and judging its length."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

import av
from av.container import InputContainer

from omni.config import ServerConfig

# No playlists, which would have FFmpeg open the files and URLs that they name.
_FORMATS = "wav,mp3,flac,ogg,aac,aiff,caf,mov,matroska,avi,gif"
_EXACT_DURATION = {"flac", "mov", "matroska"}  # the others' may be a guess from the bit rate
_SLACK_SECONDS = 0.25  # codecs pad, and an edit list may trim


@contextmanager
def opened(what: str, data: bytes) -> Iterator[InputContainer]:
    try:
        options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        with av.open(BytesIO(data), "r", container_options=options, metadata_errors="ignore") as container:
            yield container
    except av.FFmpegError as error:
        raise ValueError(
            f"{what} can't be decoded ({error.strerror}): it is truncated, damaged or in a format that isn't read. "
            "Use WAV, MP3, FLAC, Ogg, WebM or MP4"
        ) from None


def check_length(what: str, seconds: float, config: ServerConfig) -> None:
    if seconds > config.max_media_s:
        raise ValueError(f"{what} is longer than {config.max_media_s:g} s (--max-media-s): cut it into pieces")


def check_whole(what: str, container: InputContainer, end_seconds: float) -> None:
    """FFmpeg stops quietly where a file was cut."""
    if container.format.name.split(",")[0] not in _EXACT_DURATION:
        return
    # With several streams, the file's duration is that of the longest, which may be another one.
    declared = (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0
    if end_seconds < declared - _SLACK_SECONDS:
        raise ValueError(f"{what} is truncated: it declares {declared:.1f} s, and holds {end_seconds:.1f} s")
