"""Follows a guide's steps in real terminals."""

import re
from dataclasses import replace
from pathlib import Path

from tests.support.tmux import Tmux
from tests.support.waiting import wait_for

SIZE = (110, 40)
POLL_S = 0.25
TMUX_KEYS = {"enter": "Enter", "←": "Left"}
OPEN_PLAN = r" y \w+ .*esc cancel"
OPEN_DIALOG = r"esc (close|cancel)"
CURSOR_TIME = r"╭─ .*\d\d:\d\d to \d\d:\d\d"
ENDED = re.compile(r"the command exited with (\d+)")


class Terminal:
    """One operator's shell."""

    def __init__(self, box, operator, step_s):
        self.step_s = step_s
        self.tmux = Tmux(box, SIZE)
        self.operator = operator
        self.command = None
        self.expected_status = 0

    def text(self):
        """With what has scrolled away."""
        return self.tmux.screen("-J", "-S", "-")

    def shows_console(self):
        return self.tmux("display", "-p", "#{alternate_on}").strip() == "1"

    def run(self, command):
        self.finish_command()
        self.tmux.wipe()
        self.tmux("clear-history")
        self.command = command
        self.tmux.shell(f"export SERVEDECK_USER={self.operator}; {command}; echo the command exited with $?")

    def press(self, key):
        if key == "y":
            self.tmux.confirm(OPEN_PLAN)
        elif key == "esc":
            # With the next key close behind it, a terminal would read the two as alt and that key.
            self.tmux.press("Escape")
            self.tmux.see_no(OPEN_DIALOG)
        else:
            self.tmux.press(TMUX_KEYS.get(key, key))

    def press_until(self, key, words):
        """For the History pane's cursor. A press is awaited by the time in its title, so that none is too many."""
        while words not in (before := self.tmux.see(CURSOR_TIME)[0]):
            self.press(key)
            self.tmux.see_no(re.escape(before))

    def see(self, quotes):
        missing = list(quotes)

        def all_were_shown():
            text = self.text()
            missing[:] = [quote for quote in missing if not quote.is_in(text)]
            return not missing or ENDED.search(text)

        def explain():
            return f"`{self.command}` did not show {[quote.text for quote in missing]}\n{self.text()}"

        wait_for(all_were_shown, self.step_s, explain, POLL_S)
        assert not missing, explain()

    def finish_command(self):
        """A console that is still open is quit."""
        if self.command is None:
            return

        def has_ended():
            if self.shows_console():
                self.tmux.press("q")
            return ENDED.search(self.text())

        status = int(wait_for(has_ended, self.step_s, self.text, POLL_S)[1])
        assert status == self.expected_status, f"`{self.command}` exited with {status}\n{self.text()}"
        self.tmux.press("C-u")  # a q too many may have reached the shell
        self.command = None
        self.expected_status = 0


class Reader:
    """Does what each step says on a site, and checks what the step promises."""

    def __init__(self, site, step_s):
        self.step_s = step_s
        self.site = site
        self.terminals = {}

    def follow(self, steps):
        for step in steps:
            self.do(step)
        for terminal in self.terminals.values():
            terminal.finish_command()

    def do(self, step):
        if step.operator not in self.terminals:
            self.terminals[step.operator] = Terminal(self.site.box, step.operator, self.step_s)
        terminal = self.terminals[step.operator]
        print(step.title)
        for action in step.actions:
            self._act(terminal, action)
        if step.exit_status is not None:
            terminal.expected_status = step.exit_status
        terminal.see([replace(quote, text=self.site.substitute(quote.text)) for quote in step.quotes])

    def _act(self, terminal, action):
        text = self.site.substitute(action.text)
        match action.verb:
            case "run":
                terminal.run(text)
            case "press" if action.until:
                terminal.press_until(text, action.until)
            case "press":
                terminal.press(text)
            case "type":
                terminal.tmux.type(text)
            case "save":
                path = Path(self.site.box.env["HOME"]) / text.removeprefix("~/")
                path.write_text(self.site.substitute(action.file_content))

    def close(self):
        for terminal in self.terminals.values():
            terminal.tmux.close()
