"""Plans, as they are shown before anything is confirmed."""

from servedeck.backends.engines.checks import Problem
from servedeck.backends.measure.probe_pause import Pause
from servedeck.backends.measure.probe_plan import ProbePlan
from servedeck.backends.operations.plans import Plan
from servedeck.backends.protocol.launchers import WrittenFile
from servedeck.backends.protocol.report import Fix
from servedeck.profiles.values import counted
from servedeck.tui.render.memory import estimate_lines
from servedeck.tui.render.runs import changes_text
from servedeck.tui.render.text import Line, Span, dim, duration, size_text, wrapped

MOST_CHANGES = 12


def label(text: str, style: str = "dim") -> Span:
    return f" {text:<8}", style


def problem_lines(problems: list[Problem], width: int, prefix: str = "") -> list[Line]:
    rows = []
    for problem in problems:
        lead = label("ERROR", "bad") if problem.severity == "error" else label("warning", "warn")
        rows += wrapped(prefix + problem.message, width, "", lead)
    return rows


def findings_lines(plan: Plan, width: int) -> list[Line]:
    return wrapped(plan.refusal, width, "bad", label("REFUSED", "bad")) + problem_lines(plan.problems, width)


def plan_note_lines(plan: Plan, width: int) -> list[Line]:
    return [row for note in plan.notes for row in wrapped(note, width, "", label("note"))]


def _rollback_lines(plan: Plan, width: int) -> list[Line]:
    enabled = plan.way_back.enabled
    condition = ", as long as servedeck stays open" if plan.returning and not plan.outlives_console else ""
    return wrapped(f"if it fails: {plan.rollback_text}{condition}", width, "" if enabled else "warn", label("then"))


def _file_lines(file: WrittenFile, width: int) -> list[Line]:
    rows = wrapped(file.path, width, "", label("write"))
    for text in file.text.splitlines():
        if text and not text.startswith("#"):
            indent = " " * (len(text) - len(text.lstrip()))
            rows += wrapped(text.lstrip(), width, "dim", (f"{label('')[0]}│ {indent}", "rule"))
    return rows


def plan_lines(plan: Plan, width: int, now: float | None = None, with_rollback: bool = True) -> list[Line]:
    rows = findings_lines(plan, width) if plan.errors or plan.refusal else []
    for server in plan.stops:
        who = server.owner_text or f"started by {server.record.user}{' by hand' if server.record.adopted else ''}"
        foreign = " It is not this profile's server." * (server in plan.other_servers)
        if server.alive:
            tree = f"pid {server.pid}, {counted(len(server.processes), 'process')}" if server.pid else "no process yet"
            rows += wrapped(
                f"{server.label}: {server.state}, {tree}, {who}.{foreign}",
                width,
                "",
                label("stop", "warn"),
            )
        if server.reading.is_retried:
            rows += wrapped(
                f"{server.label}: failed, and its {who} keeps starting.{foreign}", width, "", label("stop", "warn")
            )
        if preview := plan.stop_previews.get(server.full_id):
            rows += wrapped(preview.how, width, "dim", label(""))
        for left in () if server.alive or server.reading.is_retried else server.processes:
            age = f", {duration(now - left.started)} old" if now else ""
            rows += wrapped(
                f"leftover of {server.label}: {left.title} (pid {left.pid}, {left.owner}{age})",
                width,
                "",
                label("end", "warn"),
            )
    if any(server.full_id not in plan.stop_previews for server in plan.stops):
        supervised = plan.stop_command or any(server.record.stop_command for server in plan.stops)
        how = (
            "through stop_command"
            if supervised
            else f"requests get {duration(plan.drain_s)}, then TERM, then KILL for what stays"
        )
        rows += wrapped(f"{how}; then the port and the GPU memory are checked", width, "dim", label(""))
    for launch in plan.launches:
        spec = launch.spec
        usual = f"; the last good launch took {duration(launch.expected_s)}" if launch.expected_s else ""
        rows += wrapped(
            f"{spec.engine.title} on {spec.label}, port {spec.port}{usual}", width, "", label("start", "good")
        )
        rows += wrapped(launch.preview.how, width, "dim", label(""))
        for change in launch.changes[:MOST_CHANGES]:
            rows += wrapped(changes_text([change]), width, "accent", label("change"))
        rows += [[label(""), dim(f"and {len(launch.changes) - MOST_CHANGES} more changes")]] * (
            len(launch.changes) > MOST_CHANGES
        )
        for file in launch.preview.files:
            rows += _file_lines(file, width)
        if launch.memory:  # why it would fail is among the findings
            rows += estimate_lines(launch.memory, width, label("memory"), with_why=not launch.memory.fails)
        rows += wrapped(launch.reach, width, "", label("open to"))
    rows += plan_note_lines(plan, width)
    if plan.launches and with_rollback:
        rows += _rollback_lines(plan, width)
    if plan.errors or plan.refusal:
        return rows
    return rows + (findings_lines(plan, width) or [[label("checks"), ("all passed", "good")]] * bool(plan.launches))


def pause_lines(pause: Pause, width: int) -> list[Line]:
    return probe_plan_lines(pause.probe, width) + plan_lines(pause.restart, width, with_rollback=False)


def probe_plan_lines(plan: ProbePlan, width: int) -> list[Line]:
    rows = []
    for part in plan.parts:
        where = f"GPUs {', '.join(str(gpu.index) for gpu in part.gpus)}" if part.gpus else f"{part.ranks} CPU ranks"
        python = f"{part.python} of the server's container" if part.launcher else part.python
        rows += wrapped(f"{part.node.name}: {plan.backend} on {where}, with {python}", width, "", label("probe"))
    rows += wrapped(", ".join(map(size_text, plan.sizes)), width, "", label("sizes"))
    return rows + [
        row for text in [*plan.warnings, plan.busy] for row in wrapped(text, width, "", label("warning", "warn"))
    ]


def fix_offer_lines(fix: Fix | None, width: int) -> list[Line]:
    return (
        wrapped(f"{', '.join(fix.edits)}: press s to stage it and check again", width, "accent", label("fix"))
        if fix
        else []
    )
