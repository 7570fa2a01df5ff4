"""Whom a message is for, and what they may do."""

import glob
from collections.abc import Collection
from contextvars import ContextVar
from fnmatch import fnmatchcase
from typing import Annotated

import msgspec
from msgspec import Meta

from omni.config import Count
from omni.errors import ForbiddenError
from scheduling.tenants import Tenant

Priority = Annotated[int, Meta(ge=-(2**31), lt=2**31)]


class Rights(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An entry of --api-keys, less its secret."""

    name: Annotated[str, Meta(max_length=64)] = ""
    admin: bool = False
    deny: tuple[str, ...] = ()
    may_use: tuple[str, ...] | None = None  # patterns for the names of loaded things. By default, those of the launch
    weight: Annotated[float, Meta(ge=1e-3, le=1e6)] = 1.0
    max_running: Count | None = None
    tokens_per_minute: Count | None = None


class Caller(Rights, frozen=True, kw_only=True):
    """The gateway and stages serve many callers over one connection, so each of their messages names one."""

    client: Annotated[str, Meta(max_length=64)] = ""  # tells apart callers that have the same `name`
    may_use_too: tuple[tuple[str, ...] | None, ...] = ()  # a name must also fit these, of those that it acts for
    priority: Priority = 0  # of the pipeline's request that a stage is working on
    is_logged: bool = False  # by the gateway, so that the access log has each request once

    @property
    def tenant(self) -> Tenant:
        return Tenant(f"key {self.name}" if self.name else f"client {self.client}", self.weight)

    @property
    def cache_scope(self) -> str:
        """Callers share what is cached only if this is the same. It is empty if keys have no names."""
        return repr((self.name, self.client)) if self.name else ""

    @property
    def has_limits(self) -> bool:
        return bool(self.max_running or self.tokens_per_minute)

    def acting_for(self, other: "Caller") -> "Caller":
        """For a message that names `other`. A named key stays itself, so it can only give rights up."""
        if other == ANYONE:
            return self
        if not self.name:
            return other
        acting = msgspec.structs.replace(self, client=other.name, priority=other.priority)
        if other.admin:
            return acting
        rules = other.may_use, *other.may_use_too
        return msgspec.structs.replace(
            acting, admin=False, may_use=("*",) if self.admin else self.may_use, may_use_too=rules
        )

    def also_using(self, names: Collection[str]) -> "Caller":
        """Those that a stage's config names, and so every request uses."""
        if self.may_use is None or not names:
            return self
        return msgspec.structs.replace(self, may_use=(*self.may_use, *map(glob.escape, names)))

    def past_the_edge(self, priority: int = 0) -> "Caller":
        """For a pipeline's stages. Its server has seen to denials and limits, and a stage's own work is under none."""
        unlimited = {"deny": (), "max_running": None, "tokens_per_minute": None}
        return msgspec.structs.replace(self, priority=priority, is_logged=False, **unlimited)

    def sees(self, name: str, loaded_at_launch: Collection[str]) -> bool:
        """An adapter, an autoencoder or a program."""
        return self.admin or all(
            name in loaded_at_launch if patterns is None else any(fnmatchcase(name, each) for each in patterns)
            for patterns in (self.may_use, *self.may_use_too)
        )

    def sees_requests_of(self, other: "Caller") -> bool:
        return self.admin or (self.name == other.name and self.client in ("", other.client))

    def check_admin(self, deed: str) -> None:
        if not self.admin:
            raise ForbiddenError(f"only a key with `admin: true` may {deed}, and the key {self.name!r} is not one")


ANYONE = Caller(admin=True)  # where keys have no names, whoever gets in may do all that the server allows

# A client's messages are for this caller. The gateway and stages set it for each request that they serve.
current_caller: ContextVar[Caller] = ContextVar("current_caller", default=ANYONE)
