"""Reads a server's counters and keeps only the few that were asked for."""

from __future__ import annotations

import json
import math
import re
from typing import Any, Sequence

from servedeck.backends.agent.server_api import client
from servedeck.backends.protocol.engines import Poll, Route
from servedeck.backends.protocol.errors import AgentError

_SAMPLE = re.compile(r"(?:\{(.*)\})?[ \t]+(\S+)")
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


def pick_series(text: str, names: Sequence[str], labels: Sequence[str]) -> dict[str, list[Any]]:
    """Prometheus text as {name: [[kept labels, value], ...]}."""
    text = f"\n{text}\n"
    picked: dict[str, list[Any]] = {}
    for name in names:
        position = text.find("\n" + name)
        while position >= 0:
            end = text.index("\n", position + 1)
            sample = _SAMPLE.match(text, position + 1 + len(name), min(end, position + 8192))
            value = _finite(sample[2]) if sample else None
            if sample and value is not None:
                kept = {key: label for key, label in _LABEL.findall(sample[1] or "") if key in labels}
                picked.setdefault(name, []).append([kept, value])
            position = text.find("\n" + name, end)
    return picked


def _finite(text: str) -> float | None:
    try:
        return float(text) if math.isfinite(float(text)) else None
    except ValueError:
        return None


def pick_keys(value: Any, keys: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {key: pick_keys(item, keys) for key, item in value.items() if key in keys}
    return [pick_keys(item, keys) for item in value] if isinstance(value, list) else value


def _total(value: Any, names: Sequence[str], counted: bool = False) -> float:
    if isinstance(value, dict):
        return sum(_total(item, names, key in names) for key, item in value.items())
    if isinstance(value, list):
        return sum(_total(item, names, counted) for item in value)
    return value if counted and isinstance(value, (int, float)) else 0


class Poller:
    """Uses the first of an engine's routes that the server has, and never asks for a missing one again.

    A route with a `pattern` shows a condition in which the later routes must not be asked, such as sleep. It is
    passed over while its answer does not match, and for good if it is marked `lasting`.
    """

    def __init__(self, routes: list[Route]) -> None:
        self.routes = list(routes)

    def poll(self, endpoint: client.Endpoint) -> Poll | None:
        for route in list(self.routes):
            status, content = client.request(endpoint, route.path, timeout=3)
            if status in (404, 501):
                self.routes.remove(route)
                continue
            if status != 200:
                raise AgentError(f"{route.path} answered HTTP {status}")
            text = content.decode(errors="replace")
            if route.pattern is None:
                data = self._filtered(route, text)
                return Poll(route.path, data, busy=_total(data, route.busy))
            if re.search(route.pattern, text):
                return Poll(route.path, self._filtered(route, text), is_condition=True)
            if route.lasting:
                self.routes.remove(route)
        return None

    def _filtered(self, route: Route, text: str) -> Any:
        try:
            if route.series:
                data = pick_series(text, route.series, route.labels)
            else:
                data = pick_keys(json.loads(text), route.keys)
        except (ValueError, RecursionError):
            data = None
        if not data or not isinstance(data, (dict, list)):
            raise AgentError(f"{route.path} answered with nothing that can be read")
        return data
