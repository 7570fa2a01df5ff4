"""SmolVLM and the other Idefics3 models: square tiles through a vision tower, into a Llama."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer

from omni.checkpoint import Checkpoint
from omni.config import ServerConfig
from omni.kernels.interface import Kernels
from omni.media.image import decode_image
from omni.media.parts import Kind, Media
from omni.media.processor import Piece, Placeholder, Prepared
from omni.media.video import decode_video
from omni.models.config import UnsupportedError
from omni.models.interface import Model
from omni.models.modules import load_module
from omni.models.tuned import TunedDecoder
from omni.models.weights import ScopedWeights, Weights

_IMAGE, _EDGE = "<image>", "<fake_token_around_image>"
_MAX_TILES_A_SIDE = 6  # the vocabulary has no tag for a seventh row or column


def load(
    checkpoint: Checkpoint, config: PreTrainedConfig, weights: Weights, kernels: Kernels, max_positions: int
) -> Model:
    if not TunedDecoder.supports(config.text_config):
        raise UnsupportedError(f"its language model, a {config.text_config.model_type}, is not of the Llama line")
    images = Idefics3ImageProcessorPil.from_pretrained(checkpoint.folder)
    text_weights = ScopedWeights(weights, {"model.": "model.text_model."})
    decoder = TunedDecoder(config.text_config, text_weights, kernels, max_positions)
    return Model(decoder, media_encoder=_Encoder(config, images, weights, kernels), processor=_Tiler(config, images))


class _Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    split: bool | None = None
    longest_edge: Annotated[int, msgspec.Meta(ge=1)] | None = None
    fps: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    max_frames: Annotated[int, msgspec.Meta(ge=1, le=256)] = 16


class _Tiler:
    options_type = _Options

    def __init__(self, config: PreTrainedConfig, images: Any) -> None:
        # A video is its frames, each an image of one tile.
        self.placeholders: dict[Kind, Placeholder] = dict.fromkeys(("image", "video"), Placeholder("image", _IMAGE))
        self._images = images
        self._tile_rows = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
        self._tile_rows //= config.scale_factor**2

    def prepare(self, media: Media, options: Any, config: ServerConfig) -> Prepared:
        edge = options.longest_edge or self._images.size["longest_edge"]
        if edge > (limit := _MAX_TILES_A_SIDE * self._images.max_image_size["longest_edge"]):
            raise ValueError(f"longest_edge is {edge}: this model takes at most {limit}")
        if media.kind == "image":
            split = self._images.do_image_splitting if options.split is None else options.split
            return self._tile(decode_image(media.data, config), edge, split)
        frames = decode_video(media.data, options.fps, options.max_frames, config)
        tiled = [self._tile(frame, edge, split=False) for frame in frames]
        return Prepared("".join(each.text for each in tiled), [piece for each in tiled for piece in each.pieces])

    def _tile(self, image: Image, edge: int, split: bool) -> Prepared:
        # Left as bytes, which are a quarter of the size to cache and to copy to the device.
        output = self._images(
            [[image]],
            size={"longest_edge": edge},
            do_image_splitting=split,
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
            return_row_col_info=True,
        )
        rows, columns, body = output["rows"][0][0], output["cols"][0][0], _IMAGE * self._tile_rows
        lines = ["".join(f"{_EDGE}<row_{r + 1}_col_{c + 1}>{body}" for c in range(columns)) for r in range(rows)]
        text = ("\n".join(lines) + "\n\n" if lines else "") + f"{_EDGE}<global-img>{body}{_EDGE}"
        tiles = [np.ascontiguousarray(tile) for tile in output["pixel_values"][0]]
        return Prepared(text, [Piece("image", tile, self._tile_rows) for tile in tiles])


class _Encoder:
    def __init__(self, config: PreTrainedConfig, images: Any, weights: Weights, kernels: Kernels) -> None:
        vision, self._merge = config.vision_config, config.scale_factor
        self._side = vision.image_size // vision.patch_size // self._merge
        self._kernels = kernels
        self._tower = load_module(
            Idefics3VisionTransformer, vision, ScopedWeights(weights, {"": "model.vision_model."}), kernels
        )
        shape = config.text_config.hidden_size, vision.hidden_size * self._merge**2
        self._project = kernels.linear(weights.read("model.connector.modality_projection.proj.weight", *shape))
        self._scale: float = images.rescale_factor
        self._mean, self._std = torch.tensor([images.image_mean, images.image_std], device=kernels.device)[
            ..., None, None
        ]

    def encode(self, pieces: Sequence[Piece]) -> list[Tensor]:
        tiles = torch.from_numpy(np.stack([piece.features for piece in pieces])).to(self._kernels.device)
        pixels = (tiles * self._scale - self._mean) / self._std
        patches = self._tower(pixels.to(self._kernels.dtype)).last_hidden_state
        # Each square of neighbouring patches becomes one row.
        squares = patches.view(len(pieces), self._side, self._merge, self._side, -1).transpose(2, 3)
        return list(self._project(squares.flatten(0, 2).flatten(1)).unflatten(0, (len(pieces), 1, -1)))
