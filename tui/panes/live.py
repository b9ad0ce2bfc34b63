"""The Live pane. What leads depends on where the server is in its life: the launch, the failure or the traffic."""

from typing import Literal

from textual.app import ComposeResult
from textual.binding import Binding
from textual.widget import Widget

from servedeck.backends.nodes.server import Server
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.nodes.unfinished import unfinished
from servedeck.backends.protocol.cause_names import cause_name
from servedeck.backends.protocol.readings import URL_SERVER
from servedeck.backends.protocol.report import Fix
from servedeck.backends.runs.time_left import time_left
from servedeck.profiles.errors import ServedeckError
from servedeck.tui import keymap
from servedeck.tui.panes.live_failure import FailurePanels
from servedeck.tui.panes.live_side import SidePanels
from servedeck.tui.panes.live_traffic import RecentPanels, Tiles, TrafficPanels
from servedeck.tui.panes.pane import REPORT_WIDTH, Pane
from servedeck.tui.render import gpu_panel, launch, live, notices
from servedeck.tui.render.headlines import serving_headlines, starting_headlines
from servedeck.tui.render.logs import NO_LOG_FILE, log_line, merge_by_time
from servedeck.tui.render.text import Line, line, rule, wrapped
from servedeck.tui.session import Session
from servedeck.tui.widgets.reused_lines import Column, Row
from servedeck.tui.widgets.text_view import TailView, TextView

Stage = Literal["idle", "starting", "failed", "serving", "zoomed"]
TAIL_ROWS = 60
MOST_SINGLE_GPUS = 4
"""The most GPUs that get a row each on a short screen. More are shown two to a row."""


class LivePane(Pane):
    BINDINGS = [
        *keymap.bindings(keymap.OF_PANE["Live"]),
        Binding("j,down", "move(1)", show=False),
        Binding("k,up", "move(-1)", show=False),
        Binding("pagedown,end", "move(20)", show=False),
        Binding("pageup,home", "move(-20)", show=False),
    ]

    shows_presences = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._is_zoomed = False
        self._summary = TextView(id="summary", focusable=True)
        self._story = TextView(id="story")
        self._tiles = Tiles()
        self._notices = TextView(id="notices")
        self._main = Column(id="live-main")
        self._failure = FailurePanels()
        self._launch = TextView("Launch", id="launch")
        self._traffic = TrafficPanels()
        self._gpus = TextView("GPUs", id="gpus")
        self._log_tail = TailView("Log", id="log-tail")
        self._recent = RecentPanels()
        self._side = SidePanels()

    def compose(self) -> ComposeResult:
        yield self._summary
        yield self._story
        yield self._tiles
        with Row(id="live-columns"):
            with self._main:
                yield self._notices
                yield self._failure
                yield self._launch
                yield self._traffic
                yield self._gpus
                yield self._log_tail
            yield self._side
        yield self._recent

    @property
    def keyboard_target(self) -> Widget:
        """It never scrolls, so the keys pass on to the pane. Focusing the pane itself would restyle all of it."""
        return self._summary

    @property
    def shows_activity(self) -> bool:
        return self._recent.display

    # Drawing

    def _stage(self, server: Server | None) -> Stage:
        if self._is_zoomed:
            return "zoomed"
        if server is None or server.state == "stopped":
            return "idle"
        if server.report.failure:
            return "failed"
        has_served = server.state == "ready" or server.status.ready_at is not None or server.id == URL_SERVER
        return "serving" if has_served else "starting"

    def redraw(self) -> None:
        session = self.session
        node = session.node.state
        server = session.server
        stage = self._stage(server)
        rolled_back = None if self._is_zoomed else session.rolled_back
        self._arrange(stage, server, has_rolled_back=rolled_back is not None)
        self._summary.show(self._summary_lines)
        self._notices.show(self._notice_lines)
        self._story.show(notices.story_lines, self.app.options.stories.get(server.name, "") if server else "")
        self._draw_gpus(node, server)
        if self._side.display:
            self._side.redraw(session)
        if self._log_tail.display:
            self._log_tail.show(self._log_lines)
        if self._failure.display and server:
            self._failure.redraw(server, rolled_back)
        if server and stage == "serving":
            self._draw_serving(node, server)
        elif server and stage == "starting":
            self._draw_launch(node, server)
        elif stage == "idle":
            self._launch.set_titles("Server")
            self._launch.show(self._idle_lines)

    def _arrange(self, stage: Stage, server: Server | None, has_rolled_back: bool) -> None:
        """A failure that was rolled back takes the room of the returning server's figures."""
        main = self.app.main
        has_room = main.is_tall or not has_rolled_back
        has_story = server is not None and server.name in self.app.options.stories
        self._story.display = has_story and stage != "zoomed" and not main.is_cramped
        self._tiles.display = main.is_large and stage in ("starting", "serving") and not has_rolled_back
        self._failure.display = stage == "failed" or has_rolled_back
        self._launch.display = stage == "idle" or (stage == "starting" and has_room)
        self._traffic.display = stage == "serving" and has_room
        has_log = server is not None and not self.session.node.spec.url
        is_crowded = self._failure.display and not main.is_tall
        self._log_tail.display = has_log and stage in ("idle", "starting", "failed") and not is_crowded
        self._recent.display = stage == "serving" and main.is_tall and not has_rolled_back
        self._side.display = main.is_wide and stage != "zoomed"

    def _summary_lines(self, width: int) -> list[Line]:
        node = self.session.node.state
        server = self.session.server
        address = live.address_line(node, server, self.app.forwards.port_of(server) if server else None)
        if self._side.display:
            return [address]
        rows = [live.with_host_load(address, node, width)]
        run = self.session.run
        earlier = self.session.archive.run_list.before(run) if run else None
        if server and not (self._is_zoomed or self._failure.display):
            flags = live.key_flags_line(server, width)
            changes = live.since_line(run, earlier) if run and earlier else []
            has_room = self._traffic.display or self.app.main.is_tall
            rows += [flags, changes] if has_room else [changes or flags]
        return [row for row in rows if row]

    def _notice_lines(self, width: int) -> list[Line]:
        session = self.session
        node = session.node.state
        server = session.server
        rows = notices.node_notices(node, width)
        if server is None or self._is_zoomed:
            return rows
        if len(server.deployment_addresses) > 1 or server.stop:
            half_done = None if self.app.jobs.current else unfinished(session.fleet).get(server.name)
            if half_done:
                rows += notices.notice(f"{half_done} Press R to finish the restart.", width, "warn")
        rows += notices.server_notices(server, session.deployment_servers, node.stale, width)
        rows += notices.sharing_lines(node, server, width)
        if self._traffic.display and not (self._recent.display or self.app.main.is_cramped):
            rows += launch.hint_lines(server.report.hints, width, limit=1)
        return rows

    def _idle_lines(self, width: int) -> list[Line]:
        session = self.session
        if session.node.state.age_s is None and not session.opened:
            return wrapped("Not connected." if session.node.error else "Connecting…", width, "dim")
        if server := session.server:
            return wrapped(f"It is not running: {server.note}. Press R to start it again.", width, "dim")
        port = session.port if session.node.servers else None
        rows = wrapped(notices.no_server_text(session.opened.name if session.opened else "", port), width, "dim")
        runs = session.archive.run_list.runs
        if session.opened and runs and runs[0].summary.state == "failed":
            cause = cause_name(runs[0].summary.cause or "unknown")
            text = f"Its last launch, run {runs[0].number}, failed: {cause}. Press 4 to open it."
            rows += wrapped(text, width, "bad")
        return rows

    def _gpu_view(self, node: NodeState, server: Server | None) -> gpu_panel.GpuView:
        """A tall screen has room for the other node of a deployment."""
        nodes = [node]
        if self.app.main.is_tall or self._is_zoomed:
            others = {peer.node for peer in self.session.deployment_servers} - {node.name}
            nodes += [self.session.fleet.node(name).state for name in sorted(others)[:1]]
        return gpu_panel.GpuView(tuple(nodes), server.launch_id if server else None, self._is_zoomed)

    def _draw_gpus(self, node: NodeState, server: Server | None) -> None:
        main = self.app.main
        draw = gpu_panel.gpu_rows
        if self._is_zoomed:
            draw = gpu_panel.gpu_details
        elif node.gpus and self._failure.display and not main.is_tall:
            draw = gpu_panel.gpu_strip
        elif len(node.gpus) > MOST_SINGLE_GPUS and not main.is_tall:
            draw = gpu_panel.gpu_pairs
        self._gpus.display = node.link != "url"
        self._gpus.set_class(draw is gpu_panel.gpu_strip and not main.is_cramped, "-strip")
        if draw is gpu_panel.gpu_strip:
            self._gpus.set_titles("GPUs: GiB used; z shows more")
        else:
            legend = gpu_panel.memory_legend(is_brief=not main.is_wide) if node.gpus else None
            self._gpus.set_titles("GPUs", legend)
        self._gpus.show(draw, self._gpu_view(node, server))

    def _draw_launch(self, node: NodeState, server: Server) -> None:
        left = time_left(server, self.session.archive.run_list.runs)
        self._launch.set_titles("Launch")
        self._launch.show(launch.launch_lines, server, left, 3 if self.app.main.is_tall else 1)
        if self._tiles.display:
            self._tiles.show_headlines(starting_headlines(server, node.gpus_of(server), left))

    def _draw_serving(self, node: NodeState, server: Server) -> None:
        headlines = serving_headlines(server, node.stale)
        if self._tiles.display:
            self._tiles.show_headlines(headlines)
        if self._traffic.display:
            self._traffic.redraw(node, server, None if self._tiles.display else headlines)
        if self._recent.display:
            self._recent.redraw(self.session.node, server)

    def _log_lines(self, width: int) -> list[Line]:
        servers = self.session.logged_servers
        if not servers:
            return wrapped(NO_LOG_FILE, width, "dim")
        watches = {name: self.session.fleet.node(one.node).watches[one.id] for name, one in servers.items()}
        rows = merge_by_time({source: watch.rows.current() for source, watch in watches.items()}, TAIL_ROWS)
        return [log_line(row, source) for source, row in rows]

    def report(self) -> tuple[list[Line], None]:
        node = self.session.node.state
        server = self.session.server
        rows = [rule("GPUs", REPORT_WIDTH), *gpu_panel.gpu_rows(self._gpu_view(node, server), REPORT_WIDTH)]
        if server is None:
            return rows, None
        rows = launch.report_lines(server.report, server.phase_s, server.engine, REPORT_WIDTH) + rows
        rows += [rule("Command", REPORT_WIDTH), *wrapped(" ".join(server.argv), REPORT_WIDTH)]
        if run := self.session.run:
            rows += [rule("Build", REPORT_WIDTH), *live.build_lines(run, REPORT_WIDTH)]
        return [*rows, rule("Log", REPORT_WIDTH), *self._log_lines(REPORT_WIDTH)[-30:]], None

    # Keys

    def _offered_fix(self) -> Fix | None:
        if self._failure.display:
            return self._failure.highlighted_fix
        server = self.session.server
        return server.bottleneck.fix if server and server.bottleneck else None

    def _has_failure(self) -> bool:
        session = self.session
        return session.rolled_back is not None or any(one.report.failure for one in session.deployment_servers)

    def can_act(self) -> dict[str, bool]:
        fix = self._offered_fix()
        return {
            "stage_fix": bool(fix and fix.edits),
            "show_error": self._has_failure(),
            "leave_live": self._is_zoomed or self.session.rolled_back is not None,
        }

    def action_move(self, rows: int) -> None:
        """Steps through the fixes as far as there are any, and otherwise scrolls."""
        if not (self._failure.display and abs(rows) == 1 and self._failure.move_highlight(rows)):
            self._main.scroll_relative(y=rows, animate=False, immediate=True)

    def action_zoom(self) -> None:
        self._is_zoomed = not self._is_zoomed

    async def action_leave_live(self) -> None:
        if self._is_zoomed:
            self._is_zoomed = False
        elif failure := self.session.rolled_back:
            self.session.close_failure(failure)
        else:
            await self.app.main.show_pane("Servers")

    def action_stage_fix(self) -> None:
        from servedeck.tui.actions.fixes import stage

        fix = self._offered_fix()
        if fix is None:
            raise ServedeckError("There is no fix to stage here.")
        if not fix.edits:
            raise ServedeckError("That fix is not an edit to the profile, so it cannot be staged.")
        stage(self.app, fix)

    async def action_show_error(self) -> None:
        from servedeck.tui.panes.log import show_log_pane

        if not self._has_failure():
            raise ServedeckError("This server has not failed. Press 3 for its log.")
        failure = self.session.rolled_back
        log = await show_log_pane(self.app)
        if failure:
            log.open_run(self.session.fleet.node(failure.node), failure.run)
        else:
            log.action_first_error()

    def action_show_stacks(self) -> None:
        server = self.session.require_server()
        if not server.alive:
            raise ServedeckError(f"{server.label} is not running.")
        self.app.start(self._show_stacks(server))

    async def _show_stacks(self, server: Server) -> None:
        from servedeck.backends.operations.logs import stacks

        with self.app.working("reading the stacks of", cancellable=True):
            dumps = await stacks(self.session.fleet.node(server.node), server)

        def draw(width: int) -> list[Line]:
            rows = []
            for dump in dumps:
                rows += [rule(f"{dump.process.title} {dump.process.pid}", width), *map(line, dump.text.splitlines())]
            return rows

        await self.app.show("Stacks", draw)
