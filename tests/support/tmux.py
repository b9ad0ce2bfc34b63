"""The installed console in a real tmux server of its own."""

import os
import re
import shlex
import subprocess
import termios

from tests.support import rigs
from tests.support.box import SERVEDECK, free_port
from tests.support.waiting import wait_for


class Tmux:
    def __init__(self, box, size=(80, 23)):
        self.box = box
        self.command = [
            rigs.program("tmux"),
            "-u",
            "-f",
            "/dev/null",
            "-L",
            f"servedeck-test-{os.getpid()}-{free_port()}",
        ]
        self("new-session", "-d", "-x", size[0], "-y", size[1], "sh")
        self("set", "-s", "escape-time", "10")

    def __call__(self, *words):
        env = {**self.box.env, "TMUX_TMPDIR": "/tmp", "PS1": "$ "}
        return subprocess.check_output([*self.command, *map(str, words)], env=env, cwd=self.box.root, text=True)

    def shell(self, line):
        self.type(f"clear; {line}")
        self.press("Enter")

    def open(self, *words, env=""):
        self.shell(f"{env} {shlex.join([SERVEDECK, *map(str, words)])}; echo exited $?")

    def type(self, text):
        self("send-keys", "-l", text)

    def press(self, *keys):
        self("send-keys", *keys)

    def paste(self, text):
        self("set-buffer", text, ";", "paste-buffer", "-p")

    def resize(self, width, height):
        self("resize-window", "-x", width, "-y", height)

    def screen(self, *options):
        return self("capture-pane", "-p", *options)

    def see(self, pattern, seconds=60):
        return wait_for(lambda: re.search(pattern, self.screen()), seconds, lambda: f"{pattern}\n{self.screen()}")

    def see_no(self, pattern):
        wait_for(lambda: not re.search(pattern, self.screen()), explain=self.screen)

    def place_of(self, text):
        """Its column and row, from 1 as a mouse reports them."""
        before = self.see(re.escape(text)).string.partition(text)[0].split("\n")
        return len(before[-1]) + 1, len(before)

    def click(self, text):
        column, row = self.place_of(text)
        self.type(f"\x1b[<0;{column};{row}M\x1b[<0;{column};{row}m")

    def drag_over(self, text):
        first, row = self.place_of(text)
        last = first + len(text) - 1
        self.type(f"\x1b[<0;{first};{row}M\x1b[<32;{last};{row}M\x1b[<0;{last};{row}m")

    def _terminal(self):
        path = self("display", "-p", "#{pane_tty}").strip()
        return open(os.open(path, os.O_WRONLY | os.O_NOCTTY), "wb", buffering=0)

    def wipe(self):
        """Clears the screen without the program's knowledge."""
        with self._terminal() as terminal:
            terminal.write(b"\x1b[0m\x1b[2J")

    def terminal_modes(self):
        with self._terminal() as terminal:
            return termios.tcgetattr(terminal)

    def wait_until_echo_is_off(self):
        """A password prompt is printed first. Turning the echo off then discards whatever was typed."""
        wait_for(lambda: not self.terminal_modes()[3] & termios.ECHO, explain=self.screen)

    def confirm(self, pattern, key="y"):
        """A plan ignores its key at first, so press it until the plan has gone. One press may come too late."""
        self.see(pattern, 120)
        wait_for(lambda: not re.search(pattern, self.screen()) or self.press(key), explain=self.screen)

    def pids(self):
        """The tmux server and its shell."""
        return [int(pid) for pid in self("display", "-p", "#{pid} #{pane_pid}").split()]

    def close(self):
        self("kill-server")
