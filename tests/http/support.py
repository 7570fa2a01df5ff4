"""Plain HTTP, for what the `openai` package hides: statuses, raw events and hanging up."""

import base64
import json
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families

from omni.config import ServerConfig
from omni.http.gateway import Gateway

CHAT = [{"role": "user", "content": "Hello"}]


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def array_in(fields):
    return np.frombuffer(base64.b64decode(fields["data"]), fields["dtype"]).reshape(fields["shape"])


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
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)

    @contextmanager
    def begin(self, path, body=None):
        """Sends the request, and hangs up on leaving."""
        with closing(HTTPConnection(self.url.removeprefix("http://"), timeout=60)) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, self.headers)
            yield connection

    def send(self, path, body=None):
        with self.begin(path, body) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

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


@contextmanager
def gateway_for(engine, **settings):
    with Gateway(ServerConfig(port=0, **settings)) as gateway:
        gateway.connect(engine.address, engine.info())
        yield Http(gateway.url)
