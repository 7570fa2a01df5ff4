"""A fitted Jacobian lens."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, Self

import numpy as np

from omni.client.base import Prompt
from omni.client.client import Client
from omni.interop.jacobian_lens import file
from omni.interop.jacobian_lens.fitting import mean_jacobians
from omni.program.program import Program
from omni.program.tracing import Sites
from omni.transport.info import Info
from scheduling.capture import as_floats, as_plain


@dataclass(eq=False)
class JacobianLens:
    """Matrices that carry a block's output to the last block's, so that the LM head can read it.

    `jacobians[k] @ state` is the estimate for a state that leaves block k, which is our layer k + 1.
    """

    jacobians: dict[int, np.ndarray] = field(repr=False)
    num_prompts: int = 0
    metadata: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.jacobians = {int(block): as_floats(matrix) for block, matrix in sorted(self.jacobians.items())}
        shapes = sorted({matrix.shape for matrix in self.jacobians.values()})
        if len(shapes) != 1 or len(shapes[0]) != 2 or shapes[0][0] != shapes[0][1]:
            raise ValueError(f"a lens needs square matrices of one size, and these have the shapes {shapes}")
        if broken := [block for block, matrix in self.jacobians.items() if not np.isfinite(matrix).all()]:
            raise ValueError(f"the Jacobian of block {broken[0]} holds NaN or infinity")

    @classmethod
    def fit(
        cls,
        client: Client,
        prompts: Iterable[Prompt],
        *,
        corpus: str,
        blocks: Sequence[int] | None = None,
        max_seq_len: int = 128,
        skip_first_positions: int = 16,
    ) -> Self:
        """Fit a lens by TransformerLens's estimator, in one request for each prompt and column of the stream.

        `corpus` names the prompts in the metadata. `blocks` are by default all but the last. A prompt's first
        positions and its last are left out of the mean.
        """
        info = client.info()
        chosen = sorted(set(as_plain(range(info.num_layers - 1) if blocks is None else blocks)))
        _check_blocks(chosen, info)
        if not 0 <= skip_first_positions <= max_seq_len - 2:
            limit = f"from 0 to max_seq_len - 2, which is {max_seq_len - 2}"
            raise ValueError(f"skip_first_positions is {skip_first_positions}: it must be {limit}")
        prompts = [prompts] if isinstance(prompts, str) else prompts
        jacobians, num_prompts = mean_jacobians(client, prompts, chosen, max_seq_len, skip_first_positions)
        about_model = {"model_name": info.model, "target_layer": info.num_layers - 1, "fit_dtype": info.dtype}
        about_prompts = {"corpus": corpus, "n_prompts": num_prompts, "max_seq_len": max_seq_len}
        metadata = {**file.CONVENTIONS, **about_model, **about_prompts, "skip_first_positions": skip_first_positions}
        return cls(jacobians, num_prompts, metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str], notes: Collection[str] = ()) -> Self:
        """Read TransformerLens's file. A key of its metadata that we don't know is refused, unless `notes` lists it."""
        return cls(*file.read(Path(path).expanduser(), notes))

    def save(self, path: str | os.PathLike[str], dtype: str = "float16") -> None:
        """Write TransformerLens's file."""
        file.write(Path(path).expanduser(), file.Contents(self.jacobians, self.num_prompts, self.metadata), dtype)

    def program(self, info: Info, blocks: Sequence[int] | None = None) -> Program:
        """A program whose site "jacobian.K" is block K's output through the lens. Capture it with `lens=k`.

        `info` is the server's, and a lens that was fitted on another model is refused.
        """
        self._check_model(info)
        chosen = list(self.jacobians) if blocks is None else as_plain(blocks)
        if missing := [block for block in chosen if block not in self.jacobians]:
            raise ValueError(f"this lens has no block {missing[0]}: it has {list(self.jacobians)}")

        def carry(sites: Sites) -> None:
            for block in chosen:
                sites[f"jacobian.{block}"] = sites[block + 1] @ self.jacobians[block].T

        return Program(carry)

    def _check_model(self, info: Info) -> None:
        if (width := len(next(iter(self.jacobians.values())))) != info.hidden_size:
            raise ValueError(f"this lens is {width} wide, and {info.model} {info.hidden_size}: fit one for this model")
        _check_blocks(list(self.jacobians), info)
        if (target := self.metadata.get("target_layer", info.num_layers - 1)) != info.num_layers - 1:
            raise ValueError(f"this lens leads to block {target}, and the LM head reads block {info.num_layers - 1}")
        for key, served in ("model_name", info.model), ("model_revision", info.revision):
            # One model has several names, such as "gpt2" and "openai-community/gpt2", which end alike.
            if (fitted := self.metadata.get(key)) and served and PurePath(fitted).name != PurePath(served).name:
                raise ValueError(
                    f"this lens has the {key} {fitted!r}, and the server {served!r}: to use it anyway, delete that "
                    "key of its metadata"
                )


def _check_blocks(blocks: Sequence[int], info: Info) -> None:
    if not blocks or not all(0 <= block < info.num_layers - 1 for block in blocks):
        raise ValueError(f"the blocks are {list(blocks)}: a lens of {info.model} takes 0 to {info.num_layers - 2}")
