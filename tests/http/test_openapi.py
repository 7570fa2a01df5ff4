import asyncio
import json
import re
import sys
from unittest import mock

import jsonschema
import msgspec
import pytest
from fastapi import APIRouter, Request
from fastapi.routing import APIRoute

from omni.http.app import create_app
from omni.http.fields import parse
from omni.http.openapi import document
from omni.http.route_list import ROUTES
from omni.testing import FakeServer
from tests.http.support import CHAT, Http

TOOL = {"type": "function", "function": {"name": "f"}}
ARRAY = {"dtype": "float32", "shape": [1], "data": "AAAAAA=="}
CALLED = {"role": "assistant", "tool_calls": [TOOL | {"id": "1"}]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "a"}


def user(part):
    return {"role": "user", "content": [part]}


class ParsedError(Exception):
    """Ends a route where it reads its body."""


def modules():
    return [module for name, module in sys.modules.items() if name.startswith("omni.http.")]


def endpoints():
    routers = [module.router for module in modules() if isinstance(getattr(module, "router", None), APIRouter)]
    return {
        f"{method} {route.path_format}": route.endpoint
        for route in (route for router in routers for route in router.routes)
        for method in (route.methods if isinstance(route, APIRoute) else ["GET"])
    }


def body_schema(path):
    [content] = document()["paths"][path]["post"]["requestBody"]["content"].values()
    return content["schema"]


def test_every_route_is_listed_and_no_other():
    served = create_app(mock.Mock()).openapi()["paths"]
    names = {f"{method.upper()} {path}" for path, methods in served.items() for method in methods}
    assert names | {name for name, route in ROUTES.items() if route.is_socket} == set(ROUTES) == set(endpoints())
    assert all(bool(route.forms) == name.startswith("POST") for name, route in ROUTES.items())


@pytest.mark.parametrize("name", [name for name, route in ROUTES.items() if route.forms])
def test_a_schema_has_the_struct_and_the_fields_that_its_route_reads(name, monkeypatch):
    def spy(fields, kind, switched_off=None, read_elsewhere=()):
        raise ParsedError(kind, read_elsewhere)

    for module in modules():
        if getattr(module, "parse", None) is parse:
            monkeypatch.setattr(module, "parse", spy)
    monkeypatch.setattr("omni.http.audio._stage_for", mock.Mock())
    route, schema = ROUTES[name], body_schema(name.split()[1])
    for form, body in zip(route.forms, schema.get("oneOf", [schema]), strict=True):
        app = mock.Mock()
        app.state.service.with_adapter = mock.AsyncMock(side_effect=lambda fields: fields)
        data, media_type = json.dumps(dict.fromkeys(body["required"], "a")).encode(), b"application/json"
        if route.is_upload:
            data = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\na\r\n--b--\r\n'
            media_type = b"multipart/form-data; boundary=b"
        scope = {"type": "http", "app": app, "headers": [(b"content-type", media_type)]}
        request = Request(scope, mock.AsyncMock(return_value={"type": "http.request", "body": data}))
        with pytest.raises(ParsedError) as caught:
            asyncio.run(endpoints()[name](request))
        kind, read_elsewhere = caught.value.args
        others = ["model"] * app.state.service.with_adapter.called + ["file"] * route.is_upload
        assert kind is form[0]
        listed = {field.removesuffix("[]") for field in body["properties"]}
        assert listed == {*kind.__struct_fields__, *read_elsewhere, *others}
        assert set(body["required"]) - {"file"} == {each.name for each in msgspec.structs.fields(kind) if each.required}


@pytest.mark.parametrize(
    ("path", "body", "is_valid"),
    [
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 1, "tools": [TOOL], "tool_choice": "none"}, True),
        ("/v1/chat/completions", {"messages": CHAT, "tools": [{"type": "function"}]}, False),
        ("/v1/chat/completions", {"messages": CHAT, "tool_choice": "always"}, False),
        ("/v1/chat/completions", {"messages": CHAT, "response_format": {"type": "xml"}}, False),
        ("/v1/chat/completions", {}, False),
        ("/v1/chat/completions", {"messages": [user({"type": "text", "text": "a"})], "max_tokens": 1}, True),
        ("/v1/chat/completions", {"messages": [user({"type": "image", "image": "a.png"})]}, False),
        ("/v1/chat/completions", {"messages": [user({"type": "text"})]}, False),
        ("/v1/chat/completions", {"messages": [{"content": "a"}]}, False),
        ("/v1/chat/completions", {"messages": [*CHAT, CALLED, RESULT], "max_tokens": 1}, True),
        ("/v1/chat/completions", {"messages": [*CHAT, CALLED | {"tool_calls": [{"function": {}}]}]}, False),
        ("/v1/responses", {"input": [user({"type": "input_text", "text": "a"})], "max_output_tokens": 1}, True),
        ("/v1/responses", {"input": [user({"type": "text", "text": "a"})]}, False),
        ("/v1/responses", {"input": [{"role": "tool", "content": "a"}]}, False),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}, False),
        ("/v1/completions", {"prompt": "a", "capture": {"layers": [1, "final"]}, "logit_bias": {"5": 1}}, True),
        ("/v1/completions", {"prompt": "a", "capture": {"layer": 1}}, False),
        ("/v1/completions", {"prompt": "a", "steer": [{"layer": 1, "vector": "up"}]}, False),
        ("/v1/completions", {"prompt": "a", "guided_choice": "yes"}, False),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1}, True),
        ("/v1/responses", {"input": "a", "max_output_tokens": 0}, False),
        ("/tokenize", {"content": "a"}, True),
        ("/tokenize", {"content": "a", "prompt": "a"}, False),
    ],
)
def test_the_schema_and_the_server_agree_on_a_body(fake_http, path, body, is_valid):
    validator = jsonschema.Draft202012Validator(body_schema(path) | {"components": document()["components"]})
    assert validator.is_valid(body) == is_valid
    assert fake_http.send(path, body)[0] == (200 if is_valid else 400)


def test_an_array_may_take_each_of_its_forms():
    validator = jsonschema.Draft202012Validator(
        body_schema("/v1/completions") | {"components": document()["components"]}
    )
    values = (ARRAY, [1.5], [[1.5]], ["a"], {"dtype": "float32"})
    assert [validator.is_valid({"prompt_embeds": value}) for value in values] == [True] * 3 + [False] * 2


def test_the_document_and_its_page_are_whole_and_need_no_key():
    with FakeServer(api_key="secret") as server:
        text, page = Http(server.url).respond("/openapi.json").text, Http(server.url).respond("/docs")
    assert json.loads(text) == json.loads(json.dumps(document()))
    names = set(document()["components"]["schemas"])
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', text)) == names
    assert set(re.findall(r'href="#([^"]+)"', page.text)) == set(re.findall(r'id="([^"]+)"', page.text)) == names
    headings = re.findall(r"<small>(\w+)</small> (\S+)</h3>", page.text)
    assert {f"{verb.replace('WebSocket', 'GET')} {path}" for verb, path in headings} == set(ROUTES)
    assert "<script" not in page.text and "default-src 'none'" in page.headers["content-security-policy"]
