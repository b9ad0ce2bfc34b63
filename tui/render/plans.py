"""Plans, as they are shown before anything is confirmed."""

from servedeck.backends.measure.ab import Schedule
from servedeck.backends.measure.probe_pause import Pause
from servedeck.backends.measure.probe_plan import ProbePlan
from servedeck.backends.operations.plans import Plan
from servedeck.backends.protocol.report import Fix
from servedeck.backends.protocol.results import METRIC_NAMES
from servedeck.profiles.values import counted
from servedeck.tui.render.runs import changes_text
from servedeck.tui.render.text import Line, Span, dim, duration, size_text, wrapped

MOST_CHANGES = 12


def _label(text: str, style: str = "dim") -> Span:
    return f" {text:<8}", style


def problem_lines(plan: Plan, width: int) -> list[Line]:
    rows = wrapped(plan.refusal, width, "bad", _label("REFUSED", "bad"))
    for problem in plan.problems:
        rows += wrapped(
            problem.message,
            width,
            "",
            _label("ERROR", "bad") if problem.severity == "error" else _label("warning", "warn"),
        )
    return rows


def _note_lines(plan: Plan, width: int) -> list[Line]:
    return [row for note in plan.notes for row in wrapped(note, width, "", _label("note"))]


def _rollback_lines(plan: Plan, width: int) -> list[Line]:
    enabled = plan.way_back.enabled
    condition = ", as long as servedeck stays open" if plan.returning and not plan.outlives_console else ""
    return wrapped(f"if it fails: {plan.rollback_text}{condition}", width, "" if enabled else "warn", _label("then"))


def plan_lines(plan: Plan, width: int, now: float | None = None, with_rollback: bool = True) -> list[Line]:
    rows = problem_lines(plan, width) if plan.errors or plan.refusal else []
    for server in plan.stops:
        who = f"started by {server.record.user}" + " by hand" * bool(server.record.adopted)
        foreign = " It is not this profile's server." * (server in plan.other_servers)
        if server.alive:
            tree = f"pid {server.pid}, {counted(len(server.processes), 'process')}" if server.pid else "no process yet"
            rows += wrapped(
                f"{server.label}: {server.state}, {tree}, {who}.{foreign}",
                width,
                "",
                _label("stop", "warn"),
            )
        for left in () if server.alive else server.processes:
            age = f", {duration(now - left.started)} old" if now else ""
            rows += wrapped(
                f"leftover of {server.label}: {left.title} (pid {left.pid}, {left.owner}{age})",
                width,
                "",
                _label("end", "warn"),
            )
    if plan.stops:
        supervised = plan.stop_command or any(server.record.stop_command for server in plan.stops)
        how = (
            "through stop_command"
            if supervised
            else f"requests get {duration(plan.drain_s)}, then TERM, then KILL for what stays"
        )
        rows += wrapped(f"{how}; then the port and the GPU memory are checked", width, "dim", _label(""))
    for launch in plan.launches:
        spec = launch.spec
        usual = f"; the last good launch took {duration(launch.expected_s)}" if launch.expected_s else ""
        rows += wrapped(
            f"{spec.engine.title} on {spec.label}, port {spec.port}{usual}", width, "", _label("start", "good")
        )
        for change in launch.changes[:MOST_CHANGES]:
            rows += wrapped(changes_text([change]), width, "accent", _label("change"))
        rows += [[_label(""), dim(f"and {len(launch.changes) - MOST_CHANGES} more changes")]] * (
            len(launch.changes) > MOST_CHANGES
        )
        rows += wrapped(launch.prediction, width, "", _label("memory"))
        rows += wrapped(launch.reach, width, "", _label("open to"))
    rows += _note_lines(plan, width)
    if plan.launches and with_rollback:
        rows += _rollback_lines(plan, width)
    if plan.errors or plan.refusal:
        return rows
    return rows + (problem_lines(plan, width) or [[_label("checks"), ("all passed", "good")]] * bool(plan.launches))


def schedule_lines(planned: Schedule, width: int) -> list[Line]:
    experiment, names = planned.experiment, "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    rows = [
        row
        for name, label in zip(names, planned.result.sides, strict=False)
        for row in wrapped(label, width, "accent", _label(name))
    ]
    done, sweep = len(planned.result.launches), len(experiment.sides) > 2
    order = "".join(names[side] for side in planned.remaining) + f" (resuming after {done})" * bool(done)
    time = f", about {duration(planned.expected_s)}" if planned.expected_s else ""
    rows += wrapped(f"{order}: {counted(planned.restarts, 'restart')}{time}", width, "", _label("order"))
    after = (
        f"The best value is then compared with A, in {2 * experiment.launches} more restarts."
        if sweep
        else f"{names[experiment.order[-1]]} stays up."
    )
    rows += wrapped(
        f"{METRIC_NAMES[experiment.metric]} at concurrency {experiment.concurrency}, "
        f"{experiment.workload.prompt_set}. {after}",
        width,
        "",
        _label("measure"),
    )
    rows += [
        row
        for server in {(s.node, s.id): s for plan in planned.plans for s in plan.stops}.values()
        for row in wrapped(f"{server.label}, {server.state}", width, "", _label("stop", "warn"))
    ]
    if dropped := planned.dropped_changes:
        changes = changes_text(dropped)
        rows += wrapped(f"what the running server has beyond A: {changes}", width, "warn", _label("drops", "warn"))
    for reach in dict.fromkeys(launch.reach for plan in planned.plans for launch in plan.launches):
        rows += wrapped(reach, width, "", _label("open to"))
    rows += _note_lines(planned.plans[0], width)
    way_back = planned.plans[0].way_back
    before = ", ".join(dict.fromkeys(fallback.label for plan in planned.plans for fallback in plan.fallbacks))
    text = f"rolls back to {before or 'A'}" if way_back.enabled else way_back.why_not
    rows += wrapped(f"if it ends badly or is interrupted: {text}", width, "", _label("then"))
    problems = [row for plan in planned.plans for row in problem_lines(plan, width)]
    return rows + [row for n, row in enumerate(problems) if row not in problems[:n]]


def pause_lines(pause: Pause, width: int) -> list[Line]:
    return probe_plan_lines(pause.probe, width) + plan_lines(pause.restart, width, with_rollback=False)


def probe_plan_lines(plan: ProbePlan, width: int) -> list[Line]:
    rows = []
    for part in plan.parts:
        where = f"GPUs {', '.join(str(gpu.index) for gpu in part.gpus)}" if part.gpus else f"{part.ranks} CPU ranks"
        rows += wrapped(f"{part.node.name}: {plan.backend} on {where}, with {part.python}", width, "", _label("probe"))
    rows += wrapped(", ".join(map(size_text, plan.sizes)), width, "", _label("sizes"))
    return rows + [
        row for text in [*plan.warnings, plan.busy] for row in wrapped(text, width, "", _label("warning", "warn"))
    ]


def fix_offer_lines(fix: Fix | None, width: int) -> list[Line]:
    return (
        wrapped(f"{', '.join(fix.edits)}: press s to stage it and check again", width, "accent", _label("fix"))
        if fix
        else []
    )
