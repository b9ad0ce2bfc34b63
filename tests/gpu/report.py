"""The report: report.md, and beside it the logs, screens and commands that it rests on."""

import time
from dataclasses import dataclass, field

BUDGET_S = 8 * 60


@dataclass
class Check:
    """One test, as the report shows it."""

    title: str
    outcome: str = "not reached"
    seconds: float = 0
    notes: list[str] = field(default_factory=list)
    message: str = ""


class Report:
    """Written anew after each step, so that a run which is cut short still leaves one."""

    def __init__(self, folder, test_names):
        self.folder = folder
        self.began = time.monotonic()
        self.facts = {"Date": time.strftime("%Y-%m-%d %H:%M %Z")}
        self.checks = {name: Check(name.removeprefix("test_").replace("_", " ")) for name in test_names}
        self.launch_rows = []

    def path(self, name):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def save(self, name, text):
        self.path(name).write_text(text, encoding="utf-8")

    def add_launch(self, launch):
        outcome = launch.document.get("cause") or launch.document.get("state")
        log = f"[log](logs/{launch.name}.log)"
        self.launch_rows.append(
            f"| {launch.name} | `{' '.join(launch.edits)}` | {outcome} | {launch.seconds:.0f} | {log} |"
        )
        self.write()

    def write(self):
        passed = sum(check.outcome == "passed" for check in self.checks.values())
        seconds = time.monotonic() - self.began
        lines = ["# servedeck on one GPU", ""]
        lines += [
            f"{passed} of {len(self.checks)} checks passed in {seconds:.0f} s. The aim is under {BUDGET_S} s.",
            "",
        ]
        lines += [f"- {name}: {value}" for name, value in self.facts.items()]
        lines += ["", "## Checks", "", "| Check | Outcome | Seconds | Seen |", "|---|---|---|---|"]
        for check in self.checks.values():
            seen = " ".join(check.notes).replace("|", "\\|")
            lines.append(f"| {check.title} | {check.outcome} | {check.seconds:.0f} | {seen} |")
        lines += ["", "## Launches", "", "| Launch | Edits | Outcome | Seconds | |", "|---|---|---|---|---|"]
        lines += self.launch_rows
        lines += ["", "[commands/](commands) has each command with its output, and [screens/](screens) the screens."]
        for check in self.checks.values():
            if check.message:
                lines += ["", f"## {check.outcome.capitalize()}: {check.title}", "", "````", check.message, "````"]
        self.save("report.md", "\n".join(lines) + "\n")
