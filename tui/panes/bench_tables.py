"""Reads the Bench pane's table of experiments."""

from typing import TYPE_CHECKING

from servedeck.backends.measure.table import Table
from servedeck.backends.measure.table_reading import Compared, read_table
from servedeck.backends.runs.lookup import RunList
from servedeck.backends.runs.speeds import LoadChoice
from servedeck.profiles.errors import ServedeckError
from servedeck.profiles.model import Profile
from servedeck.tui.archive import Archive
from servedeck.tui.bench_state import BenchState
from servedeck.tui.session import Session

if TYPE_CHECKING:
    from servedeck.tui.app import Console


class TableReader:
    """Keeps each server's table, and reads it again when its runs, its profile or the chosen load change."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.run_to_highlight: int | None = None
        """The run that has just been measured, once the table has it. The pane clears this."""
        self._tables: dict[int, Table] = {}
        """By the id of their archive."""
        self._compared: dict[str, Compared] = {}
        """By node, the answers that have been compared so far."""
        self._run_list: RunList | None = None
        self._read_for: object = None
        self._readings = 0

    @property
    def table(self) -> Table | None:
        return self._tables.get(id(self.session.lead_archive))

    def load(self, app: "Console") -> None:
        archive = self.session.lead_archive
        draft = self.session.draft
        if draft is None or archive.of is None or not archive.is_loaded:
            return
        self.session.follow_file(draft)
        bench = self.session.bench
        read_for = (draft.saved, bench.shown_load, bench.run_to_highlight)
        if archive.run_list is not self._run_list or read_for != self._read_for:
            self._run_list = archive.run_list
            self._read_for = read_for
            self._readings += 1
            app.start(self._read(archive, bench, draft.saved, self._readings))

    async def _read(self, archive: Archive, bench: BenchState, saved: Profile, reading: int) -> None:
        """Of two readings that overlap, the later one counts."""
        assert archive.of
        load = bench.shown_load
        new_run = bench.run_to_highlight
        wanted = LoadChoice(load.concurrency, workload_id=load.workload_id, slo=load.slo) if load else None
        compared = self._compared.setdefault(archive.node.name, {})
        try:
            table = await read_table(archive.node, archive.of, saved, wanted, compared)
        except ServedeckError:  # it is read again with the node's next news
            table = None
        if reading != self._readings:
            return
        if table:
            self._tables[id(archive)] = table
        if new_run and new_run == bench.run_to_highlight:
            self.run_to_highlight = new_run
            bench.run_to_highlight = None
