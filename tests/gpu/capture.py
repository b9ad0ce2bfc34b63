"""Watches graph capture from outside, in `status` and on the console's screen."""

import re
import time

# The Live pane's bar, as in "prefill graphs ███░░ 13/58". The engine's own bars, in the log below it, say no "graphs".
BAR = re.compile(r"graphs [^\w\n]*(\d+)/(\d+)")
# Each look starts a process. Without a pause, they would take a core from the launch.
PAUSE_S = 1


class CaptureWatcher:
    """Collects each (done, total) that was shown part of the way through a capture."""

    def __init__(self, commands, console, report):
        self.commands = commands
        self.console = console
        self.report = report
        self.in_status = []
        self.on_screen = []
        self.next_look = 0

    def look(self):
        if time.monotonic() < self.next_look:
            return
        self._look_at_status()
        if self.console:
            self._look_at_screen()
        self.next_look = time.monotonic() + PAUSE_S

    def _look_at_status(self):
        for server in self.commands.json("status")["nodes"][0]["servers"]:
            capture = server["graph_capture"]
            if capture and (server["state"], server["phase"]) == ("starting", "graph_capture"):
                _keep_if_partial(self.in_status, capture["done"], capture["total"])

    def _look_at_screen(self):
        screen = self.console.screen()
        for done, total in BAR.findall(screen):
            if _keep_if_partial(self.on_screen, int(done), int(total)):
                self.report.save(f"screens/capture-{done}-of-{total}.txt", screen)


def _keep_if_partial(readings, done, total):
    if not done or not total or done >= total or (done, total) in readings:
        return False
    readings.append((done, total))
    return True
