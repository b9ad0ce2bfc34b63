"""Every declared operation, by its name on the wire."""

import dataclasses
import importlib
import pkgutil

from servedeck.backends.protocol import operations
from servedeck.backends.protocol.operations import base


def _declared():
    for found in pkgutil.walk_packages(operations.__path__, f"{operations.__name__}."):
        module = importlib.import_module(found.name)
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, base.Operation) and value.__module__ != base.__name__:
                assert dataclasses.is_dataclass(value), value
                yield value


OPERATIONS = {kind.__name__: kind for kind in _declared()}
