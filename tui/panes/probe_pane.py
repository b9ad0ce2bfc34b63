"""The Probe pane: allreduce by size, NCCL variants and the GPU topology."""

from dataclasses import replace

from servedeck.backends.measure import probe_pause
from servedeck.backends.measure.probe_plan import (
    VARIANTS,
    BusyError,
    ProbeOptions,
    parse_variant,
    plan_probe,
    variant_text,
)
from servedeck.backends.measure.probe_run import read_topology, run_probe
from servedeck.backends.protocol.results import ProbeResult, Topology
from servedeck.profiles.edits import Edit
from servedeck.profiles.errors import ServedeckError
from servedeck.tui.changes import confirming_keys
from servedeck.tui.host import Host
from servedeck.tui.panes.pane import REPORT_WIDTH, Pane
from servedeck.tui.render.plans import pause_lines, probe_plan_lines
from servedeck.tui.render.probe_lines import probe_lines, topology_lines
from servedeck.tui.render.text import Line, wrapped


class ProbePane(Pane):
    """Shows a node's last probe, and starts new ones."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._latest: dict[str, ProbeResult] = {}
        self._topologies: dict[str, Topology | None] = {}

    @property
    def result(self) -> ProbeResult | None:
        return self._latest.get(self.session.node.name) or next(iter(self.session.archive.probes), None)

    @property
    def has_winner(self) -> bool:
        return bool(self.result and self.result.winner)

    def draw(self, width: int, height: int) -> list[Line]:
        node = self.session.node
        if running := self.job_lines("Allreduce", ("probing",), width):
            return running
        if self.result:
            return self.scrolled(probe_lines(self.result, width), width, height)
        if node.name not in self._topologies and node.state.gpus and not node.state.stale:
            self._topologies[node.name] = None
            self.host.background(self._read_topology())
        advice = "Press p to time an allreduce across this node's GPUs, or v to compare NCCL settings."
        return self.scrolled(
            [*self.empty(advice, width), [], *topology_lines(self._topologies.get(node.name), width)], width, height
        )

    async def _read_topology(self) -> None:
        node = self.session.node
        self._topologies[node.name] = await read_topology(node)

    def report(self) -> tuple[list[Line], ProbeResult | None]:
        lines = probe_lines(self.result, REPORT_WIDTH) if self.result else []
        return lines, self.result

    async def run(self, options: ProbeOptions | None = None) -> None:
        options = options or ProbeOptions()
        name = self.session.node.name
        self.host.show_pane("Probe")
        try:
            with self.host.working("preparing the probe", cancellable=True):
                plan = await plan_probe(self.session.fleet, [name], options)
        except BusyError as busy:
            await self._offer_ways(busy.problem, options)
            return
        if plan.warnings and not await self.host.show(
            f"Probe {name}?", lambda width: probe_plan_lines(plan, width), {"y": "probe"}, guarded=True
        ):
            return
        with self.host.working("probing", cancellable=True):
            self._latest[name] = await run_probe(plan, self.host.progress)
        self.cursor = 0

    async def _offer_ways(self, problem: str, options: ProbeOptions) -> None:
        fleet = self.session.fleet
        name = self.session.node.name
        text = f"{problem}\nA probe beside a server slows both, so its sizes are capped and its result is labelled."
        keys = {"s": "stop, probe, start again", "o": "beside it", "g": "gloo on CPUs"}
        match await self.host.show("The GPUs are busy", lambda width: wrapped(text, width), keys, guarded=True):
            case "o":
                await self.run(replace(options, beside_server=True))
            case "g":
                await self.run(replace(options, backend="gloo", pairs=False))
            case "s":
                with self.host.working("checking the restart", cancellable=True):
                    pause = await probe_pause.plan_pause(fleet, [name], options)
                keys = confirming_keys(
                    "stop, probe and start again", bool(pause.restart.refusal or pause.restart.errors), False
                )
                title = f"Stop {name}'s server for a probe?"
                if await self.host.show(title, lambda width: pause_lines(pause, width), keys, guarded=True):
                    with self.host.working("probing"):
                        self._latest[name] = await probe_pause.probe_in_pause(fleet, pause, self.host.progress)

    async def variants(self) -> None:
        built_in = "; ".join(map(variant_text, VARIANTS))

        def advise(text: str, width: int) -> list[Line]:
            return wrapped(
                f"{len(self._variants(text))} variants, parted by ';', each in fresh processes.", width, "dim"
            )

        if typed := await self.host.ask_text("NCCL settings to compare", built_in, advise=advise):
            await self.run(ProbeOptions(variants=self._variants(typed)))

    def _variants(self, text: str) -> tuple[dict[str, str], ...]:
        return tuple(parse_variant(part) for part in text.strip("; ").split(";"))

    async def pairs(self) -> None:
        await self.run(ProbeOptions(pairs=True))

    def stage_winner(self) -> None:
        draft = self.session.draft
        if draft is None or self.result is None:
            raise ServedeckError("There is no profile here to stage it in. Press o.")
        winner = self.result.winner or {}
        draft.stage([Edit("env", name, value) for name, value in winner.items()])
        self.host.say(f"Staged {', '.join(winner)}. B confirms it with an A/B on the server.", "good")
