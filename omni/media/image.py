"""An image file, as a viewer shows it on a white page."""

import re
import struct
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.Image import Transpose
from pillow_heif import register_heif_opener

from omni.config import ServerConfig

register_heif_opener()

# Pillow reads many more, some by running other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_JPEG_START = b"\xff\xd8"
_JPEG_EXIF = re.compile(rb"(\xff\xe1..)Exif\0\0", re.DOTALL)
_HIDDEN_EXIF = b"exif\0\0"
_TURNS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
# What may stand for white, in the modes whose files don't say.
_WHITES = {"F": (1, 255), "I": (255, 65535)}
_OVERSHOOT = 0.25  # of white: sharpening and resampling leave values a little out of range


def decode_image(data: bytes, config: ServerConfig) -> Image.Image:
    """In RGB. Of an animation, the first frame."""
    try:
        image = _open(data)
        check_pixels("the image", *image.size, config)  # from the header, before any memory is spent
        if image.format == "HEIF":
            _check_whole_heif(data)
        image.load()
    except UnidentifiedImageError:
        raise ValueError(f"the image is damaged, or is none of {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"the image has too many pixels: {error} Scale it down.") from None
    except (OSError, SyntaxError, EOFError, RuntimeError) as error:
        raise ValueError(f"the image can't be decoded: {error}") from None
    turn = _TURNS.get(_orientation(image))
    return _on_white(_in_8_bits(image if turn is None else image.transpose(turn)))


def check_pixels(what: str, width: int, height: int, config: ServerConfig) -> None:
    if width * height > config.max_image_pixels:
        raise ValueError(
            f"{what} has {width} x {height} pixels, and the limit is {config.max_image_pixels} "
            "(--max-image-pixels): scale it down"
        )


def _open(data: bytes) -> Image.Image:
    """Pillow gives up on a JPEG whose EXIF data has a bad resolution, so it sees that data only afterwards."""
    if not data.startswith(_JPEG_START):
        return Image.open(BytesIO(data), formats=_FORMATS)
    image = Image.open(BytesIO(_JPEG_EXIF.sub(rb"\1" + _HIDDEN_EXIF, data)), formats=_FORMATS)
    segments = (segment for _, segment in getattr(image, "applist", ()) if segment.startswith(_HIDDEN_EXIF))
    image.info["exif"] = next(segments, b"").removeprefix(_HIDDEN_EXIF)
    return image


def _check_whole_heif(data: bytes) -> None:
    """libheif leaves a missing tile blank. A file is a run of boxes, each of which begins with its size and kind."""
    start = 0
    while start + 16 <= len(data):
        size, kind, long_size = struct.unpack_from(">I4sQ", data, start)
        start += max(8, long_size if size == 1 else size or len(data) - start)
        if kind == b"mdat":  # the pixels
            break
    if start > len(data):
        raise ValueError(f"the image is truncated: it declares {start} bytes, and holds {len(data)}")


def _orientation(image: Image.Image) -> int:
    """EXIF's number, whichever type its tag was given. If it can't be read, the pixels are shown as they are."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(value[0] if isinstance(value, bytes | tuple) else value)
    except (OSError, SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, struct.error):
        return 1


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip the values, and not scale them."""
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode not in _WHITES:
        return image
    values = np.asarray(image, np.float32)
    low, high = values.min(), values.max()
    for white in _WHITES[image.mode]:
        if -_OVERSHOOT * white <= low and high <= (1 + _OVERSHOOT) * white:
            return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    ranges = " or ".join(f"from 0 to {white}" for white in _WHITES[image.mode])
    raise ValueError(f"the image's values run from {low:g} to {high:g}: scale them to run {ranges}")


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")  # a copy of a photo is 50 MB
