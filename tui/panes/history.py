"""The History pane: what the server in view did over the last 15 minutes to 30 days."""

import math
import time
from dataclasses import dataclass

from textual.app import ComposeResult
from textual.containers import Grid, Horizontal
from textual.events import Click
from textual.widget import Widget

from servedeck.backends.nodes.server import Server
from servedeck.backends.protocol.alerts import ServerEvent
from servedeck.backends.protocol.operations.runs import RunsOf
from servedeck.backends.protocol.traffic import Period
from servedeck.backends.serving.history import History, read_span
from servedeck.profiles.errors import ServedeckError
from servedeck.tui import keymap
from servedeck.tui.panes.log import show_log_pane
from servedeck.tui.panes.pane import REPORT_WIDTH, Pane
from servedeck.tui.render.chart import Chart
from servedeck.tui.render.events import EVENT_STYLES
from servedeck.tui.render.history import cursor_lines, event_list, history_lines, span_at_column, span_line
from servedeck.tui.render.text import Line, as_text, clock, dim
from servedeck.tui.render.traffic_charts import count_label, first_token_limit_ms, history_charts
from servedeck.tui.session import Session
from servedeck.tui.widgets.chart import ChartView
from servedeck.tui.widgets.text_view import TextView

HOUR_S = 3600
DAY_S = 86400
LONGEST_PAUSE_S = 60
PERIODS_A_STEP = 6


@dataclass(frozen=True)
class TimeSpan:
    name: str
    seconds: int
    step_s: int
    """The cursor moves in steps of this length, and the figures under it cover one step."""


SPANS = (
    TimeSpan("15 min", 900, 10),
    TimeSpan("1 hour", HOUR_S, 60),
    TimeSpan("6 hours", 6 * HOUR_S, 300),
    TimeSpan("24 hours", DAY_S, 1800),
    TimeSpan("7 days", 7 * DAY_S, 3 * HOUR_S),
    TimeSpan("30 days", 30 * DAY_S, 12 * HOUR_S),
)
ONE_DAY = next(span for span in SPANS if span.seconds == DAY_S)


@dataclass(frozen=True)
class _Wanted:
    node: str
    of: RunsOf
    span: TimeSpan
    until: float | None
    """None while it ends in the present."""


def _severity(event: ServerEvent) -> int:
    """Of several events in one place, the most severe is shown."""
    return {"bad": 2, "warn": 1}.get(EVENT_STYLES.get(event.kind, ""), 0)


class HistoryPane(Pane):
    BINDINGS = keymap.bindings(keymap.OF_PANE["History"])

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._spans = TextView(id="spans", focusable=True)
        self._charts = [ChartView(id=f"history-{number}") for number in range(4)]
        self._figures = TextView("At the cursor", id="at-cursor")
        self._events = TextView("Events", id="events")
        self._span = ONE_DAY
        self._has_chosen_span = False
        self._until: float | None = None
        self._cursor: float | None = None
        """None while it is on the present."""
        self._shows_second_pair = False
        self._asked: _Wanted | None = None
        self._asked_at = 0.0
        self._history: History | None = None
        self._steps: list[Period] = []
        self._problem = ""

    def compose(self) -> ComposeResult:
        yield self._spans
        yield Grid(*self._charts, id="history-charts")
        with Horizontal(id="history-details"):
            yield self._figures
            yield self._events

    @property
    def keyboard_target(self) -> Widget:
        return self._spans

    # Loading

    def load(self) -> None:
        node = self.session.node
        of = self.session.archive.of
        if of is None or node.spec.url:
            self._asked = None
            self._take(None, "A URL has no history." if node.spec.url else "There is no server here.")
            return
        if node.state.age_s is None:
            return
        if self._asked and (self._asked.node, self._asked.of) != (node.name, of):
            self._take(None, "")
        if not self._has_chosen_span and self._cursor is None:
            self._span = self._fitting_span()
        wanted = _Wanted(node.name, of, self._span, self._until)
        is_old = self._until is None and time.monotonic() - self._asked_at > min(self._span.step_s, LONGEST_PAUSE_S)
        if wanted != self._asked or is_old:
            self._asked = wanted
            self._asked_at = time.monotonic()
            self.app.start(self._read(wanted))

    def _fitting_span(self) -> TimeSpan:
        """A day, or less for a server that is younger."""
        run_list = self.session.archive.run_list
        if not run_list.runs or run_list.total > len(run_list.runs):
            return ONE_DAY
        age_s = self.session.node.now() - run_list.runs[-1].record.started
        return next(span for span in SPANS if span.seconds >= min(age_s, DAY_S))

    async def _read(self, wanted: _Wanted) -> None:
        since, until = self._window()
        most_periods = wanted.span.seconds // wanted.span.step_s * PERIODS_A_STEP
        try:
            history = await read_span(self.session.fleet.node(wanted.node), wanted.of, since, until, most_periods)
        except ServedeckError as error:
            if wanted == self._asked:
                self._take(None, error.problem)
        else:
            if wanted == self._asked:
                self._take(history, "Nothing was recorded in this time.")

    def _take(self, history: History | None, why_empty: str) -> None:
        self._history = history
        self._steps = history.in_steps(self._span.step_s) if history else []
        self._problem = why_empty

    # The window and the cursor

    def _step_start(self, moment: float) -> float:
        """On the node's clock, as the steps of a history are."""
        offset = self.session.node.hello.utc_offset
        return (moment + offset) // self._span.step_s * self._span.step_s - offset

    def _window(self) -> tuple[float, float]:
        until = self._step_start(self._until or self.session.node.now()) + self._span.step_s
        return until - self._span.seconds, until

    def _cursor_time(self) -> float:
        if self._cursor is not None:
            return self._cursor
        latest = self._steps[-1] if self._steps else None
        return (latest.start + latest.end) / 2 if latest else self.session.node.now()

    def _periods_at_cursor(self) -> list[Period]:
        start = self._step_start(self._cursor_time())
        end = start + self._span.step_s
        within = [one for one in self._steps if start <= (one.start + one.end) / 2 < end]
        return within or [one for one in self._steps if one.start < end and one.end > start]  # idle ones are long

    @property
    def _events_in_span(self) -> tuple[ServerEvent, ...]:
        return tuple(self._history.events) if self._history else ()

    def _events_in_step(self) -> tuple[ServerEvent, ...]:
        start = self._step_start(self._cursor_time())
        return tuple(event for event in self._events_in_span if start <= event.time < start + self._span.step_s)

    def _move_cursor(self, moment: float) -> None:
        """The window moves with it where it would leave."""
        now = self.session.node.now()
        self._cursor = max(now - SPANS[-1].seconds, min(moment, now))
        self._figures.scroll_home(animate=False)
        since, until = self._window()
        if not since <= self._cursor < until:
            self._centre()

    def _centre(self) -> None:
        now = self.session.node.now()
        until = now if self._cursor is None else self._cursor + self._span.seconds / 2
        self._until = until if until < now else None

    # Drawing

    def redraw(self) -> None:
        since, until = self._window()
        names = [span.name for span in SPANS]
        self._spans.show(span_line, names, self._span.name, since, until, self.session.node.hello.utc_offset)
        self._draw_charts(since, until)
        self._draw_details()

    def _draw_charts(self, since: float, until: float) -> None:
        """A large screen has all four, a smaller one a pair, and a cramped one the first of that pair."""
        main = self.app.main
        server = self.session.server
        events = self._events_in_span
        in_window = sorted((event for event in events if since <= event.time < until), key=_severity)
        frame = Chart(
            title="",
            series=(),
            since=since,
            until=until,
            utc_offset=self.session.node.hello.utc_offset,
            label=count_label,
            why_empty=self._problem or "Loading…",
            cursor=self._cursor_time() if self._steps or events else None,
            marks=tuple((event.time, EVENT_STYLES.get(event.kind, "accent")) for event in in_window),
        )
        charts = history_charts(self._steps, frame, first_token_limit_ms(server) if server else None)
        pair = self._charts[2:] if self._shows_second_pair else self._charts[:2]
        shown = pair[:1] if main.is_cramped else pair
        for view, chart in zip(self._charts, charts, strict=True):
            view.display = main.is_large or view in shown
            view.plot(chart)

    def _draw_details(self) -> None:
        """Without room for the list of events, the one at the cursor is shown with the figures."""
        offset = self.session.node.hello.utc_offset
        cursor = self._cursor_time()
        here = self._events_in_step()
        marked = tuple(event for event in here if event.time == cursor) or here
        self._events.display = self.app.main.is_large
        self._events.show(event_list, self._events_in_span, marked, cursor, offset, self._events.size.height)
        event = None if self._events.display else max(marked, key=_severity, default=None)
        subtitle = []
        if event and len(here) > 1:
            subtitle = [dim(f"event {here.index(event) + 1} of {len(here)} here; n and N step")]
        start = self._step_start(cursor)
        form = "%H:%M:%S" if self._span.step_s < 60 else "%H:%M"
        title = f"{clock(start, offset, f'%a %b %d {form}')} to {clock(start + self._span.step_s, offset, form)}"
        self._figures.set_titles(title, subtitle)
        self._figures.show(cursor_lines, self._periods_at_cursor(), event, offset, self._advice(self.session.server))

    def _advice(self, server: Server | None) -> str:
        if server and server.serving and not server.serving.has_keeper and server.run:
            return f"Not being recorded. To record it, run `servedeck watch {server.node} --port {server.port}`."
        if self._history:
            return "Nothing was recorded then."
        return self._problem or "Reading…"

    def report(self) -> tuple[list[Line], None]:
        lines = history_lines(self._history, REPORT_WIDTH) if self._history else []
        return lines, None

    def can_act(self) -> dict[str, bool]:
        return {
            "other_charts": not self.app.main.is_large,
            "go_to_now": self._cursor is not None,
        }

    # Keys

    def action_earlier(self) -> None:
        self._move_cursor(self._cursor_time() - self._span.step_s)

    def action_later(self) -> None:
        self._move_cursor(self._cursor_time() + self._span.step_s)

    def on_chart_view_clicked(self, event: ChartView.Clicked) -> None:
        self._move_cursor(event.moment)
        self.app.update_now()

    def _change_span(self, step: int) -> None:
        position = SPANS.index(self._span) + step
        if not 0 <= position < len(SPANS):
            raise ServedeckError(f"{self._span.name} is the {'longest' if step > 0 else 'shortest'} span.")
        self._choose_span(SPANS[position])

    def on_click(self, event: Click) -> None:
        offset = event.get_content_offset(self._spans)
        name = span_at_column([span.name for span in SPANS], offset.x) if offset is not None else None
        if name and name in as_text(self._spans.lines):
            self._choose_span(next(span for span in SPANS if span.name == name))
            self.app.update_now()

    def _choose_span(self, span: TimeSpan) -> None:
        self._span = span
        self._has_chosen_span = True
        self._centre()
        self._take(self._history, "")

    def action_longer_span(self) -> None:
        self._change_span(1)

    def action_shorter_span(self) -> None:
        self._change_span(-1)

    def action_go_to_now(self) -> None:
        self._cursor = None
        self._until = None

    def action_other_charts(self) -> None:
        if self.app.main.is_large:
            raise ServedeckError("All four charts are on screen.")
        self._shows_second_pair = not self._shows_second_pair

    def _go_to_event(self, candidates: list[ServerEvent], direction: str) -> None:
        if not candidates:
            advice = "" if self._span == SPANS[-1] else " Press - for a longer one."
            raise ServedeckError(f"There is no {direction} event in this span.{advice}")
        self._move_cursor(candidates[0].time)

    def _events_to_choose_from(self) -> tuple[list[ServerEvent], list[ServerEvent]]:
        """The earlier and the later ones. Those in the cursor's step count as both, unless it is on one of them."""
        cursor = self._cursor_time()
        events = self._events_in_span
        here = self._events_in_step()
        both = () if any(event.time == cursor for event in here) else here
        earlier = [event for event in events if event.time < cursor or event in both]
        later = [event for event in events if event.time > cursor or event in both]
        return earlier, later

    def action_next_event(self) -> None:
        _, later = self._events_to_choose_from()
        self._go_to_event(later, "later")

    def action_previous_event(self) -> None:
        earlier, _ = self._events_to_choose_from()
        self._go_to_event(earlier[::-1], "earlier")

    async def action_open_log(self) -> None:
        """At the event that the cursor was moved to, or else at the start of its step."""
        cursor = self._cursor_time()
        start = self._step_start(cursor)
        events = self._events_in_span
        targets = [(one.run, one.time - 1) for one in events if one.time == cursor]
        targets += [(one.run, max(start, one.start)) for one in self._periods_at_cursor()]
        for run in self.session.archive.run_list.runs:  # one that was starting has no periods
            if run.record.started < start + self._span.step_s and (run.status.ended or math.inf) >= start:
                targets.append((run.number, start))
        for number, moment in targets:
            if number:
                (await show_log_pane(self.app)).open_run(self.session.node, number, moment)
                return
        raise ServedeckError("The server was not running then, so there is no log to open.")
