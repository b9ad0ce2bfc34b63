"""Calls to a server's API that are not timed and do not repeat. httpx is imported only with this module."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

import httpx

from servedeck.backends.engines.base import Engine
from servedeck.backends.nodes.spec import NodeSpec
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.limits import MAX_RESPONSE_BYTES
from servedeck.backends.protocol.masking import mask_json
from servedeck.profiles.errors import ServedeckError, UnreachableError

Json = dict[str, Any]
TIMEOUT_S = 10


class AgentTransport(httpx.AsyncBaseTransport):
    """GET through the agent, which adds the key, masks the reply and reaches the node's loopback."""

    def __init__(self, call: Callable[..., Awaitable[Any]], target: Json) -> None:
        self.call, self.target = call, target

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        reply = await self.call("http", target=self.target, path=request.url.raw_path.decode(), timeout=TIMEOUT_S)
        return httpx.Response(reply["status"], content=reply["text"].encode(errors="replace"))


def through_agent(call: Callable[..., Awaitable[Any]], target: Json) -> httpx.AsyncClient:
    return httpx.AsyncClient(transport=AgentTransport(call, target), base_url="http://server", trust_env=False)


def direct(spec: NodeSpec) -> httpx.AsyncClient:
    headers = {"Authorization": f"Bearer {spec.api_key}"} if spec.api_key else {}
    return httpx.AsyncClient(base_url=spec.url, headers=headers, timeout=TIMEOUT_S, trust_env=False)


async def _get(client: httpx.AsyncClient, path: str) -> tuple[int, Any]:
    content = b""
    async with asyncio.timeout(2 * TIMEOUT_S), client.stream("GET", path) as response:
        async for part in response.aiter_bytes():
            content += part
            if len(content) > MAX_RESPONSE_BYTES:
                raise ValueError("the answer does not end")
    return response.status_code, json.loads(content) if response.status_code == 200 else None


async def read_info(client: httpx.AsyncClient, engine: Engine, key: str = "") -> Json:
    """A server's effective settings from the first route that it has; nothing where none answers."""
    for route in engine.api.info_routes:
        try:
            status, document = await _get(client, route)
            if status == 200:
                return dict(encode(engine.api.read_info(mask_json(document, [key]))))
        except (ServedeckError, httpx.HTTPError, TimeoutError, ValueError, LookupError, TypeError, AttributeError):
            break
    return {}


async def owner_of(client: httpx.AsyncClient, key_advice: str) -> str:
    """Who serves a URL, by its list of models."""
    try:
        status, document = await _get(client, "/v1/models")
        if status in (401, 403):
            raise UnreachableError(f"it refused the API key (HTTP {status}).", key_advice)
        if status != 200:
            raise UnreachableError(f"/v1/models answered HTTP {status}.")
        return str(document["data"][0].get("owned_by"))
    except (httpx.HTTPError, TimeoutError) as error:
        raise UnreachableError(f"no answer ({str(error) or 'timed out'}).", "Check the URL and the port.") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UnreachableError("/v1/models did not answer like an OpenAI-compatible server.") from None
