"""HTTP to a server from its own node. Proxy variables play no part."""

from __future__ import annotations

import json
import re
import socket
import time
from typing import Any, Callable, Iterable, NamedTuple

from servedeck.backends.protocol.engines import ReadyCheck, Route
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.limits import MAX_RESPONSE_BYTES
from servedeck.backends.protocol.operations.base import UrlEndpoint


class Endpoint(NamedTuple):
    """Where a request may be sent, and with which key."""

    host: str
    port: int
    key: str = ""
    tls: bool = False
    prefix: str = ""
    verify: bool = False
    proof: Callable[[], bool] | None = None
    """Whether the server still holds its socket. A URL that the operator typed needs none."""
    bound_to: str = ""
    """The address that it listens on, which can be a wildcard such as 0.0.0.0."""

    @classmethod
    def of_url(cls, url: UrlEndpoint) -> Endpoint:
        return cls(url.host, url.port, url.key, url.tls, url.prefix, verify=True)

    def is_still_proved(self) -> bool:
        """Once a server has closed its port, anybody may take it."""
        return self.proof is None or self.proof()

    def headers(self) -> dict[str, str]:
        headers = {"Content-Type": "application/json"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        return headers

    def tls_context(self) -> Any:
        if not self.tls:
            return None
        import ssl

        context = ssl.create_default_context()
        if not self.verify:
            # The socket is proved to be the server's own, and its certificate never names the loopback address.
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context


class NoAnswerError(AgentError):
    """A request ran out of time."""


CONNECT_S = 30
_UNSUPPORTED = (400, 404, 405, 501)


def request(endpoint: Endpoint, path: str, body: Any = None, timeout: float = 5) -> tuple[int, bytes]:
    import http.client

    if not endpoint.is_still_proved():
        raise AgentError("its port is closed")
    deadline = time.monotonic() + timeout
    connection: http.client.HTTPConnection
    if endpoint.tls:
        context = endpoint.tls_context()
        connection = http.client.HTTPSConnection(endpoint.host, endpoint.port, timeout=timeout, context=context)
    else:
        connection = http.client.HTTPConnection(endpoint.host, endpoint.port, timeout=timeout)
    try:
        data = None if body is None else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", endpoint.prefix + path, data, endpoint.headers())
        response = connection.getresponse()
        content = bytearray()
        for piece in iter(lambda: response.read1(1 << 18), b""):
            content += piece
            if len(content) > MAX_RESPONSE_BYTES:
                raise AgentError(f"{path} answered with more than {MAX_RESPONSE_BYTES >> 20} MiB")
            if time.monotonic() > deadline:
                raise socket.timeout
        return response.status, bytes(content)
    except socket.timeout:
        raise NoAnswerError(f"{path} did not answer in {timeout:.0f} s") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise AgentError(f"{path}: {getattr(error, 'strerror', None) or type(error).__name__}") from None
    finally:
        connection.close()


def connect(endpoint: Endpoint) -> socket.socket:
    """A plain connection, without TLS."""
    if not endpoint.is_still_proved():
        raise AgentError("its port is closed")
    try:
        link = socket.create_connection((endpoint.host, endpoint.port), CONNECT_S)
    except OSError as error:
        raise AgentError(f"Cannot connect to the server: {error.strerror or 'timed out'}.") from None
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def _model_states(endpoint: Endpoint) -> dict[str, object]:
    status, content = request(endpoint, "/v1/models")
    if status in (401, 403):
        raise AgentError(f"the server refused the API key (HTTP {status})")
    try:
        models = json.loads(content)["data"]
        states = {str(model["id"]): _state_of(model) for model in models}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        states = {}
    if not states:
        raise AgentError(f"/v1/models named no model (HTTP {status})")
    return states


def listed_models(endpoint: Endpoint) -> list[str]:
    """The server's models, with the loaded ones first."""
    states = _model_states(endpoint)
    return sorted(states, key=lambda name: states[name] != "loaded")


def served_model(endpoint: Endpoint) -> str:
    """The first loaded model. A router also lists unloaded ones, and a request for one would unload another."""
    for name, state in _model_states(endpoint).items():
        if state == "loaded":
            return name
    raise AgentError("none of its models is loaded, and servedeck does not load one")


def _state_of(model: dict[str, Any]) -> object:
    status = model.get("status")
    return status.get("value") if isinstance(status, dict) else "loaded"


def is_resting(endpoint: Endpoint, conditions: Iterable[Route]) -> bool:
    """Whether a request for a token would load or wake a model."""
    for route in conditions:
        status, content = request(endpoint, route.path)
        if status == 200 and re.search(route.pattern, content.decode(errors="replace")):
            return True
        if status not in (200, *_UNSUPPORTED):
            raise AgentError(f"{route.path} answered HTTP {status}")
    return False


def require_awake(endpoint: Endpoint, harmful_sleep: Iterable[Route]) -> None:
    if is_resting(endpoint, harmful_sleep):
        raise AgentError("The server is asleep, and a request could crash it. Wake it first.", "refused")


def verify(endpoint: Endpoint, check: ReadyCheck, timeout: float = 600) -> None:
    """Returns once the server has answered one of the engine's real requests; raises with the reason otherwise."""
    if check.gate and request(endpoint, check.gate, timeout=min(timeout, 30))[0] == 503:
        raise AgentError("it is still warming up")
    if is_resting(endpoint, check.resting):
        return
    statuses = []
    for trial in check.requests:
        body = {**trial.body, "model": served_model(endpoint)} if trial.body else None
        status, content = request(endpoint, trial.path, body, timeout)
        if status == 200 and trial.expect.encode() in content:
            return
        statuses.append(status)
    # A reranker, a classifier or a speech model takes none of these. Some servers say so inside a 200.
    takes_none = all(status in (200, *_UNSUPPORTED) for status in statuses)
    if not (takes_none and check.otherwise and request(endpoint, check.otherwise)[0] == 200):
        raise AgentError(f"{check.requests[0].path} answered HTTP {statuses[0]}")
