"""Asks for a launch command, and takes a whole pasted file as well."""

from typing import cast

from textual import events

from servedeck.tui.dialogs.base import Field
from servedeck.tui.dialogs.input import InputDialog


class _LaunchField(Field):
    async def on_event(self, event: events.Event) -> None:
        """Several lines are taken at once: YAML and comments would not survive being joined into one."""
        if isinstance(event, events.Paste) and len(event.text.strip().splitlines()) > 1:
            event.stop()
            cast(LaunchTextDialog, self.screen).close(event.text)
        else:
            await super().on_event(event)


class LaunchTextDialog(InputDialog):
    def __init__(self) -> None:
        super().__init__("The launch command", "", None, None, secret=False)
        self.field = _LaunchField()
