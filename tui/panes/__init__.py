"""The panes. Each is imported when it is first needed, which keeps the first frame quick."""

import importlib
from typing import TYPE_CHECKING

from servedeck.tui.keymap import PANES, PaneName

if TYPE_CHECKING:
    from servedeck.tui.panes.pane import Pane


def pane_class(name: PaneName) -> "type[Pane]":
    found: type[Pane] = getattr(importlib.import_module(f"{__name__}.{name.lower()}"), f"{name}Pane")
    return found


def preload_panes() -> None:
    from servedeck.profiles.files import encoding_of

    importlib.import_module("servedeck.tui.dialogs.palette")
    for name in PANES:
        pane_class(name)
    encoding_of(b"a")  # its first call loads its tables
