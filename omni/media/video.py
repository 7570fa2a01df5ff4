"""A video file, or a list of its frames, as some of those frames."""

import math
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from av import VideoFrame, VideoStream
from av.container import InputContainer
from PIL import Image, ImageOps

from omni.config import ServerConfig
from omni.errors import reraising
from omni.media.container import check_length, check_whole, opened
from omni.media.image import check_pixels, decode_image
from omni.media.parts import FRAME_LIST, from_base64

_STILL_SECONDS = 0.04  # of a lone frame that states no duration
_LISTED_SECONDS = 1.0  # of each frame in a list, as in vLLM


class Timeline(NamedTuple):
    num_frames: int
    seconds: float
    width: int
    height: int


Choose = Callable[[Timeline], Sequence[int]]


def evenly(num_frames: int, most: float) -> list[int]:
    """About this many of the frames, each from the middle of its interval."""
    count = max(1, round(min(most, num_frames)))
    return [(2 * index + 1) * num_frames // (2 * count) for index in range(count)]


def decode_frames(
    data: bytes, choose: Choose, config: ServerConfig, *, together: bool = False
) -> Iterator[Image.Image]:
    """The frames that `choose` numbers, in ascending order, in RGB and as a player shows them.

    One at a time, so that the caller can shrink each before the next is decoded. Frames that will be held `together`
    are scaled down, if need be, to have no more pixels in all than one image may.
    """
    decode = _listed_frames if data.startswith(FRAME_LIST) else _file_frames
    for image, num_chosen in decode(data, choose, config):
        excess = image.width * image.height * (num_chosen if together else 1) / config.max_image_pixels
        yield ImageOps.scale(image, excess**-0.5) if excess > 1 else image


def _listed_frames(data: bytes, choose: Choose, config: ServerConfig) -> Iterator[tuple[Image.Image, int]]:
    """Each chosen frame, and how many were chosen."""
    check_length("the video", data.count(b",") * _LISTED_SECONDS, config)
    _, *texts = data.split(b",")

    def frame(index: int) -> Image.Image:
        with reraising(ValueError, ValueError, f"frame {index} of the video"):
            return decode_image(from_base64("video", texts[index]), config)

    indices = choose(Timeline(len(texts), len(texts) * _LISTED_SECONDS, *frame(0).size))
    return ((frame(index), len(indices)) for index in indices)


def _file_frames(data: bytes, choose: Choose, config: ServerConfig) -> Iterator[tuple[Image.Image, int]]:
    with opened("the video", data) as container:
        if not container.streams.video:
            raise ValueError("the video file has no picture")
        stream = container.streams.video[0]
        codec = stream.codec_context
        check_pixels("the video", codec.width, codec.height, config)
        codec.options = {"max_pixels": str(2 * config.max_image_pixels)}  # a size can change midway
        times, key_times, seconds = _index(container, stream, config)
        indices = choose(Timeline(len(times), seconds or _STILL_SECONDS, codec.width, codec.height))
        frames: Iterator[VideoFrame] = iter(())
        reached = -np.inf
        for wanted, repeats in groupby(times[index] for index in indices):
            key_time = key_times[max(0, bisect_right(key_times, wanted) - 1)]
            if key_time > reached:  # else decoding on is the shorter way
                container.seek(key_time, stream=stream)
                frames = container.decode(stream)
            frame = next((each for each in frames if each.pts is not None and each.pts >= wanted), None)
            if frame is None:
                raise ValueError("the video is truncated or damaged: some of its frames can't be decoded")
            reached = wanted
            image = _shown(frame, float(stream.sample_aspect_ratio or 1), config)
            yield from ((image, len(indices)) for _ in repeats)


def _shown(frame: VideoFrame, pixel_shape: float, config: ServerConfig) -> Image.Image:
    """With square pixels, and then mirrored and turned as its display matrix says."""
    width = max(1, round(frame.width * pixel_shape))
    check_pixels("the video", max(width, frame.width), frame.height, config)
    image = frame.to_image().resize((width, frame.height))
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    # The pixel at (x, y) is shown at (ax + cy, bx + dy), where y points down.
    a, b, _, c, d, *_ = struct.unpack("9i", bytes(matrix))
    if a * d < b * c:
        image = ImageOps.flip(image)
    return image.rotate(-math.degrees(math.atan2(b, a)), expand=True)


def _index(container: InputContainer, stream: VideoStream, config: ServerConfig) -> tuple[list[int], list[int], float]:
    """The times of all frames and of key frames, and the length. A recorded stream declares none of these."""
    times, key_times, end = [], [], 0
    for packet in container.demux(stream):
        if packet.pts is not None and not packet.is_discard:
            times.append(packet.pts)
            end = max(end, packet.pts + (packet.duration or 0))
            if packet.is_keyframe:
                key_times.append(packet.pts)
    if not times:
        raise ValueError("the video has no frames")
    tick = float(stream.time_base or 0)
    seconds = (end - min(times)) * tick
    check_length("the video", seconds, config)
    check_whole("the video", container, stream, end * tick)
    return sorted(times), sorted({min(times), *key_times}), seconds
