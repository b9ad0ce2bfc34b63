"""Asks for a launch command, and takes a whole pasted file as well."""

from textual import events

from servedeck.tui.dialogs.base import Field
from servedeck.tui.dialogs.input import InputDialog


class _LaunchField(Field):
    async def on_event(self, event: events.Event) -> None:
        """Several lines are taken at once: YAML and comments would not survive being joined into one."""
        dialog = self.screen if isinstance(event, events.Paste) else None
        if isinstance(event, events.Paste) and isinstance(dialog, InputDialog) and event.text.strip().splitlines()[1:]:
            event.stop()
            dialog.close(event.text)
        else:
            await super().on_event(event)


class LaunchTextDialog(InputDialog):
    def __init__(self) -> None:
        super().__init__("The launch command", "", None, None, secret=False)
        self.field = _LaunchField()
