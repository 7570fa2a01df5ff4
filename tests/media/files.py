"""Small media files, made in memory."""

import base64
from fractions import Fraction
from io import BytesIO

import av
import numpy as np
from PIL import Image

from omni.media.video import decode_frames, evenly


def picture(seed, width=48, height=32):
    """Smooth random colours."""
    coarse = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def image_file(image, format="PNG", **options):
    file = BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def tone(hertz, seconds, rate):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype(np.float32)


def audio_file(samples, rate, format="wav", codec="pcm_f32le", layout="mono"):
    file = BytesIO()
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.tile(samples, (av.AudioLayout(layout).nb_channels, 1)), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def video_file(images, fps, format="mp4", codec="mpeg4", rotation=0, mirror=False, pixel_shape=1):
    file = BytesIO()
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, fps, width=images[0].width, height=images[0].height)
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_shape)
        if rotation or mirror:
            stream.set_display_rotation(rotation, hflip=mirror)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return file.getvalue()


def frame_list(images):
    """As vLLM's `encode_video_url` writes a video."""
    return "data:video/jpeg;base64," + ",".join(base64.b64encode(image_file(each, "JPEG")).decode() for each in images)


def chat(*parts):
    """One user turn. A string is a text part."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def part(kind, source):
    return {"type": kind, kind: source}


def decode_video(data, fps, max_frames, config):
    return decode_frames(data, lambda video: evenly(video.num_frames, min(video.seconds * fps, max_frames)), config)
