"""Runs programs, and keeps what each one printed in the report."""

import itertools
import json
import shlex
import time
from pathlib import Path

from tests.support.box import SERVEDECK

DEADLINE_S = 600


class Command:
    """A program that has been started. It writes straight to the report, so a hang leaves its output too."""

    def __init__(self, box, argv, stem):
        self.began = time.monotonic()
        self.stdout = Path(f"{stem}.out")
        self.stderr = Path(f"{stem}.err")
        self.stderr.write_text(f"$ {shlex.join(argv)}\n")
        with self.stdout.open("wb") as stdout, self.stderr.open("ab") as stderr:
            self.process = box.spawn(argv, stdout=stdout, stderr=stderr)

    def is_running(self):
        return self.process.poll() is None

    def stop(self):
        self.process.terminate()
        self.process.wait(DEADLINE_S)

    def output(self, status=0):
        """Waits for the end. A `status` of None takes any."""
        self.process.wait(DEADLINE_S)
        text = self.stdout.read_text(errors="replace")
        if status is not None and self.process.returncode != status:
            raise AssertionError(f"Exit status {self.process.returncode}, not {status}.\n{self.last_words()}")
        return text

    def document(self, status=0):
        text = self.output(status)
        if not text.strip():
            raise AssertionError(f"It printed no document.\n{self.last_words()}")
        return json.loads(text)

    def last_words(self):
        return f"commands/{self.stderr.name} ends:\n{self.stderr.read_text(errors='replace')[-1500:]}"


class Commands:
    """Starts commands in a box, and numbers their files."""

    def __init__(self, box, report):
        self.box = box
        self.report = report
        self.numbers = itertools.count(1)

    def start(self, name, argv):
        stem = self.report.path(f"commands/{next(self.numbers):03}-{name}")
        return Command(self.box, [str(word) for word in argv], stem)

    def servedeck(self, *words):
        return self.start(words[0], [SERVEDECK, *words])

    def json(self, *words):
        return self.servedeck(*words, "--json").document()
