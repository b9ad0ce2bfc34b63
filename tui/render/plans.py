"""Plans, as they are shown before anything is confirmed."""

from servedeck.backends.engines.checks import Problem
from servedeck.backends.measure.probe_pause import Pause
from servedeck.backends.measure.probe_plan import ProbePlan
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.plans import Launch, Plan
from servedeck.backends.protocol.launchers import WrittenFile
from servedeck.backends.protocol.report import Fix
from servedeck.profiles.values import counted
from servedeck.tui.render.memory import estimate_lines
from servedeck.tui.render.runs import changes_text
from servedeck.tui.render.text import Line, Span, dim, duration, size_text, wrapped

MOST_CHANGES = 12


def label(text: str, style: str = "dim") -> Span:
    """The left column of a plan's line."""
    return f" {text:<8}", style


def problem_lines(problems: list[Problem], width: int, prefix: str = "") -> list[Line]:
    rows = []
    for problem in problems:
        lead = label("ERROR", "bad") if problem.severity == "error" else label("warning", "warn")
        rows += wrapped(prefix + problem.message, width, "", lead)
    return rows


def _findings_lines(plan: Plan, width: int) -> list[Line]:
    return wrapped(plan.refusal, width, "bad", label("REFUSED", "bad")) + problem_lines(plan.problems, width)


def plan_note_lines(plan: Plan, width: int) -> list[Line]:
    return [row for note in plan.notes for row in wrapped(note, width, "", label("note"))]


def _rollback_lines(plan: Plan, width: int) -> list[Line]:
    enabled = plan.rollback.enabled
    condition = ", as long as servedeck stays open" if plan.returning and not plan.outlives_console else ""
    return wrapped(f"if it fails: {plan.rollback_text}{condition}", width, "" if enabled else "warn", label("then"))


def _file_lines(file: WrittenFile, width: int) -> list[Line]:
    rows = wrapped(file.path, width, "", label("write"))
    for text in file.text.splitlines():
        if text and not text.startswith("#"):
            indent = " " * (len(text) - len(text.lstrip()))
            rows += wrapped(text.lstrip(), width, "dim", (f"{label('')[0]}│ {indent}", "rule"))
    return rows


def _stop_lines(plan: Plan, server: Server, width: int, now: float | None) -> list[Line]:
    by_hand = " by hand" if server.record.adopted else ""
    owner = server.owner_text or f"started by {server.record.user}{by_hand}"
    remark = " It was not launched from this profile." if server in plan.other_servers else ""
    lead = label("stop", "warn")
    rows = []
    if server.alive:
        tree = f"pid {server.pid}, {counted(len(server.processes), 'process')}" if server.pid else "no process yet"
        rows += wrapped(f"{server.label}: {server.state}, {tree}, {owner}.{remark}", width, lead=lead)
    if server.reading.is_retried:
        rows += wrapped(f"{server.label}: failed, and its {owner} keeps starting.{remark}", width, lead=lead)
    if preview := plan.stop_previews.get(server.full_id):
        rows += wrapped(preview.how, width, "dim", label(""))
    if not (server.alive or server.reading.is_retried):
        for process in server.processes:
            age = f", {duration(now - process.started)} old" if now else ""
            text = f"leftover of {server.label}: {process.title} (pid {process.pid}, {process.owner}{age})"
            rows += wrapped(text, width, lead=label("end", "warn"))
    return rows


def _stop_method_lines(plan: Plan, width: int) -> list[Line]:
    """For the servers whose launcher has not said how it stops them."""
    if all(server.full_id in plan.stop_previews for server in plan.stops):
        return []
    how = f"requests get {duration(plan.drain_s)}, then TERM, then KILL for what stays"
    if plan.stop_command or any(server.record.stop_command for server in plan.stops):
        how = "through stop_command"
    return wrapped(f"{how}; then the port and the GPU memory are checked", width, "dim", label(""))


def _start_lines(launch: Launch, width: int) -> list[Line]:
    spec = launch.spec
    usual = f"; the last good launch took {duration(launch.expected_s)}" if launch.expected_s else ""
    rows = wrapped(f"{spec.engine.title} on {spec.label}, port {spec.port}{usual}", width, lead=label("start", "good"))
    rows += wrapped(launch.preview.how, width, "dim", label(""))
    for change in launch.changes[:MOST_CHANGES]:
        rows += wrapped(changes_text([change]), width, "accent", label("change"))
    if len(launch.changes) > MOST_CHANGES:
        rows.append([label(""), dim(f"and {len(launch.changes) - MOST_CHANGES} more changes")])
    for file in launch.preview.files:
        rows += _file_lines(file, width)
    if launch.memory:  # why it would fail is among the findings
        rows += estimate_lines(launch.memory, width, label("memory"), with_why=not launch.memory.fails)
    return rows + wrapped(launch.reach, width, lead=label("open to"))


def plan_lines(plan: Plan, width: int, now: float | None = None, with_rollback: bool = True) -> list[Line]:
    """The checks' findings come first if they block the plan, and last if they do not."""
    rows = []
    for server in plan.stops:
        rows += _stop_lines(plan, server, width, now)
    rows += _stop_method_lines(plan, width)
    for launch in plan.launches:
        rows += _start_lines(launch, width)
    rows += plan_note_lines(plan, width)
    if plan.launches and with_rollback:
        rows += _rollback_lines(plan, width)
    findings = _findings_lines(plan, width)
    if plan.errors or plan.refusal:
        return findings + rows
    if plan.launches and not findings:
        findings = [[label("checks"), ("all passed", "good")]]
    return rows + findings


def pause_lines(pause: Pause, width: int) -> list[Line]:
    return probe_plan_lines(pause.probe, width) + plan_lines(pause.restart, width, with_rollback=False)


def probe_plan_lines(plan: ProbePlan, width: int) -> list[Line]:
    rows = []
    for part in plan.parts:
        where = f"GPUs {', '.join(str(gpu.index) for gpu in part.gpus)}" if part.gpus else f"{part.ranks} CPU ranks"
        python = f"{part.python} of the server's container" if part.launcher else part.python
        rows += wrapped(f"{part.node.name}: {plan.backend} on {where}, with {python}", width, "", label("probe"))
    rows += wrapped(", ".join(map(size_text, plan.sizes)), width, "", label("sizes"))
    for text in [*plan.warnings, plan.busy]:
        rows += wrapped(text, width, lead=label("warning", "warn"))
    return rows


def fix_offer_lines(fix: Fix | None, width: int) -> list[Line]:
    if fix is None:
        return []
    return wrapped(f"{', '.join(fix.edits)}: press s to stage it and check again", width, "accent", label("fix"))
