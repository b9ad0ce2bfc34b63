"""A terminal that sends a byte that is not UTF-8, or that has closed, must not end or hang the console."""

import io
import sys
from typing import Any

from textual import events
from textual.drivers.linux_driver import LinuxDriver

from servedeck.tui.keymap import BY_ACTION

_KEYS = {"\r": "enter", "\t": "tab", "\x7f": "backspace", " ": "space", "\x03": "ctrl+c"}
_KEYS |= {key.name: key.key for key in BY_ACTION.values() if len(key.name) == 1}


class TerminalDriver(LinuxDriver):
    def run_input_thread(self) -> None:
        while not self.exit_event.is_set():
            try:
                super().run_input_thread()
            except UnicodeDecodeError as error:
                self._pass_on(error.object.decode(errors="ignore"))

    def _pass_on(self, typed: str) -> None:
        """The keys that came with the byte. Text with an escape sequence may be a paste, so it is dropped."""
        if "\x1b" not in typed:
            for character in typed:
                self.process_message(events.Key(_KEYS.get(character, character), character))


class _Output(io.FileIO):
    """Textual's writer dies of a terminal that has closed, and the app then waits for it for ever."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def survive_closed_output() -> None:
    output = io.BufferedWriter(_Output(sys.stderr.fileno(), "w", closefd=False))
    sys.__stderr__ = io.TextIOWrapper(output, sys.stderr.encoding, "replace")  # type: ignore[misc]
