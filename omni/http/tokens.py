"""`/tokenize` and `/detokenize`, for the clients of both vLLM and llama.cpp."""

from typing import Any

from starlette.responses import Response

from omni.http.core.bodies import Fields
from omni.http.core.replies import Json, json_list
from omni.http.core.routing import Body, Router
from omni.http.core.service import Service
from omni.http.openai.chat_input import ChatFields, chat_from

router = Router()


class TokenizeText(Body):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Body):
    parts = (ChatFields,)

    add_special_tokens: bool = False
    return_token_strs: bool = False


class TokenizeContent(Body):
    switched_off = {"parse_special": True}

    content: str
    add_special: bool = False
    with_pieces: bool = False


class DetokenizeRequest(Body):
    tokens: list[int]


@router.route("POST", "/tokenize")
async def tokenize(service: Service, body: TokenizeText | TokenizeChat | TokenizeContent, fields: Fields) -> Response:
    """The token ids of a `prompt`, of `messages`, or of llama.cpp's `content`."""
    client = service.client
    if isinstance(body, TokenizeText):
        token_ids = await client.tokenize(body.prompt, add_special_tokens=body.add_special_tokens)
    elif isinstance(body, TokenizeChat):
        options = (chat := chat_from(service, fields)).options(service)
        token_ids = await client.tokenize(chat.messages, add_special_tokens=body.add_special_tokens, **options)
    else:
        token_ids = await client.tokenize(body.content, add_special_tokens=body.add_special)
    reply: dict[str, Any] = {"tokens": token_ids, "count": len(token_ids), "max_model_len": service.info.max_model_len}
    if isinstance(body, TokenizeContent):
        if body.with_pieces:
            spelling = await service.spell(token_ids)
            reply["tokens"] = await json_list({"id": each, "piece": _piece(spelling[each])} for each in token_ids)
    elif body.return_token_strs:
        spelling = await service.spell(token_ids)
        reply["token_strs"] = await json_list(spelling[each].decode(errors="replace") for each in token_ids)
    return Json(reply)


@router.route("POST", "/detokenize")
async def detokenize(service: Service, body: DetokenizeRequest) -> Response:
    """The text of token ids."""
    text = await service.client.detokenize(body.tokens)
    return Json({"prompt": text, "content": text})


def _piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)
