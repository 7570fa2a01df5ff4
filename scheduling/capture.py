"""Which hidden states a consumer wants."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

Layer = int | str

FINAL = "final"
MAX_LENS = 64
DEFAULT_TOP_FEATURES = 32
MAX_POSITIONS = 2**20  # in one list
ENDLESS = 2**30 - 1  # past any context, and still one of Python's fast small integers
PARTS = ("reasoning", "answer")  # of a reply: which a position belongs to is known only once its token is
POSITION_NAMES = ("all", "prompt", "generated", "last_prompt", "media", "assistant", *PARTS)
POOLS = ("mean",)
ROW_DTYPES = ("float32", "float16", "bfloat16")


class Capture(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Which hidden states a request returns. Pass it as the option `capture`.

    In a model of L blocks, layer k is the residual stream entering block k, layer L leaves the last block, and "final"
    follows the final norm. `layers` may also name sites, such as "mlp_out.3". `positions` chooses the tokens. `pool`,
    `project`, `lens`, `heads` and `features` have the server reduce the states before it sends them.

    `gradient_of` names a site of width 1 that the request's program makes. Each state then comes with the gradient of
    that site's sum over the program's positions.
    """

    layers: Sequence[Layer] | Layer
    positions: Sequence[int] | str = "all"
    include_last: bool = False
    pool: str | None = None
    project: np.ndarray | None = None
    dtype: str | None = None
    lens: int | None = None  # in place of each row: its top k token ids, their probabilities, and its norm
    heads: Sequence[int] | None = None  # only their columns, of the sites that have heads
    features: str | None = None  # in place of each row: this autoencoder's `top_k` strongest ids, then their values
    top_k: int | None = None
    gradient_of: str | None = None

    def __post_init__(self) -> None:
        plain = map(as_plain, (self.layers, self.positions, self.heads, self.top_k))
        self.layers, self.positions, self.heads, self.top_k = plain
        if self.project is not None:
            self.project = as_floats(self.project)

    def layer_names(self, num_layers: int | None = None) -> list[Layer]:
        """The layers as the caller wrote them, which key the arrays that come back."""
        if self.layers != "all":
            return [self.layers] if isinstance(self.layers, (int, str)) else list(self.layers)
        if num_layers is None:
            raise ValueError('layers="all" needs a model: list the layers')
        return list(range(num_layers + 1))

    def check(self, hidden_size: int | None = None) -> None:
        if not self.layers and self.layers != 0:
            raise ValueError("capture has no layers: name at least one, or leave capture out")
        check_positions(self.positions)
        if self.pool not in (None, *POOLS):
            raise ValueError(f'pool {self.pool!r} is unknown: the only pooling is "mean"')
        if self.dtype not in (None, *ROW_DTYPES):
            raise ValueError(f"dtype {self.dtype!r} is unknown: use one of {ROW_DTYPES}")
        if self.lens is not None and not 1 <= self.lens <= MAX_LENS:
            raise ValueError(f"lens is {self.lens}: it must be from 1 to {MAX_LENS}")
        if self.lens is not None and (self.pool or self.project is not None or self.dtype not in (None, "float32")):
            raise ValueError("lens gives token ids in float32, so it doesn't go with pool, project or dtype")
        if self.features is not None and (self.pool or self.lens or self.project is not None):
            raise ValueError("features gives ids and values, so it doesn't go with pool, project or lens")
        if self.features is not None and self.dtype not in (None, "float32"):
            raise ValueError("features gives ids in float32, so it doesn't go with dtype")
        if self.gradient_of is not None and (self.lens or self.features is not None):
            raise ValueError("lens and features give ids, which have no gradient: compute the values in the program")
        if self.top_k is not None and (self.features is None or self.top_k < 1):
            raise ValueError(f"top_k is {self.top_k}: it counts a capture's features, and must be at least 1")
        if self.project is not None:
            shape = self.project.shape
            if len(shape) != 2 or 0 in shape or hidden_size not in (None, shape[0]):
                raise ValueError(f"project has shape {list(shape)}: it must be [{hidden_size or 'hidden_size'}, k]")
            if not np.isfinite(self.project).all():
                raise ValueError("project holds NaN or infinity")

    def check_order(self, prompt_length: int | None = None) -> None:
        """Rows come in ascending order, so a list in another would mislabel them. Negative ones need the prompt."""
        if isinstance(self.positions, str) or self.pool:
            return
        for first, second in pairwise(self.positions):
            if (first < 0) == (second < 0):
                is_ascending = first < second
            elif prompt_length is not None:  # they may meet, as 0 and -1 do in a prompt of one token
                is_ascending = first + prompt_length * (first < 0) <= second + prompt_length * (second < 0)
            else:
                continue
            if not is_ascending:
                raise ValueError(
                    f"capture's positions have {second} after {first}, and rows come in ascending order of position: "
                    "list them in ascending order, each once"
                )

    def check_without_model(self, prompt_length: int) -> None:
        self.check()
        self.check_order(prompt_length)
        if self.part is not None:
            raise ValueError(f"the positions {self.part!r} are a server's work, since it reads the reply's text")
        for name in ("dtype", "lens", "heads", "features", "gradient_of"):
            if getattr(self, name) is not None:
                raise ValueError(f"{name} is a server's work: here, rows come as the result holds them")

    @property
    def part(self) -> str | None:
        return self.positions if isinstance(self.positions, str) and self.positions in PARTS else None

    @property
    def num_top_features(self) -> int:
        return 0 if self.features is None else self.top_k or DEFAULT_TOP_FEATURES

    def width(self, hidden_size: int) -> int:
        if self.lens is not None:
            return 2 * self.lens + 1
        return 2 * self.num_top_features or (hidden_size if self.project is None else self.project.shape[1])

    def select(
        self, prompt_length: int, media_positions: Sequence[int] = (), assistant_positions: Sequence[int] | None = None
    ) -> Sequence[int]:
        return select_positions(self.positions, prompt_length, media_positions, assistant_positions)


def as_plain(value: Any) -> Any:
    """A range, or an array or scalar of numpy's or torch's, as Python's own list or number."""
    return list(value) if isinstance(value, range) else value.tolist() if hasattr(value, "tolist") else value


def as_floats(values: Any) -> np.ndarray:
    """As float32. A torch tensor may have any dtype, be on any device, and require a gradient."""
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        values = list(map(as_floats, values))
    return np.asarray(values.detach().float().cpu() if hasattr(values, "detach") else values, dtype=np.float32)


def check_positions(positions: Sequence[int] | str) -> None:
    if isinstance(positions, str) and positions not in POSITION_NAMES:
        raise ValueError(f"positions {positions!r} is unknown: use a list, or one of {POSITION_NAMES}")
    if len(positions) > MAX_POSITIONS:
        raise ValueError(f"positions lists {len(positions)}, and the limit is {MAX_POSITIONS}: use {POSITION_NAMES}")


def select_positions(
    positions: Sequence[int] | str, prompt_length: int, media: Sequence[int], assistant: Sequence[int] | None = None
) -> Sequence[int]:
    """The absolute positions meant, ascending. Some may never be reached, or be in another of the `PARTS`."""
    check_positions(positions)
    if not isinstance(positions, str):
        absolute = {position + prompt_length if position < 0 else position for position in positions}
        return sorted(position for position in absolute if position >= 0)
    return {
        "all": range(ENDLESS),
        "prompt": range(prompt_length),
        **dict.fromkeys(("generated", *PARTS), range(prompt_length, ENDLESS)),
        "last_prompt": range(prompt_length - 1, prompt_length),
        "media": media,
        "assistant": range(prompt_length, ENDLESS) if assistant is None else assistant,
    }[positions]


def layer_index(name: Layer, num_layers: int) -> int:
    """Number a layer from 0, the embeddings, to `num_layers + 1`, which is "final"."""
    if name == "embed":
        return 0
    if name == FINAL:
        return num_layers + 1
    if isinstance(name, int) and -num_layers - 1 <= name <= num_layers:
        return name % (num_layers + 1)
    raise ValueError(f'layer {name!r} is out of range: this model has layers 0 to {num_layers}, and "final"')
