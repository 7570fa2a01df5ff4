"""Routes, and the structs that they read their bodies into. `/docs` describes both from what is declared here."""

import difflib
import inspect
import reprlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any, ClassVar, Self, get_args

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from omni.errors import RequestError
from omni.http.core.bodies import Fields, decode_object, read_struct
from omni.http.core.service import Service

Handler = Callable[..., Awaitable[Response]]

# Hints for billing, routing and caching. So is `model`, on a route that runs no adapter.
_WITHOUT_EFFECT = (
    *("model", "user", "safety_identifier", "service_tier", "store", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "id_slot"),
)


class Body(msgspec.Struct, kw_only=True):
    """A request's fields, read strictly: each is honoured, can't change the result, or is refused by name."""

    media_type: ClassVar[str] = "application/json"
    parts: ClassVar[tuple[type[msgspec.Struct], ...]] = ()  # for the fields that shared code reads with `read_struct`
    switched_off: ClassVar[Fields] = {}  # features of other servers, each with the value that turns it off

    @classmethod
    async def read_fields(cls, service: Service, request: Request) -> Fields:
        return await decode_object(request.stream(), "the body")

    @classmethod
    def field_names(cls) -> list[str]:
        return [name for struct in (*cls.parts, cls) for name in struct.__struct_fields__]

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        known = cls.field_names()
        for name, value in fields.items():
            if value is None or name in known or name in _WITHOUT_EFFECT:
                continue
            if name not in cls.switched_off:
                close = difflib.get_close_matches(name[:100], known, n=1, cutoff=0.8)
                hint = f"did you mean {close[0]!r}?" if close else "leave it out"
                raise RequestError(f"the field {reprlib.repr(name)} is not supported on this route: {hint}")
            if value != cls.switched_off[name]:
                off = msgspec.json.encode(cls.switched_off[name]).decode()
                raise RequestError(f"{name} is not supported: leave it out, or set it to {off}")
        return read_struct(fields, cls)


class ModelBody(Body, kw_only=True):
    """The body of a route whose `model` may name an adapter."""

    # A server with no adapters never reads it, so it refuses no value.
    model: Annotated[Any, msgspec.Meta(extra_json_schema={"type": "string"})] = None

    @classmethod
    async def read_fields(cls, service: Service, request: Request) -> Fields:
        return await service.with_adapter(await super().read_fields(service, request))


class Endpoint(Route):
    """Gives a handler what its parameters name: `service`, `request`, a part of the path, `body` or its `fields`.

    The type of `body` is the struct to read. In a union, each struct's first field tells it from the others.
    """

    def __init__(self, method: str, path: str, handler: Handler) -> None:
        super().__init__(path, self._serve, methods=[method])  # a GET route answers HEAD too, as probes expect
        self.method = method
        self.handler = handler
        self._parameters = inspect.signature(handler).parameters
        body = self._parameters.get("body")
        self.bodies: tuple[type[Body], ...] = () if body is None else get_args(body.annotation) or (body.annotation,)

    async def _serve(self, request: Request) -> Response:
        service = request.app.state.service
        offered = {"service": service, "request": request, **request.path_params}
        if self.bodies:
            fields = await self.bodies[0].read_fields(service, request)
            offered |= {"fields": fields, "body": self._kind_of(fields).parse(fields)}
        return await self.handler(**{name: offered[name] for name in self._parameters})

    def _kind_of(self, fields: Fields) -> type[Body]:
        if len(self.bodies) == 1:
            return self.bodies[0]
        kinds = {kind.field_names()[0]: kind for kind in self.bodies}
        if len(given := [name for name in kinds if fields.get(name) is not None]) != 1:
            *others, last = kinds
            raise RequestError(f"give exactly one of {', '.join(others)} and {last}: this request has {given}")
        return kinds[given[0]]


class Router(list[Endpoint]):
    """One module's routes. A handler's docstring is its summary on `/docs`."""

    def route(self, method: str, path: str) -> Callable[[Handler], None]:
        return lambda handler: self.append(Endpoint(method, path, handler))
