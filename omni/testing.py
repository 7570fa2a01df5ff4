"""A whole server with no weights, for other programs' tests."""

import contextlib
import http.client
from collections import Counter
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families

from omni.client.engine import Engine
from omni.config import HTTP_SETTINGS, ServerConfig, server_key
from omni.http.gateway import Gateway


class FakeServer:
    """A whole server with a fake model, for your own tests. It needs no weights, and takes `omni serve`'s settings.

    It runs inside a `with` block, on free ports: HTTP at `url`, and ZMQ at `address`.
    """

    def __init__(self, max_model_len: int = 4096, **settings: Any) -> None:
        defaults = {"model": "fake", "zmq": "tcp://127.0.0.1:*", "port": 0, "log_interval_s": 0, "api_key": ""}
        self._settings: dict[str, Any] = defaults | settings | {"backend": "fake", "max_model_len": max_model_len}
        self._settings["api_key"] = server_key(self._settings)
        self._config = ServerConfig.from_options(self._settings)
        self._final_calls: Counter[str] | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as resources:
            gateway = resources.enter_context(Gateway(self._config))
            settings = {name: value for name, value in self._settings.items() if name not in HTTP_SETTINGS}
            engine = resources.enter_context(Engine(**settings))
            gateway.connect(engine.address, engine.info())
            self.address, self.url = engine.address, gateway.url
            self._resources = resources.pop_all()
        self._final_calls = None
        return self

    def __exit__(self, *_: object) -> None:
        with self._resources:
            self._final_calls = self.calls

    @property
    def calls(self) -> Counter[str]:
        """How many HTTP requests each route has answered, such as `calls["/v1/completions"]`. Refusals count."""
        if self._final_calls is not None:
            return self._final_calls
        with contextlib.closing(http.client.HTTPConnection(self.url.removeprefix("http://"))) as connection:
            connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {self._config.api_key}"})
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        calls: Counter[str] = Counter()
        for sample in (sample for family in families for sample in family.samples):
            if sample.name == "omni_http_requests_total" and sample.labels["route"] != "/metrics":
                calls[sample.labels["route"]] += int(sample.value)
        return calls
