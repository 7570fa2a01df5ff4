"""A request's `media_options`, as arguments of a checkpoint's own processor."""

import copy
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from omni.media.parts import Kind

MAX_FRAMES = 256
_MAX_TILES_A_SIDE = 6  # Idefics3's vocabulary has no tag for a seventh row or column
_GROWTH = 2  # of a number, over the checkpoint's own: a caller must not be able to ask for any amount of memory
_SPLITS = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
# A processor's own that choose how much is seen. The others describe its model, or the form of its output.
_SIZING = re.compile(
    rf"{'|'.join(_SPLITS)}|size|pan_and_scan_\w+|use_thumbnail|(min|max)_(\w+_)?(patches|tiles|tokens|crops|nums)"
)


class _Common(msgspec.Struct, frozen=True):
    split: bool | None = None
    longest_edge: Annotated[int, msgspec.Meta(ge=1)] | None = None
    min_pixels: Annotated[int, msgspec.Meta(ge=1)] | None = None
    max_pixels: Annotated[int, msgspec.Meta(ge=1)] | None = None
    fps: Annotated[float, msgspec.Meta(gt=0)] | None = None
    num_frames: Annotated[int, msgspec.Meta(ge=1, le=MAX_FRAMES)] | None = None
    max_frames: Annotated[int, msgspec.Meta(ge=1, le=MAX_FRAMES)] | None = None


class MediaOptions:
    def __init__(self, processor: Any) -> None:
        images = getattr(processor, "image_processor", None)
        self._parts = {"image": images, "video": getattr(processor, "video_processor", None)}
        self._own = {kind: _sizing_options(part, processor, kind) for kind, part in self._parts.items()}
        own = self._own["image"]
        self._split = next((name for name in _SPLITS if name in own), None)
        edges = own.get("size", {}).keys()
        has_areas = hasattr(images, "merge_size") and {"shortest_edge", "longest_edge"} <= edges
        common = {
            "split": self._split,
            "longest_edge": "longest_edge" in edges and not has_areas,
            **dict.fromkeys(("min_pixels", "max_pixels"), has_areas),
            **dict.fromkeys(("fps", "num_frames", "max_frames"), images or self._parts["video"]),
        }
        self.names = [*(name for name, applies in common.items() if applies), *{**own, **self._own["video"]}]

    def check(self, options: Mapping[str, Any]) -> None:
        try:
            for name, value in options.items():
                if name not in self.names and (name, value) != ("split", False):  # a model that never splits does that
                    raise ValueError(f"{name!r:.100} is unknown")
            if options.get("fps") is not None and options.get("num_frames") is not None:
                raise ValueError("fps and num_frames exclude each other")
            for kind in self._own:
                self.arguments(kind, options)
        except ValueError as error:
            names = ", ".join(self.names) or "none"
            raise ValueError(f"bad media_options: {error}. This model takes {names}") from None

    def arguments(self, kind: Kind | str, options: Mapping[str, Any]) -> dict[str, Any]:
        own, common = self._own.get(kind, {}), msgspec.convert(options, _Common)
        arguments = {name: _bounded(name, value, own[name]) for name, value in options.items() if name in own}
        if common.split is not None and self._split in own:
            arguments[self._split] = common.split
        if kind == "image" and hasattr(self._parts[kind], "max_image_size"):
            arguments["do_pad"] = False  # its tiles are all that size, and padding would only copy them and add masks
        if common.longest_edge and kind == "image":
            tile = getattr(self._parts[kind], "max_image_size", None)
            limit = _MAX_TILES_A_SIDE * tile["longest_edge"] if tile else _GROWTH * own["size"]["longest_edge"]
            if common.longest_edge > limit:
                raise ValueError(f"longest_edge is {common.longest_edge}: this model takes at most {limit}")
            arguments["size"] = own["size"] | {"longest_edge": common.longest_edge}
        if (common.min_pixels or common.max_pixels) and "longest_edge" in own.get("size", ()):
            least, most = (self._own["image"]["size"][name] for name in ("shortest_edge", "longest_edge"))  # areas
            low, high = common.min_pixels or least, common.max_pixels or most
            if not least <= low <= high <= most:
                raise ValueError(f"min_pixels and max_pixels are {low} and {high}: this model takes {least} to {most}")
            arguments["size"] = {"shortest_edge": low, "longest_edge": high}
        return arguments


def _sizing_options(part: Any, processor: Any, kind: str) -> dict[str, Any]:
    """Each with the checkpoint's value."""
    names = getattr(getattr(part, "valid_kwargs", None), "__annotations__", ())
    defaults = getattr(processor, f"{kind}s_kwargs", {})
    values = {name: defaults.get(name, getattr(part, name, None)) for name in names if _SIZING.fullmatch(name)}
    if (size := values.get("size")) is not None:
        values["size"] = {name: value for name, value in dict(size).items() if value is not None}
    return {name: copy.copy(value) for name, value in values.items() if value is not None or name in _SPLITS}


def _bounded(name: str, value: Any, own: Any) -> Any:
    if isinstance(own, dict):
        if not isinstance(value, dict) or not value.keys() <= own.keys():
            raise ValueError(f"{name} must be a map of {', '.join(own)}")
        return own | {key: _bounded(f"{name}.{key}", each, own[key]) for key, each in value.items()}
    if isinstance(own, bool | None):
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be true or false")
    elif type(value) not in (int, type(own)) or not 0 < value <= _GROWTH * own:
        raise ValueError(f"{name} must be a number above 0, and at most {_GROWTH * own}")
    return value
