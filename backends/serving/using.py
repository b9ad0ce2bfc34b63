"""How to connect to a server, and one answer from it."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.spec import KEY_VARIABLE
from servedeck.backends.operations.deployments import deployment_of
from servedeck.backends.operations.outcomes import Outcome
from servedeck.backends.protocol.operations.launching import OwnAddress
from servedeck.backends.protocol.operations.serving import AnswerPiece, ApiAddress, AskModel, FindApi, ModelAnswer
from servedeck.backends.transports.ssh_config import resolve
from servedeck.profiles.errors import InputError, RefusedError, ServedeckError

TOKEN_PATIENCE_S = 300


async def server_to_use(fleet: Fleet, server: Server) -> Server:
    """The server of a deployment that takes requests. Raises unless it is ready."""
    lead = Outcome(await deployment_of(fleet, [server])).lead
    if lead.state in ("failed", "stopped"):
        raise ServedeckError(f"{lead.label} has {lead.state}.", f"`servedeck status {lead.node}` says more.")
    if lead.state != "ready":
        raise ServedeckError(f"{lead.label} is {lead.state}, not ready.", lead.note or "`servedeck wait` waits for it.")
    if lead.role in ("prefill", "decode", "follower"):
        raise RefusedError(f"{lead.label} takes no requests of its own.", "Use its router, or its first node.")
    return lead


def require_no_harmful_sleep(server: Server) -> None:
    if server.health == "asleep" and not server.engine.api.wakes_on_request:
        raise RefusedError(f"{server.label} is asleep, and a request could crash it.", "Wake it first.")


@dataclass(frozen=True)
class Connection:
    """What a client needs. It never holds the key."""

    host: str
    port: int
    api: ApiAddress
    embeds: bool
    only_on_node: str | None = None
    """The node's name, if the address works only there."""

    @property
    def base_url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.api.tls else 'http'}://{host}:{self.port}{self.api.prefix}/v1"

    @property
    def model(self) -> str:
        return self.api.models[0]

    @property
    def curl(self) -> str:
        route = "chat/completions"
        body: dict[str, Any] = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}
        if self.embeds:
            route = "embeddings"
            body = {"input": "Hello"}
        words = ["curl"]
        if self.api.is_loopback_only or self.host == "127.0.0.1":
            words.append("--noproxy '*'")  # a proxy's loopback is not ours
            if self.api.tls:
                words.append("--insecure")  # its certificate names no loopback address
        words += [shlex.quote(f"{self.base_url}/{route}"), "-H 'Content-Type: application/json'"]
        if self.api.needs_key:
            words.append(f'-H "Authorization: Bearer ${KEY_VARIABLE}"')
        return " ".join([*words, "-d", shlex.quote(json.dumps({"model": self.model, **body}))])

    def through(self, local_port: int) -> "Connection":
        return replace(self, host="127.0.0.1", port=local_port, only_on_node=None)

    def document(self) -> dict[str, Any]:
        return {
            "base_url": self.base_url,
            "model": self.model,
            "needs_key": self.api.needs_key,
            "curl": self.curl,
            "models": self.api.models,
            "only_on_node": self.only_on_node,
        }


async def _address_from_here(fleet: Fleet, node: Node) -> str:
    """The node's address for a client here. The host name that ssh uses is the likeliest to work for other ports."""
    if node.spec.ssh:
        host = await resolve(node.spec.ssh, fleet.ssh_config)
        if not host.has_proxy:
            return host.hostname
    return node.spec.address or await node.ask(OwnAddress())


async def connection_to(fleet: Fleet, server: Server) -> Connection:
    node = fleet.node(server.node)
    api = await node.ask(FindApi(node.target_of(server)))
    connection = Connection(api.host, api.port, api, server.engine.api.embeds(server.settings))
    if node.spec.link in ("local", "url"):
        return connection
    if api.is_loopback_only:
        return replace(connection, only_on_node=node.name)
    return replace(connection, host=await _address_from_here(fleet, node)) if api.is_on_every_address else connection


@dataclass(frozen=True)
class Question:
    """One prompt. The server chooses whatever is left as None."""

    prompt: str
    system: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    tools: list[Any] = field(default_factory=list)

    def body(self) -> dict[str, Any]:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages.append({"role": "user", "content": self.prompt})
        given = {"temperature": self.temperature, "max_tokens": self.max_tokens, "tools": self.tools or None}
        return {"messages": messages, **{name: value for name, value in given.items() if value is not None}}


def read_tools(text: str, source: str) -> list[Any]:
    """Reads JSON that is a list of tools, a single tool, or a whole request with tools."""
    advice = 'Give a JSON list, as in [{"type": "function", "function": {"name": "get_time", "parameters": {}}}].'
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not JSON: {error}.", advice) from None
    tools = document.get("tools", [document]) if isinstance(document, dict) else document
    if not (isinstance(tools, list) and tools and all(isinstance(tool, dict) and "function" in tool for tool in tools)):
        raise InputError(f"{source} holds no list of tools.", advice)
    return tools


async def ask_model(
    fleet: Fleet, server: Server, question: Question, on_piece: Callable[[AnswerPiece], None]
) -> ModelAnswer:
    """Streams one answer. It is timed on the node, so the link adds no latency. Cancelling ends the request."""
    node = fleet.node(server.node)
    api = server.engine.api
    require_no_harmful_sleep(server)
    body = {**question.body(), **api.request_fields}
    return await node.ask(AskModel(node.target_of(server), body, list(api.harmful_sleep), TOKEN_PATIENCE_S), on_piece)
