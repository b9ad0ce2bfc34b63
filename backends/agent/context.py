"""What an operation's handler works with."""

from __future__ import annotations

from typing import Any, ContextManager

from servedeck.backends.agent.boot import Bundle
from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.server_api.client import Endpoint
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.codec import encode
from servedeck.backends.protocol.masking import Mask
from servedeck.backends.protocol.operations.base import Target


class Context:
    def __init__(self, records: Records, gpus: Gpus, bundle: Bundle, user: str, requests: Any) -> None:
        self.records = records
        self.gpus = gpus
        self.bundle = bundle
        self.user = user
        self._requests = requests

    def _target(self, target: Target) -> Any:
        return {"url": {**encode(target.url), "verify": True}} if target.url else {"server": target.server}

    def endpoint(self, target: Target) -> Endpoint:
        return self._requests._endpoint(self._target(target))  # type: ignore[no-any-return]

    def masks(self, target: Target) -> list[Mask]:
        return self._requests._secrets(self._target(target))  # type: ignore[no-any-return]

    def delaying_exit(self) -> ContextManager[None]:
        return self._requests._children()  # type: ignore[no-any-return]
