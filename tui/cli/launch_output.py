"""What the commands print of a plan, of a launch in progress, and of its outcome."""

import sys

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.phase_names import PHASE_NAMES
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.outcomes import Outcome
from servedeck.backends.operations.plans import Plan
from servedeck.backends.protocol.report import Progress, Report
from servedeck.profiles.errors import RefusedError, ServedeckError
from servedeck.tui.cli.printing import SayIfNew, say, show
from servedeck.tui.cli.prompts import confirm
from servedeck.tui.cli.shared_options import set_options_text
from servedeck.tui.render import launch
from servedeck.tui.render.plans import plan_lines
from servedeck.tui.render.predicted import predicted_lines
from servedeck.tui.render.text import Line, as_text, dim, line
from servedeck.tui.render.traffic import state_word


def fix_lines(plan: Plan) -> list[Line]:
    """Never wrapped, so that the options can be copied."""
    rows = []
    for fix in plan.fixes:
        rows.append(line(dim(" fix     "), (set_options_text(fix.edits), "accent"), dim(f"  {fix.why}")))
    return rows


async def approve(plan: Plan, yes: bool, force: bool, may_replace: bool) -> None:
    show(lambda width: [*plan_lines(plan, width), *fix_lines(plan)], err=True)
    if plan.refusal:
        raise RefusedError("Refused. Nothing was changed.")
    if plan.other_servers and not may_replace and (yes or not sys.stdin.isatty()):
        raise RefusedError(
            f"{plan.other_servers[0].label} is on that port, and was not launched from this profile. "
            "Nothing was changed.",
            "Add --replace to stop it.",
        )
    if plan.errors and not force:
        raise ServedeckError("A check failed. Nothing was changed.", "Correct it, or add --force.")
    await confirm(f"{plan.verb.capitalize()}?", yes)


def _progress_bar(report: Report) -> Progress | None:
    if report.phase == "weights":
        return report.shards
    return report.capture if report.phase == "graph_capture" else None


def _step_text(server: Server) -> str:
    if server.state == "unknown":
        return f"unknown {server.note}"
    if server.state != "starting":
        return server.state
    words = [PHASE_NAMES.get(server.report.phase or "", "starting")]
    if bar := _progress_bar(server.report):
        words += [f"{bar.done}/{bar.total}", bar.size]
    if server.note:
        words.append(f"({server.note})")
    return " ".join(word for word in words if word)


class Narrator:
    """Says a line for each step of a launch."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self._say_if_new = SayIfNew()
        self._quiet_minutes: dict[object, int] = {}

    def on_progress(self, servers: list[Server]) -> None:
        for server in servers:
            node = self.fleet.node(server.node).state
            minutes = int((server.quiet_s or 0) // 60) if server.state == "starting" else 0
            if node.disk_note:
                self._say_if_new(f"{server.node}: {node.disk_note}", server.node)
            if node.stale:
                lost = "the connection is lost; the launch goes on, and this command is reconnecting"
                self._say_if_new(f"{server.label}: {lost}", server.full_id)
            elif minutes and self._quiet_minutes.get(server.full_id) != minutes:
                self._quiet_minutes[server.full_id] = minutes
                say(as_text(launch.quiet_lines(server, 120)))
            elif server.settled:
                self._say_if_new(f"{server.label}: {_step_text(server)}".rstrip(), server.full_id)


def outcome_lines(outcome: Outcome, width: int) -> list[Line]:
    rows = []
    for server in outcome.servers:
        pid = f"  pid {server.pid}" if server.alive and server.pid else ""
        state = state_word(server)
        rows.append(line(f" {server.label}  ", state, dim(f"{pid}  {server.note}")))
    lead = outcome.lead
    if lead.state != "stopped":
        rows += launch.report_lines(lead.report, lead.phase_s, lead.engine, width)
        rows += predicted_lines(lead.record.predicted, lead.report, width)
    return rows
