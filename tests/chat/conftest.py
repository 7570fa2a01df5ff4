from contextlib import ExitStack
from functools import cache

import pytest

from tests.chat_templates import Puppet, Template
from tests.http.support import gateway_for


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The puppet of a published template, with its `client` and its `http`."""

    @cache
    def served(name):
        puppet = Puppet(Template(name), tmp_path_factory.mktemp(name))
        puppet.client = servers.enter_context(puppet.serving(allow_watch=True))
        puppet.http = servers.enter_context(gateway_for(puppet.client))
        return puppet

    with ExitStack() as servers:
        yield served
