"""Plain HTTP, for what the `openai` package hides: statuses, raw events and hanging up."""

import base64
import json
from contextlib import closing, contextmanager
from functools import cached_property
from http.client import HTTPConnection

import numpy as np
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from omni.config import ServerConfig
from omni.http.core.replies import JsonText
from omni.http.gateway import Gateway

CHAT = [{"role": "user", "content": "Hello"}]


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def encoded(content):
    text = JsonText()
    text.encode(content)
    data = b"".join(text.pieces())
    assert len(data) == text.size
    return data


def array_in(fields):
    return np.frombuffer(base64.b64decode(fields["data"]), fields["dtype"]).reshape(fields["shape"])


def arrays_in(content, name):
    """Each layer's rows under this name, joined over every `hidden_states` of a reply or of its events."""
    pieces = {}

    def note(fields):
        for layer, array in fields.get("hidden_states", {}).get(name, {}).items():
            pieces.setdefault(layer, []).append(array_in(array))
        return fields

    json.loads(json.dumps(content), object_hook=note)
    return {layer: np.concatenate(arrays) for layer, arrays in pieces.items()}


def array_object(array):
    return {"dtype": array.dtype.name, "shape": array.shape, "data": base64.b64encode(array.tobytes()).decode()}


def events_in(text):
    *events, rest = text.split("\n\n")
    assert rest == "" and all(event.startswith("data: ") for event in events)
    return [event[6:] if event == "data: [DONE]" else strict_json(event[6:]) for event in events]


class Http:
    def __init__(self, url, key="none"):
        self.url = url
        self.headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        self._key = key

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._key, max_retries=0)

    @contextmanager
    def begin(self, path, body=None, headers=None, method=None):
        """Sends the request, and hangs up on leaving."""
        with closing(HTTPConnection(self.url.removeprefix("http://"), timeout=60)) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request(
                method or ("GET" if body is None else "POST"), path, data, self.headers | (headers or {})
            )
            yield connection

    def respond(self, path, body=None, headers=None, method=None):
        """The response, with its `text`."""
        with self.begin(path, body, headers, method) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def send(self, path, body=None):
        response = self.respond(path, body)
        return response.status, response.text

    def post(self, path, **body):
        status, text = self.send(path, body)
        assert status == 200, text
        return events_in(text) if body.get("stream") else strict_json(text)

    def refusal(self, path, body, status=400):
        actual, text = self.send(path, body)
        assert actual == status, text
        error = strict_json(text)["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return error["message"]

    def metrics(self):
        families = text_string_to_metric_families(self.send("/metrics")[1])
        return {sample.name: sample.value for family in families for sample in family.samples if not sample.labels}


def http_of(process):
    """For a launched server."""
    (gateway,) = (child for child in process.children if "omni.http" in child.cmdline())
    (port,) = (each.laddr.port for each in gateway.net_connections("tcp") if each.status == psutil.CONN_LISTEN)
    return Http(f"http://127.0.0.1:{port}")


@contextmanager
def gateway_for(engine, **settings):
    with Gateway(ServerConfig(port=0, **settings)) as gateway:
        gateway.connect(engine.address, engine.info())
        http = Http(gateway.url)
        http.process = psutil.Process(gateway._child.pid)
        yield http
