"""`/v1/embeddings`."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from starlette.responses import Response

from omni.client.async_client import AsyncClient
from omni.client.chunks import Result
from omni.client.derived import embedding_layer, embedding_options, embeddings_from, unit_length
from omni.errors import PromptTooLongError, RequestError, reraising
from omni.http.core.bodies import prompts_in
from omni.http.core.pooled import Name, PooledBody, check_count, pool
from omni.http.core.replies import Json, json_list
from omni.http.core.routing import Router
from omni.http.core.service import Service
from scheduling.capture import FINAL

router = Router()

_OTHER_TOKENIZER = (
    "The input may be another tokenizer's ids: langchain's OpenAIEmbeddings sends tiktoken's, "
    "unless you pass check_embedding_ctx_length=False"
)
_WAYS_OUT = f"{_OTHER_TOKENIZER}. To embed this model's own ids as they are, set add_special_tokens to false"
_OPENAI_MODELS = "text-embedding-"


class EmbeddingRequest(PooledBody, kw_only=True):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    layer: int | Name = FINAL


@router.route("POST", "/v1/embeddings")
async def create_embeddings(service: Service, body: EmbeddingRequest) -> Response:
    """A vector for each input, from any layer."""
    info, prompts = service.info, prompts_in(body.input, "input")
    check_count("input", len(prompts))
    with reraising(ValueError, RequestError):
        width = info.site(embedding_layer(info, body.layer)).width
    if body.dimensions is not None and not 1 <= body.dimensions <= width:
        raise RequestError(f"dimensions is {body.dimensions}: this model's embeddings allow 1 to {width}")
    id_lists = [prompt for prompt in prompts if isinstance(prompt, list)]
    are_in_range = all(max(token_ids) < info.vocab_size for token_ids in id_lists)
    are_short = body.truncate_prompt_tokens is not None or all(len(each) <= info.max_model_len for each in id_lists)
    if are_in_range and are_short and body.add_special_tokens is not False:  # else the server has the plainer refusal
        await _check_own_ids(service.client, prompts, "" if body.model in (info.model, body.lora) else str(body.model))

    def row_of(result: Result) -> np.ndarray:
        row = embeddings_from(info, [result])
        return (row if body.dimensions is None else unit_length(row[:, : body.dimensions]))[0]

    options = embedding_options(info, body.layer, body.options(service))
    try:
        rows, head = await pool(service, "embd", [{"prompt": prompt} for prompt in prompts], options, row_of)
    except RequestError as error:
        if id_lists and (isinstance(error, PromptTooLongError) or not are_in_range):
            error.args = (f"{error}. {_OTHER_TOKENIZER}",)
        raise
    vectors = (row.astype("<f4").tobytes() if body.encoding_format == "base64" else row.tolist() for row in rows)
    data = await json_list({"object": "embedding", "index": at, "embedding": each} for at, each in enumerate(vectors))
    return Json(head | {"data": data})


async def _check_own_ids(client: AsyncClient, prompts: Sequence[str | list[int]], unknown_model: str) -> None:
    """Refuses another tokenizer's ids, which spell some other text here. Clients made for OpenAI send tiktoken's.

    `unknown_model` is the request's `model`, if that is none of this server's names.
    """
    id_lists = {index: prompt for index, prompt in enumerate(prompts) if isinstance(prompt, list)}
    if not id_lists:
        return
    try:
        bare = await client.tokenize("a", add_special_tokens=False)
    except RequestError as error:
        if error.retryable:
            raise
        return  # a checkpoint with no tokenizer takes nothing but ids
    added = [token_id for token_id in await client.tokenize("a") if token_id not in bare]
    for index, token_ids in id_lists.items():
        if len(added) > 1 and (token_ids[0], token_ids[-1]) == (added[0], added[-1]):
            continue  # no accident, and such a tokenizer's ids may not give their text back
        if unknown_model.startswith(_OPENAI_MODELS):  # a few of tiktoken's ids often pass the test below
            raise RequestError(f"input[{index}] has ids for OpenAI's model {unknown_model!r:.200}. {_WAYS_OUT}")
        if not await _could_be_made(client, token_ids, added):
            raise RequestError(f"input[{index}] has ids that this model's tokenizer makes of no text. {_WAYS_OUT}")


async def _could_be_made(client: AsyncClient, token_ids: list[int], added: list[int]) -> bool:
    """`added` has the special tokens that the tokenizer puts around every text."""
    if added and set(added).isdisjoint((token_ids[0], token_ids[-1])):
        return False
    for adds_special_tokens in (False, True):  # a chat's template writes its own
        text = await client.detokenize(token_ids, skip_special_tokens=adds_special_tokens)
        if await client.tokenize(text, add_special_tokens=adds_special_tokens) == token_ids:
            return True
    return False
