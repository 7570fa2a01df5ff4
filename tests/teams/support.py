"""A file of keys that tests rewrite, and a server with its gateway that follows it."""

from contextlib import contextmanager

import yaml

from omni import Client, OmniError
from tests.http.support import Http, gateway_for
from tests.servers import wait_until

OWN_KEY = "secret-of-the-server"


def key_of(name):
    return f"secret-of-{name}"


class Keys:
    """`boss` is an admin, and `alice` and `bob` are not."""

    def __init__(self, folder, **others):
        self.path = folder / "keys.yaml"
        self.entries = {"boss": {"admin": True}, "alice": {}, "bob": {}, **others}
        self.settings = {"api_keys": str(self.path), "api_key": OWN_KEY}
        self.save()

    def save(self):
        entries = [{"name": name, "key": key_of(name), **fields} for name, fields in self.entries.items()]
        self.path.write_text(yaml.safe_dump(entries))


class Team:
    def __init__(self, keys, own, url=None):
        self.keys, self.own, self.url = keys, own, url

    def client(self, name):
        return Client(self.own.address, api_key=key_of(name))

    def http(self, name):
        return Http(self.url, key_of(name))

    def admits(self, name):
        """Over ZMQ, and over HTTP."""
        try:
            self.client(name).close()
        except OmniError:
            return False, self.http(name).send("/v1/models")[0] == 200
        return True, self.http(name).send("/v1/models")[0] == 200

    def add(self, name, **fields):
        self.keys.entries[name] = fields
        self.keys.save()
        wait_until(lambda: self.admits(name) == (True, True))

    def revoke(self, name):
        del self.keys.entries[name]
        self.keys.save()


@contextmanager
def team_of(keys, server, **http_settings):
    with server as own, gateway_for(own, **keys.settings, **http_settings) as http:
        yield Team(keys, own, http.url)
