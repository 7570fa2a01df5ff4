"""vLLM's routes for the models that judge: `/classify`, `/v1/score` and `/v1/rerank`."""

from typing import Annotated, Any

import msgspec
import numpy as np
from starlette.responses import Response

from omni.client.derived import classifying_options, embedding_options, embeddings_from, scores_from, unit_length
from omni.errors import RequestError
from omni.http.core.bodies import Fields, prompts_in
from omni.http.core.errors import current_request
from omni.http.core.pooled import Name, Pooled, PooledBody, check_count, pool
from omni.http.core.replies import Json, json_list
from omni.http.core.routing import Router
from omni.http.core.service import Service
from scheduling.capture import FINAL

router = Router()

Texts = str | Annotated[list[str], msgspec.Meta(min_length=1)]

_SIDES = {"queries": ("documents", "items"), "text_1": ("text_2",), "data_1": ("data_2",)}  # vLLM takes each


class _Judging(PooledBody, kw_only=True):
    switched_off = {
        "max_tokens_per_query": 0,
        "max_tokens_per_doc": 0,
        "truncation_side": "right",
        "padding": "do_not_pad",
    }

    use_activation: bool = True
    request_id: Annotated[Name, msgspec.Meta(pattern="^[ -~]*$")] = ""  # as the header X-Request-Id

    def __post_init__(self) -> None:
        log = current_request.get()
        log.given_id = log.given_id or self.request_id


class ClassifyRequest(_Judging, kw_only=True):
    input: str | list[Any] | None = None
    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class ScoreRequest(_Judging, kw_only=True):
    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None

    def sides(self) -> tuple[list[str], list[str]]:
        names = [
            name for first, seconds in _SIDES.items() for name in (first, *seconds) if getattr(self, name) is not None
        ]
        if len(names) != 2 or names[1] not in _SIDES.get(names[0], ()):
            raise RequestError(f"give queries and documents, or text_1 and text_2: this request has {names}")
        return _listed(getattr(self, names[0])), _listed(getattr(self, names[1]))


class Document(msgspec.Struct, forbid_unknown_fields=True):
    text: str


class RerankRequest(_Judging, kw_only=True):
    query: str
    documents: str | Annotated[list[str | Document], msgspec.Meta(min_length=1)]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0  # 0 means all
    return_documents: bool = True


@router.route("POST", "/classify")
async def classify(service: Service, body: ClassifyRequest) -> Response:
    """A classifier's or a reward model's scores, for each text or for one chat."""
    if (body.input is None) == (body.messages is None):
        raise RequestError("give exactly one of input and messages")
    prompts: list[Any] = [body.messages] if body.input is None else prompts_in(body.input, "input")
    check_count("input", len(prompts))
    chat = {
        "add_generation_prompt": body.add_generation_prompt
        if body.messages is None
        else bool(body.add_generation_prompt),
        "continue_final_message": body.continue_final_message,
        "chat_template_kwargs": body.chat_template_kwargs,
    }
    rows, head = await _classified(service, "classify", [{"prompt": prompt} | chat for prompt in prompts], body)
    labels = service.info.pooled_head.labels if service.info.pooled_head else []
    data = await json_list(
        {"index": at, "label": labels[row.argmax()], "probs": row.tolist(), "num_classes": len(row)}
        for at, row in enumerate(rows)
    )
    return Json(head | {"data": data})


async def score(service: Service, body: ScoreRequest) -> Response:
    """How well each document answers its query, or the one query: by a cross-encoder, or by embeddings' cosine."""
    scores, head = await _scored(service, "score", *body.sides(), body)
    return Json(head | {"data": [{"index": at, "object": "score", "score": each} for at, each in enumerate(scores)]})


async def rerank(service: Service, body: RerankRequest) -> Response:
    """The documents, from the one that answers the query best."""
    texts = [each if isinstance(each, str) else each.text for each in _listed(body.documents)]
    scores, head = await _scored(service, "rerank", [body.query], texts, body)
    order = sorted(range(len(texts)), key=lambda at: -scores[at])[: body.top_n or None]
    results = await json_list(
        {"index": at, "relevance_score": scores[at]}
        | ({"document": {"text": texts[at]}} if body.return_documents else {})
        for at in order
    )
    return Json({name: head[name] for name in ("id", "model", "system_fingerprint", "usage")} | {"results": results})


for _path in "/v1/score", "/score":
    router.route("POST", _path)(score)
for _path in "/v1/rerank", "/v2/rerank", "/rerank":
    router.route("POST", _path)(rerank)


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str) else given


async def _classified(service: Service, kind: str, items: list[Fields], body: _Judging) -> Pooled:
    info, options = service.info, classifying_options(service.info, body.options(service))
    return await pool(service, kind, items, options, lambda result: scores_from(info, [result], body.use_activation)[0])


async def _scored(
    service: Service, kind: str, queries: list[str], documents: list[str], body: _Judging
) -> tuple[list[float], Fields]:
    if len(queries) not in (1, len(documents)):
        raise RequestError(
            f"there are {len(queries)} queries for {len(documents)} documents: give one, or one for each"
        )
    check_count("documents", len(documents))
    info = service.info
    if labels := info.pooled_head and info.pooled_head.labels:
        if len(labels) != 1:
            raise RequestError(
                f"a score needs a model with one label, and {info.model} has {len(labels)}: use /classify"
            )
        pairs = [{"prompt": queries[at % len(queries)], "text_pair": text} for at, text in enumerate(documents)]
        rows, head = await _classified(service, kind, pairs, body)
        return [row.item() for row in rows], head
    items: list[Fields] = []
    for texts, role in (queries, "query"), (documents, "document"):
        own = role if role in info.prompts.texts else ""
        prompt_name = own if body.prompt_name is None else body.prompt_name
        items += [{"prompt": text, "prompt_name": prompt_name} for text in texts]
    options = embedding_options(info, FINAL, body.options(service))
    rows, head = await pool(service, kind, items, options, lambda result: embeddings_from(info, [result])[0])
    directions = unit_length(np.array(rows))
    return (directions[: len(queries)] * directions[len(queries) :]).sum(axis=1).tolist(), head
