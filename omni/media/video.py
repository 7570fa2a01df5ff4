"""A video file, as frames at even intervals."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np
from av import VideoFrame, VideoStream
from av.container import InputContainer
from PIL import Image

from omni.config import ServerConfig
from omni.media.container import check_length, check_whole, opened
from omni.media.image import check_pixels


def decode_video(data: bytes, fps: float, max_frames: int, config: ServerConfig) -> Iterator[Image.Image]:
    """`fps` frames a second but at most `max_frames`, each from the middle of its interval, upright and in RGB.

    One at a time, so that the caller can shrink each before the next is decoded.
    """
    with opened("the video", data) as container:
        if not container.streams.video:
            raise ValueError("the video file has no picture")
        stream = container.streams.video[0]
        check_pixels("the video", stream.width, stream.height, config)
        stream.codec_context.options = {"max_pixels": str(2 * config.max_image_pixels)}  # a size can change midway
        times, key_times, seconds = _index(container, stream, config)
        count = max(1, min(round(min(seconds * fps, max_frames)), len(times)))
        frames: Iterator[VideoFrame] = iter(())
        reached = -np.inf
        for index in range(count):
            wanted = times[(2 * index + 1) * len(times) // (2 * count)]
            key_time = key_times[max(0, bisect_right(key_times, wanted) - 1)]
            if key_time > reached:  # else decoding on is the shorter way
                container.seek(key_time, stream=stream)
                frames = container.decode(stream)
            frame = next((each for each in frames if each.pts is not None and each.pts >= wanted), None)
            if frame is None:
                raise ValueError("the video is truncated or damaged: some of its frames can't be decoded")
            reached = wanted
            check_pixels("the video", frame.width, frame.height, config)
            yield frame.to_image().rotate(frame.rotation, expand=True)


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
