"""The Probe pane: allreduce by size, NCCL variants and the GPU topology."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from textual.app import ComposeResult
from textual.widget import Widget

from servedeck.backends.measure import probe_pause
from servedeck.backends.measure.probe_plan import BusyError, ProbeOptions, plan_probe, read_topology
from servedeck.backends.measure.probe_run import run_probe
from servedeck.backends.measure.probe_variants import parse_variant, variant_text, variants_to_offer
from servedeck.backends.nodes.node import Node
from servedeck.backends.protocol.operations.measuring import FindProbes
from servedeck.backends.protocol.probe_results import ProbeResult, Topology
from servedeck.profiles.edits import Edit
from servedeck.profiles.errors import ServedeckError
from servedeck.tui import keymap
from servedeck.tui.actions.changes import confirming_keys
from servedeck.tui.panes.pane import REPORT_WIDTH, Pane, empty_lines
from servedeck.tui.render.plans import pause_lines, probe_plan_lines
from servedeck.tui.render.probe_lines import probe_lines, topology_lines
from servedeck.tui.render.text import Line, spaced, wrapped
from servedeck.tui.session import Session
from servedeck.tui.widgets.text_view import TextView

PROBING = "probing"


def _variants(text: str) -> tuple[dict[str, str], ...]:
    return tuple(parse_variant(part) for part in text.strip("; ").split(";"))


def _result_lines(result: ProbeResult, width: int) -> list[Line]:
    return spaced(probe_lines(result, width))


def _advice_lines(topology: Topology | None, width: int) -> list[Line]:
    advice = "Press p to time an allreduce across this node's GPUs, or v to compare NCCL settings."
    return [*empty_lines(advice, width), [], *topology_lines(topology, width)]


class ProbePane(Pane):
    """Shows a node's last probe, and starts new ones."""

    BINDINGS = keymap.bindings(keymap.OF_PANE["Probe"])

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._view = TextView("Probe", id="probe", focusable=True)
        self._latest: dict[str, ProbeResult] = {}
        self._topologies: dict[str, Topology | None] = {}
        self._read_for: dict[str, object] = {}

    def compose(self) -> ComposeResult:
        yield self._view

    @property
    def keyboard_target(self) -> Widget:
        return self._view

    @property
    def _result(self) -> ProbeResult | None:
        return self._latest.get(self.session.node.name)

    @property
    def _options(self) -> ProbeOptions:
        """For the server in view."""
        server = self.session.server
        return ProbeOptions(port=server.port if server else None)

    def load(self) -> None:
        node = self.session.node
        state = node.state
        is_readable = state.age_s is not None and not state.stale and not node.spec.url
        if is_readable and self._read_for.get(node.name) != state.activity:
            self._read_for[node.name] = state.activity
            self.app.start(self._read(node))

    async def _read(self, node: Node) -> None:
        with contextlib.suppress(ServedeckError):
            for stored in await node.ask(FindProbes(limit=1)):
                if node.name not in self._latest or stored.time > self._latest[node.name].time:
                    self._latest[node.name] = stored
            if node.name not in self._latest and node.name not in self._topologies and node.state.gpus:
                self._topologies[node.name] = await read_topology(node)

    def redraw(self) -> None:
        name = self.session.node.name
        job = self.app.jobs.current
        self._view.set_titles(f"Probe: {name}")
        if job and job.title == PROBING and job.node == name:
            self._view.show(lambda width: wrapped(job.text, width, "accent"))
        elif self.session.node.spec.url:
            self._view.show(empty_lines, "A URL cannot be probed.")
        elif self._result:
            self._view.show(_result_lines, self._result)
        else:
            self._view.show(_advice_lines, self._topologies.get(name))

    def report(self) -> tuple[list[Line], ProbeResult | None]:
        lines = probe_lines(self._result, REPORT_WIDTH) if self._result else []
        return lines, self._result

    def can_act(self) -> dict[str, bool]:
        return {"stage_winner": bool(self._result and self._result.winner)}

    @contextlib.contextmanager
    def _working(self, title: str, name: str, cancellable: bool = True) -> Iterator[None]:
        with self.app.working(title, cancellable) as job:
            job.subject = name
            job.node = name
            self._view.scroll_to(y=0, animate=False)
            yield

    async def run_probe(self, options: ProbeOptions | None = None, name: str = "") -> None:
        options = options or self._options
        name = name or self.session.node.name
        try:
            with self._working("preparing the probe of", name):
                plan = await plan_probe(self.session.fleet, [name], options)
        except BusyError as busy:
            await self._ask_how_to_probe_busy_gpus(busy.problem, options, name)
            return
        draw = functools.partial(probe_plan_lines, plan)
        if plan.warnings and not await self.app.confirm(f"Probe {name}?", draw, {"y": "probe"}):
            return
        with self._working(PROBING, name):
            self._latest[name] = await run_probe(plan, self.app.jobs.progress)

    async def _ask_how_to_probe_busy_gpus(self, problem: str, options: ProbeOptions, name: str) -> None:
        text = f"{problem}\nA probe beside a server slows both, so its sizes are capped and its result is labelled."
        keys = {"s": "stop, probe, start again", "o": "beside it", "g": "gloo on CPUs"}
        match await self.app.confirm("The GPUs are busy", text, keys):
            case "o":
                await self.run_probe(replace(options, beside_server=True), name)
            case "g":
                await self.run_probe(replace(options, backend="gloo", pairs=False), name)
            case "s":
                await self._probe_in_pause(options, name)

    async def _probe_in_pause(self, options: ProbeOptions, name: str) -> None:
        fleet = self.session.fleet
        with self._working("checking the restart on", name):
            pause = await probe_pause.plan_pause(fleet, [name], options)
        is_refused = bool(pause.restart.refusal or pause.restart.errors)
        keys = confirming_keys("stop, probe and start again", is_refused, errors=False)
        if await self.app.confirm(f"Stop {name}'s server for a probe?", functools.partial(pause_lines, pause), keys):
            with self._working(PROBING, name, cancellable=False):
                self._latest[name] = await probe_pause.probe_in_pause(fleet, pause, self.app.jobs.progress)

    def action_compare_settings(self) -> None:
        self.app.start(self._compare_settings())

    async def _compare_settings(self) -> None:
        def advise(text: str, width: int) -> list[Line]:
            return wrapped(f"{len(_variants(text))} variants, separated by ';', each in fresh processes.", width, "dim")

        server = self.session.server
        env = server.env if server else None
        offered = "; ".join(map(variant_text, variants_to_offer(env or {})))
        if typed := await self.app.ask_text("NCCL settings to compare", offered, advise):
            await self.run_probe(replace(self._options, variants=_variants(typed)))

    def action_probe_pairs(self) -> None:
        self.app.start(self.run_probe(replace(self._options, pairs=True)))

    def action_stage_winner(self) -> None:
        winner = self._result.winner if self._result else None
        if not winner:
            raise ServedeckError("No NCCL setting has won yet. Press v to compare some.")
        self.session.require_draft().stage([Edit("env", name, value) for name, value in winner.items()])
        self.app.say(f"Staged {', '.join(winner)}. Press B to confirm it with an A/B on the server.", "good")
