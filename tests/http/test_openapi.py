import json
import re
from unittest import mock

import jsonschema
import pytest

from omni.http.app import create_app
from omni.http.pages.openapi import document
from omni.testing import FakeServer
from tests.http.support import CHAT, Http, gateway_for
from tests.servers import ROOT

APP = create_app(mock.Mock())
DOCUMENT = document(APP)
TOOL = {"type": "function", "function": {"name": "f"}}
ARRAY = {"dtype": "float32", "shape": [1], "data": "AAAAAA=="}
CALLED = {"role": "assistant", "tool_calls": [TOOL | {"id": "1"}]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "a"}


def user(part):
    return {"role": "user", "content": [part]}


def body_schema(path):
    [content] = DOCUMENT["paths"][path]["post"]["requestBody"]["content"].values()
    return content["schema"]


def test_every_route_has_a_summary_and_every_post_a_body():
    operations = [(method, each) for methods in DOCUMENT["paths"].values() for method, each in methods.items()]
    assert len(operations) == len(APP.routes)
    assert all(each["summary"] and ("requestBody" in each) == (method == "post") for method, each in operations)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/completion"])
def test_the_server_knows_every_field_of_a_schema(fake_http, path):
    for name in body_schema(path)["properties"]:
        message = fake_http.refusal(path, {name: [], "unknown": 1})
        assert "the field 'unknown' is not supported" in message


@pytest.mark.parametrize(
    ("path", "body", "is_valid"),
    [
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 1, "tools": [TOOL], "tool_choice": "none"}, True),
        ("/v1/chat/completions", {"messages": CHAT, "tools": [{"type": "function"}]}, False),
        ("/v1/chat/completions", {"messages": CHAT, "tool_choice": "always"}, False),
        ("/v1/chat/completions", {"messages": CHAT, "response_format": {"type": "xml"}}, False),
        ("/v1/chat/completions", {}, False),
        ("/v1/chat/completions", {"messages": [user({"type": "text", "text": "a"})], "max_tokens": 1}, True),
        ("/v1/chat/completions", {"messages": [*CHAT, CALLED, RESULT], "max_tokens": 1}, True),
        ("/v1/responses", {"input": [user({"type": "input_text", "text": "a"})], "max_output_tokens": 1}, True),
        ("/v1/completions", {"prompt": "a", "capture": {"layers": [1, "final"]}, "logit_bias": {"5": 1}}, True),
        ("/v1/completions", {"prompt": "a", "capture": {"layer": 1}}, False),
        ("/v1/completions", {"prompt": "a", "capture": {"layers": 1, "positions": "last"}}, False),
        ("/v1/completions", {"prompt": "a", "steer": [{"layer": 1, "vector": "up"}]}, False),
        ("/v1/completions", {"prompt": "a", "guided_choice": "yes"}, False),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1}, True),
        ("/v1/responses", {"input": "a", "max_output_tokens": 0}, False),
        ("/tokenize", {"content": "a"}, True),
        ("/tokenize", {"content": "a", "prompt": "a"}, False),
    ],
)
def test_the_schema_and_the_server_agree_on_a_body(fake_http, path, body, is_valid):
    validator = jsonschema.Draft202012Validator(body_schema(path) | {"components": DOCUMENT["components"]})
    assert validator.is_valid(body) == is_valid
    assert fake_http.send(path, body)[0] == (200 if is_valid else 400)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [user({"type": "image", "image": "a.png"})]}),
        ("/v1/chat/completions", {"messages": [user({"type": "text"})]}),
        ("/v1/chat/completions", {"messages": [{"content": "a"}]}),
        ("/v1/chat/completions", {"messages": [*CHAT, CALLED | {"tool_calls": [{"function": {}}]}]}),
        ("/v1/responses", {"input": [user({"type": "text", "text": "a"})]}),
        ("/v1/responses", {"input": [{"role": "tool", "content": "a"}]}),
        ("/v1/responses", {"input": [{"type": "computer_call", "id": "a"}]}),
    ],
)
def test_the_server_judges_the_messages_and_items_that_the_schema_leaves_open(fake_http, path, body):
    assert fake_http.send(path, body)[0] == 400


def test_an_array_may_take_each_of_its_forms():
    validator = jsonschema.Draft202012Validator(body_schema("/v1/completions") | {"components": DOCUMENT["components"]})
    values = (ARRAY, [1.5], [[1.5]], ["a"], {"dtype": "float32"})
    assert [validator.is_valid({"prompt_embeds": value}) for value in values] == [True] * 3 + [False] * 2


def test_the_document_and_its_page_are_whole_and_need_no_key():
    with FakeServer(api_key="secret") as server:
        text, page = Http(server.url).respond("/openapi.json").text, Http(server.url).respond("/docs")
    assert json.loads(text) == json.loads(json.dumps(DOCUMENT))
    names = set(DOCUMENT["components"]["schemas"])
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', text)) == names
    assert set(re.findall(r'href="#([^"]+)"', page.text)) == set(re.findall(r'id="([^"]+)"', page.text)) == names
    headings = re.findall(r"<small>(\w+)</small> (\S+)</h3>", page.text)
    assert {f"{verb.replace('WebSocket', 'GET')} {path}" for verb, path in headings} == {
        f"{method.upper()} {path}" for path, methods in DOCUMENT["paths"].items() for method in methods
    }
    assert "<script" not in page.text and "default-src 'none'" in page.headers["content-security-policy"]


def assert_same_shape(example, reply):
    if isinstance(example, dict):
        assert example.keys() == reply.keys()
        for name in example:
            assert_same_shape(example[name], reply[name])
    elif isinstance(example, list) and example:
        assert_same_shape(example[0], reply[0])
    elif example != "...":
        assert type(example) is type(reply)


def test_each_example_has_the_shape_of_a_real_reply(smollm):
    examples = json.loads((ROOT / "omni/http/pages/examples.json").read_text())
    with gateway_for(smollm, api_key="") as http:
        for route, example in examples.items():
            method, path = route.split()
            assert DOCUMENT["paths"][path][method.lower()]["responses"]["200"]["content"]
            assert_same_shape(example["reply"], json.loads(http.respond(path, example.get("body")).text))
        refusal = DOCUMENT["paths"]["/health"]["get"]["responses"]["default"]["content"]["application/json"]
        assert_same_shape(refusal["example"], json.loads(http.respond("/tokenize", {}).text))


def test_only_the_pages_own_files_are_served(fake_http):
    assert fake_http.respond("/static/server.js").headers["content-type"].startswith("text/javascript")
    assert {fake_http.respond(f"/static/{name}").status for name in ("..", "..%2Fsite.py", "none.js")} == {404}
