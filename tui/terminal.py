"""A terminal that sends a byte that is not UTF-8, or that has closed, must not end or hang the console."""

import codecs
import contextlib
import io
import os
import select
import signal
import sys
import threading
from typing import Any

from textual.drivers.linux_driver import LinuxDriver

READ_BYTES = 4096


def _copy_valid_text(terminal: int, pipe: int, stop: int) -> None:
    """Until `stop` can be read. A terminal that has closed ends the console, whether or not it sent a signal."""
    decode = codecs.getincrementaldecoder("utf-8")("ignore").decode
    while stop not in select.select([terminal, stop], [], [])[0]:
        try:
            data = os.read(terminal, READ_BYTES)
        except OSError:
            data = b""
        if not data:
            signal.raise_signal(signal.SIGHUP)
            return
        with contextlib.suppress(BrokenPipeError):  # the reader has just ended
            os.write(pipe, decode(data).encode())


class TerminalDriver(LinuxDriver):
    _has_been_suspended = False

    def suspend_application_mode(self) -> None:
        self._has_been_suspended = True
        super().suspend_application_mode()

    def resume_application_mode(self) -> None:
        """A closing terminal sends SIGCONT too, at which Textual would start a second reader that nothing ends."""
        if self._has_been_suspended:
            self._has_been_suspended = False
            super().resume_application_mode()

    def run_input_thread(self) -> None:
        """Textual's reader dies of such a byte, so it reads from a pipe that gets only the valid text."""
        terminal = self.fileno
        self.fileno, pipe = os.pipe()
        stop_signal, stop = os.pipe()
        copier = threading.Thread(target=_copy_valid_text, args=(terminal, pipe, stop_signal), daemon=True)
        copier.start()
        try:
            super().run_input_thread()
        finally:
            os.close(self.fileno)
            self.fileno = terminal
            os.close(stop)
            copier.join()
            os.close(pipe)
            os.close(stop_signal)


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
