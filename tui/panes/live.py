"""The Live pane: GPUs, the launch or the traffic, and the cause after a failure."""

from typing import TYPE_CHECKING

from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.nodes.unfinished import unfinished
from servedeck.backends.protocol.report import Fix
from servedeck.backends.runs.history import open_run
from servedeck.profiles.errors import ServedeckError
from servedeck.tui.chrome import activity_line
from servedeck.tui.host import Host
from servedeck.tui.panes import live_sides
from servedeck.tui.panes.pane import REPORT_WIDTH, Pane
from servedeck.tui.render import gpus, launch, traffic
from servedeck.tui.render.logs import log_line, merged
from servedeck.tui.render.runs import changes_text, outcome
from servedeck.tui.render.text import Line, dim, line, rule, side_by_side, wrapped

if TYPE_CHECKING:
    from servedeck.backends.protocol.results import StoredResult

WIDE, TALL = 150, 34
LEFT, RIGHT = 29, 42
MANY_NODES = 4


def _peer_failure(peer: Server, in_view: Server) -> str:
    summary = peer.report.failure.summary if peer.report.failure else ""
    key = "s" if peer.node == in_view.node else "]"
    return f"The {peer.record.role or 'member'} on {peer.node}:{peer.port} failed. {summary} {key} leads to it."


class LivePane(Pane):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.overview = len(self.session.nodes) > MANY_NODES and not self.session.fleet.simulated
        self.zoomed = False
        self._clickable: list[NodeState] = []

    @property
    def has_many(self) -> bool:
        return self.session.has_many

    @property
    def is_running(self) -> bool:
        return bool(self.session.server and self.session.server.alive)

    @property
    def has_failure(self) -> bool:
        return self.session.failed_server is not None or self.has_rolled_back

    @property
    def has_rolled_back(self) -> bool:
        return self.session.rolled_back is not None

    @property
    def _fixes(self) -> tuple[Fix, ...]:
        source = self.session.rolled_back or self.session.server
        return source.report.fixes if source else ()

    @property
    def has_fix(self) -> bool:
        return any(fix.edits for fix in self._fixes)

    def _ordered(self) -> list[NodeState]:
        return sorted((node.state for node in self.session.nodes), key=lambda node: not gpus.has_trouble(node))

    def _node_rows(self, nodes: list[NodeState]) -> list[Line]:
        name_width = min(24, max(len(node.name) for node in self.session.nodes))
        return [gpus.node_row(node, name_width) for node in nodes]

    def draw(self, width: int, height: int) -> list[Line]:
        node, server = self.session.node.state, self.session.server
        self._clickable = []
        if self.overview:
            return [
                rule("Nodes", width, dim("trouble first")),
                *self.listed(self._node_rows(self._ordered()), width, height - 1, 1),
            ]
        if self.zoomed:
            return self.scrolled(gpus.gpu_section([node], width) + gpus.gpu_details(node, width), width, height)
        if width >= WIDE and height >= TALL:
            return self._wide(node, server, width, height)
        top = self._trouble(node, width) + self._state(node, server, width, 1) + self._rolled_back(width)
        cards = self._gpus([node], width)
        if server and (server.report.failure or self.has_rolled_back) and len(top) + len(cards) > height:
            cards = self._released(node, server, width)
        rows = top + cards
        rows += live_sides.key_flags(server, width) if server and server.state == "ready" and len(rows) < height else []
        others = [other for other in self._ordered() if other.name != node.name]
        for section in (
            self._since(server, width),
            [rule("Other nodes", width), *self._node_rows(others)] * (0 < len(others) < MANY_NODES),
        ):
            rows += section if len(rows) + len(section) <= height else []
        return rows + self._log(width, height - len(rows))

    def _wide(self, node: NodeState, server: Server | None, width: int, height: int) -> list[Line]:
        middle = width - LEFT - RIGHT - 6
        together = {peer.node for peer in self.session.deployment_servers} | {node.name}
        nodes = [n.state for n in self.session.nodes if n.name in together or len(self.session.nodes) == 2][:2]
        centre = self._trouble(node, middle) + self._state(node, server, middle, 4) + self._rolled_back(middle)
        centre += self._gpus(nodes if node.name in [n.name for n in nodes] else [node], middle) + self._since(
            server, middle
        )
        left, self._clickable = live_sides.left(self.session, LEFT)
        right = live_sides.right(self.session, RIGHT)
        upper = min(height - 9, max(len(centre), len(left), len(right)))
        entries = sorted(
            ((entry, n.state) for n in self.session.nodes[:16] for entry in n.state.activity),
            key=lambda pair: pair[0].time,
        )
        recent = [
            [*activity_line(entry, n.utc_offset), dim(f" on {n.name}" * self.has_many)] for entry, n in entries[-3:]
        ]
        activity = [rule("Activity", width), *recent] if recent else []
        log_height = height - upper - len(activity)
        log = self._log(width, log_height)
        return [
            *side_by_side([(left, LEFT), (centre, middle), (right, RIGHT)], upper),
            *log,
            *([] for _ in range(log_height - len(log))),
            *activity,
        ]

    def _gpus(self, nodes: list[NodeState], width: int) -> list[Line]:
        return [] if nodes[0].error and nodes[0].age_s is None else gpus.gpu_section(nodes, width)

    def _trouble(self, node: NodeState, width: int) -> list[Line]:
        rows = [rule("Connection", width), *wrapped(node.error.replace("\n", " "), width, "bad")] if node.error else []
        rows += wrapped(node.disk_note or "", width, "bad")
        server = self.session.server
        half_done = unfinished(self.session.fleet).get(server.name) if server and not self.host.job else None
        return rows + wrapped(f"{half_done} R goes on." if half_done else "", width, "warn")

    def _state(self, node: NodeState, server: Server | None, width: int, hints: int) -> list[Line]:
        if server is None:
            advice = "No server here. Press o to open or make a profile, or paste a launch command."
            return [rule("Server", width), *wrapped(advice, width, "dim")] if node.age_s is not None else []
        report, good = server.report, self.session.last_good
        chain = launch.phase_chain(report, server.phase_s, list(server.engine.log.landmarks), width)
        note = wrapped(server.note, width, "dim" if server.state != "unknown" else "warn")
        if not server.alive and server.processes:
            left = ", ".join(f"{process.title} ({process.pid})" for process in server.processes[:4])
            note = wrapped(f"Left over: {left}. X ends them.", width, "warn")
        for peer in self.session.deployment_servers:
            if peer.state == "failed" and peer.full_id != server.full_id:
                note += wrapped(_peer_failure(peer, server), width, "bad")
        if report.failure:
            self.cursor = min(self.cursor, max(0, len(report.fixes) - 1))
            still = note if server.present or server.missed_its_rollback else []
            return [
                rule("Launch", width),
                chain,
                *still,
                *launch.cause(report, width),
                *launch.fixes(report, width, self.cursor),
            ]
        if server.state == "starting":
            usual = good.summary.phase_s.get(report.phase) if good and report.phase else None
            return [
                rule("Launch", width),
                chain,
                *launch.progress(server, usual, width),
                *note,
                *launch.hints(report, width, hints),
            ]
        if server.state == "stopped":
            return [
                rule("Server", width),
                *wrapped(f"It is not running: {server.note}. R starts it again.", width, "dim"),
                *(note if server.processes else []),
            ]
        pool = launch.pool_text(report)
        figures = launch.serving(server, width, node.stale) if server.state != "unknown" else []
        if not node.stale:
            brief = traffic.brief_line(server.traffic)
            figures = [*traffic.health_lines(server, width), *figures, *([brief] if brief else [])]
        return [
            rule("Serving", width, dim(" · ".join(filter(None, [server.engine.title, f"port {server.port}", pool])))),
            *figures,
            *note,
            *launch.hints(report, width, hints),
        ]

    def _rolled_back(self, width: int) -> list[Line]:
        failure, server = self.session.rolled_back, self.session.server
        if failure is None or server is None:
            return []
        self.cursor = min(self.cursor, max(0, len(failure.report.fixes) - 1))
        progress = "is back" if server.state == "ready" else "is coming back"
        return [
            *wrapped(f"Run {failure.run} failed, and the server that it stopped {progress}.", width, "warn"),
            *launch.cause(failure.report, width),
            *launch.fixes(failure.report, width, self.cursor),
        ]

    def _released(self, node: NodeState, server: Server, width: int) -> list[Line]:
        free = sum(not gpu.holders for gpu in node.gpus)
        return [line(dim(f" GPUs free of any process: {free}/{len(node.gpus)}  (z shows them)"))] if node.gpus else []

    def _since(self, server: Server | None, width: int) -> list[Line]:
        run = self.session.run
        earlier = self.session.archive.run_list.before(run) if run else None
        if not (run and earlier and server):
            return []
        text = changes_text(run.changes_since(earlier)) or "the same flags and variables"
        return [rule(f"Since run {earlier.number}", width, outcome(earlier)), *wrapped(text, width)[:2]]

    def _log(self, width: int, height: int) -> list[Line]:
        servers = self.session.logged_servers
        if height < 2 or not self.session.server or self.session.node.spec.url:
            return []
        if not servers:
            return [
                rule("Log", width),
                *wrapped("Its output goes to no file. After a restart from here, it does.", width, "dim"),
            ]
        watches = {name: self.session.fleet.node(one.node).watches[one.id] for name, one in servers.items()}
        rows = merged({source: watch.rows.current() for source, watch in watches.items()}, height - 1)
        return [rule("Log", width, dim("ranks folded")), *(log_line(row, source) for source, row in rows)]

    def click(self, x: int, y: int) -> None:
        if self.overview:
            super().click(x, y)
            self.open_node()
        elif x < LEFT and 0 < y <= len(self._clickable):
            self.session.show(self.session.fleet.node(self._clickable[y - 1].name))

    def report(self) -> "tuple[list[Line], StoredResult | None]":
        node, server = self.session.node.state, self.session.server
        rows = gpus.gpu_section([node], REPORT_WIDTH)
        if server:
            rows = (
                launch.report_lines(server.report, server.phase_s, list(server.engine.log.landmarks), REPORT_WIDTH)
                + rows
            )
            rows += [
                rule("Command", REPORT_WIDTH),
                *wrapped(" ".join(server.argv), REPORT_WIDTH),
                *live_sides.build(self.session, REPORT_WIDTH),
            ]
        return rows + self._log(REPORT_WIDTH, 30), None

    def toggle_overview(self) -> None:
        self.overview, self.zoomed, self.cursor = not (self.overview or self.zoomed), False, 0

    def open_node(self) -> None:
        nodes = self._ordered()
        self.session.show(self.session.fleet.node(nodes[min(self.cursor, len(nodes) - 1)].name))
        self.overview, self.cursor = False, 0

    def zoom(self) -> None:
        self.zoomed, self.cursor = not self.zoomed, 0

    def stage_fix(self) -> None:
        from servedeck.backends.operations import staging

        failure = self.session.rolled_back
        failed = failure or self.session.server
        draft = self.session.draft_of_failure(failure) if failure else self.session.draft
        assert failed and draft
        fix = self._fixes[min(self.cursor, len(self._fixes) - 1)]
        if not fix.edits:
            raise ServedeckError("That fix lies outside the profile. j and k choose another.")
        staging.stage_fix(draft, fix, failed.record.role)
        self.host.say(f"Staged {', '.join(fix.edits)}. R restarts with it.", "good")

    def close_failure(self) -> None:
        self.session.close_failure()

    async def show_error(self) -> None:
        if failure := self.session.rolled_back:
            run = await open_run(self.session.fleet.node(failure.node), failure.run)
            self.session.show(self.session.fleet.node(failure.node))
            self.host.show_pane("Log").show_run(run)
        else:
            self.host.show_pane("Log").first_error()

    async def show_stacks(self) -> None:
        from servedeck.backends.operations.logs import stacks

        assert self.session.server
        with self.host.working("reading the stacks", cancellable=True):
            dumps = await stacks(self.session.node, self.session.server)

        def draw(width: int) -> list[Line]:
            return [
                row
                for dump in dumps
                for row in [rule(f"{dump.process.title} {dump.process.pid}", width), *map(line, dump.text.splitlines())]
            ]

        await self.host.show("Stacks", draw)
