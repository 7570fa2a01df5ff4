"""What the routes share that make one row of each of many inputs: embeddings, classes and scores."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing
from typing import Annotated, Any, NamedTuple, cast

import msgspec
import numpy as np

from omni.client.chunks import Result, check_not_filtered
from omni.errors import RequestError
from omni.http.core.bodies import Fields
from omni.http.core.choices import same_weights
from omni.http.core.errors import current_request, new_id
from omni.http.core.pacing import pause
from omni.http.core.routing import ModelBody
from omni.http.core.service import Service, stages_with

MAX_INPUTS = 2048
_MAX_SALT_CHARS = 4096  # it is sent again with every input

Name = Annotated[str, msgspec.Meta(max_length=256)]


class PooledBody(ModelBody, kw_only=True):
    """Each field is the client option of the same name."""

    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    prompt_name: Name | None = None
    lora: Name | None = None
    priority: int | None = None
    cache_salt: Annotated[str, msgspec.Meta(max_length=_MAX_SALT_CHARS)] | None = None

    def options(self, service: Service) -> Fields:
        own = {name: getattr(self, name) for name in PooledBody.__struct_fields__ if name != "model"}
        return own | {"stages": stages_with("generate", service.info)[:1] or None}


class Pooled(NamedTuple):
    rows: list[np.ndarray]
    head: Fields  # of the reply, with its usage


def check_count(name: str, count: int) -> None:
    if count > MAX_INPUTS:
        raise RequestError(f"{name} has {count} items, and the limit is {MAX_INPUTS}: split it")


async def pool(
    service: Service, kind: str, items: Sequence[Fields], options: Fields, row_of: Callable[[Result], np.ndarray]
) -> Pooled:
    """`kind` begins the reply's id. Each item has a `prompt`, and may have options of its own."""
    reply_id = current_request.get().request_id = new_id(kind)

    async def named() -> AsyncIterator[dict[str, Any]]:
        for index, item in enumerate(items):
            yield item | {"request_id": reply_id if len(items) == 1 else f"{reply_id}-{index}"}
            await pause()

    rows, num_tokens, weights_id = [], 0, None
    async with aclosing(cast(AsyncGenerator[Result, None], service.client.map(named(), **options))) as results:
        async for result in results:
            check_not_filtered([result])
            weights_id = same_weights(weights_id, result)
            if len(result.positions) != 1 or len(result.hidden) != 1:
                raise RequestError(
                    "this pipeline's stages choose what is captured, so it gives no embeddings or scores"
                )
            rows.append(row_of(result))
            num_tokens += len(result.encoder_token_ids or result.prompt_token_ids or ())
            await pause()
    head = {
        "id": reply_id,
        "object": "list",
        "created": int(time.time()),
        "model": options["lora"] or service.info.model,
    }
    usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
    return Pooled(rows, head | {"system_fingerprint": weights_id, "usage": usage})
