"""The Live pane's side column, on a wide screen."""

from textual.app import ComposeResult

from servedeck.tui.render import launch, live
from servedeck.tui.render.predicted import can_compare, predicted_lines
from servedeck.tui.render.text import dim
from servedeck.tui.session import Session
from servedeck.tui.widgets.reused_lines import Column
from servedeck.tui.widgets.text_view import TextView


class SidePanels(Column):
    def __init__(self) -> None:
        super().__init__()
        self._times = TextView("Launch times", id="launch-times")
        self._since = TextView("Changes", id="since")
        self._flags = TextView("Flags", id="flags")
        self._memory = TextView("Memory", id="predicted")
        self._build = TextView("Build", id="build")
        self._host = TextView("Host", id="host")

    def compose(self) -> ComposeResult:
        yield self._times
        yield self._flags
        yield self._since
        yield self._memory
        yield self._build
        yield self._host

    def redraw(self, session: Session) -> None:
        node = session.node.state
        server = session.server
        run = session.run
        earlier = session.archive.run_list.before(run) if run else None
        self._host.display = node.link != "url"
        self._host.show(live.host_lines, None if node.stale else node.host)
        self._since.display = earlier is not None
        self._build.display = bool(run and run.versions) and self.app.size.height > 40
        self._flags.display = server is not None
        self._times.display = bool(server and server.phase_s and server.state in ("starting", "failed"))
        self._memory.display = server is not None and can_compare(server.record.predicted, server.report)
        if server and self._memory.display:
            self._memory.show(predicted_lines, server.record.predicted, server.report)
        if run and earlier:
            self._since.set_titles(f"Since run {earlier.number}")
            self._since.show(live.since_lines, run, earlier)
        if run:
            self._build.show(live.build_lines, run)
        if server:
            self._flags.set_titles("Flags", [dim("* chosen by the engine")])
            self._flags.show(live.flag_lines, server.engine, server.argv, server.report.effective)
        if server and self._times.display:
            good = session.archive.last_good
            self._times.set_titles("Launch times", [dim(f"in brackets: run {good.number}")] if good else None)
            self._times.show(launch.phase_table, server, good.summary.phase_s if good else {})
