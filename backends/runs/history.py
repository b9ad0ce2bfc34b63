"""Run records, read from a node."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.nodes import outcome
from servedeck.backends.nodes.logbook import Logbook
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.state import Server
from servedeck.backends.nodes.watch import take_piece, with_info
from servedeck.backends.protocol.masking import MASK, OTHER_MASK
from servedeck.backends.protocol.operations.measuring import FindBenchmarks
from servedeck.backends.protocol.report import Report
from servedeck.backends.protocol.results import BenchResult
from servedeck.profiles.errors import InputError, ServedeckError
from servedeck.profiles.values import Flags, same_value

Json = dict[str, Any]
PAGE = 40
LATEST_BENCHMARKS = 12


@dataclass(frozen=True)
class Run:
    node: str
    number: int
    stored: Json
    """The record's parts, as the agent read them."""
    summary: Json
    """Its launch report. A damaged record has only an `unknown` state."""
    report: Report | None = None
    """Only for a run that was opened."""
    book: Logbook | None = None

    @property
    def record(self) -> Json:
        return self.stored.get("record") or {}

    @property
    def status(self) -> Json:
        return self.stored.get("status") or {}

    @property
    def facts(self) -> Json:
        return self.stored.get("facts") or {}

    @property
    def engine(self) -> Engine | None:
        return ENGINES.get(self.record.get("engine", ""))

    @property
    def name(self) -> str:
        return self.record.get("name") or ""

    @property
    def port(self) -> int | None:
        return self.status.get("port", self.record.get("port"))

    @property
    def note(self) -> str:
        return str((self.stored.get("notes") or {}).get("note") or "")

    @property
    def process(self) -> Json:
        """The engine's own command line and environment, which a wrapper may have added to."""
        return self.stored.get("process") or self.record

    @property
    def requested(self) -> Flags:
        return self.engine.requested(self.process["argv"]) if self.engine else {}

    @property
    def is_good(self) -> bool:
        return bool(self.status.get("ready_at")) and self.summary["state"] != "failed"

    @property
    def seconds_to_ready(self) -> float | None:
        ready, began = self.status.get("ready_at"), self.status.get("launched")
        if self.record.get("found"):  # it was ready long before anybody asked
            phases = [seconds for seconds in self.summary.get("phase_s", {}).values() if seconds is not None]
            return sum(phases) if ready and phases else None
        return ready - began if ready and began else None

    def changes_since(self, earlier: "Run") -> list[tuple[str, Any, Any]]:
        """What was asked for differently: name, then, now."""
        before, after = ({**run.requested, **run.own_variables()} for run in (earlier, self))
        if earlier.record.get("found") or self.record.get("found"):  # it has no list of its own variables
            before, after = earlier.requested, self.requested
        changes = []
        for name in {**before, **after}:
            then, now = (run.stored.get("secrets", {}).get(name) for run in (earlier, self))
            if not same_value(before.get(name), after.get(name)):
                changes.append((name, before.get(name), after.get(name)))
            elif then and now and then != now:
                changes.append((name, MASK, OTHER_MASK))
        return changes

    def own_variables(self) -> Json:
        return {f"env.{name}": value for name, value in self.record.get("profile", {}).get("env", {}).items()}

    def document(self) -> Json:
        report = {**Report(self.record.get("engine", "")).document(), **self.summary}
        own = {"run": self.number, "node": self.node, "profile": self.name or None, "port": self.port}
        when = {"started": self.record.get("started"), "user": self.record.get("user"), "note": self.note or None}
        return {
            **{k: v for k, v in report.items() if k != "format"},
            **own,
            **when,
            "seconds_to_ready": self.seconds_to_ready,
        }


@dataclass(frozen=True)
class History:
    """A page of a node's runs, with the older ones that it and the node's servers refer to."""

    runs: tuple[Run, ...] = ()
    """Newest first."""
    total: int = 0
    baseline: int | None = None
    benchmarks: tuple[BenchResult, ...] = ()
    older: tuple[Run, ...] = ()

    def get(self, number: int | None) -> Run | None:
        return next((run for run in (*self.runs, *self.older) if run.number == number), None)

    def before(self, run: Run) -> Run | None:
        """The previous launch in the same place."""
        earlier = (other for other in (*self.runs, *self.older) if other.number < run.number)
        return next((other for other in earlier if same_place(other, run.name, run.port)), None)

    def speed(self, number: int) -> float | None:
        """Decode tok/s at the lowest concurrency of a run's last benchmark."""
        result = next((result for result in self.benchmarks if result.run == number), None)
        return result.levels[0].decode_tok_s if result and result.levels else None


def same_place(run: Run, name: str, port: int | None) -> bool:
    return run.port == port or (bool(name) and run.name == name and not run.record.get("role"))


def _summary(report: Report, phase_s: Json) -> Json:
    return {**report.document(), "phase_s": phase_s}


def _live(node: Node, number: int) -> Server | None:
    return next((server for server in node.state.servers if server.run == number and server.settled), None)


async def _opened(node: Node, stored: Json) -> Run:
    run = Run(node.name, stored["run"], stored, {"state": "unknown"})
    if run.engine is None:
        return run
    live = _live(node, run.number)
    if live and live.alive:
        return replace(
            run, summary=_summary(live.report, live.phase_s), report=live.report, book=node.watches[live.id].book
        )
    reader, book = run.engine.reader(), Logbook(run.engine.reader)
    for piece in await node.call("log_digest", run=run.number):
        take_piece(reader, piece)
        if not piece.get("reset"):
            book.add(piece)
    reader.finish()
    log = with_info(reader.report(exited=bool(run.status.get("exit"))), stored.get("effective") or {})
    seen = {**stored, "status": run.status, "alive": stored["active"] and not run.status.get("ended")}
    report = run.engine.advisor.advise(outcome.judge(log, seen)[0])
    summary = _summary(report, outcome.timeline(log, seen, node.now()))
    if run.status.get("ended") and not (stored.get("summary") or stored["withheld"] or node.readonly):
        with contextlib.suppress(ServedeckError):  # only a cache, so a full disk does no harm
            await node.call("annotate", run=run.number, part="summary", fields=summary)
    return replace(run, summary=summary, report=report, book=book)


async def open_run(node: Node, number: int) -> Run:
    """A run with its log read again, so that its diagnosis is this version's."""
    run = await _opened(node, await node.call("run", run=number, salt=node.salt))
    if run.engine is None:
        raise InputError(f"{node.name}: the record of run {number} is damaged, or from a newer servedeck.")
    return run


async def _listed(node: Node, stored: Json) -> Run:
    if stored["record"] and stored["summary"]:
        return Run(node.name, stored["run"], stored, stored["summary"])
    return await _opened(node, stored)


async def _page(node: Node, limit: int, before: int | None, where: Json) -> tuple[list[Run], Json]:
    page = await node.call("runs", salt=node.salt, limit=limit, before=before, where=where)
    return [await _listed(node, stored) for stored in page["runs"]], page


async def find_runs(node: Node, limit: int = 1, before: int | None = None, **where: Any) -> list[Run]:
    """The newest of all the node's runs that meet the conditions, which the agent's `history` module names."""
    return (await _page(node, limit, before, where))[0]


async def _newest_good(node: Node, other_than: int | None, **where: Any) -> Run | None:
    """A run that came up and crashed later counts only where none did better."""
    came_up: list[Run] = []
    while page := await find_runs(node, 4, came_up[-1].number if came_up else None, came_up=True, **where):
        came_up += page
        if good := next((run for run in page if run.is_good and run.number != other_than), None):
            return good
    return next((run for run in came_up if run.number != other_than), None)


async def last_good(node: Node, name: str, role: str, port: int | None, other_than: int | None = None) -> Run | None:
    """The profile's own, or else the last one on its port."""
    own = await _newest_good(node, other_than, name=name, role=role) if name else None
    return own or await _newest_good(node, other_than, port=port)


async def last_good_before(node: Node, server: Server) -> Run | None:
    return await last_good(node, server.name, server.record.get("role", ""), server.port, server.run)


async def interpreters(node: Node, engine: Engine) -> list[str]:
    """The Pythons that this engine last ran under."""
    runs = await find_runs(node, 5, engine=engine.name, has="facts")
    return list(dict.fromkeys(python for run in runs if (python := (run.facts.get("code") or {}).get("python"))))


async def _referred_to(node: Node, runs: list[Run]) -> list[Run]:
    """The listed servers' own runs, and the launch before each, where they lie beyond the page."""
    shown = {run.number for run in runs}
    found: dict[int, Run] = {}
    for number in {server.run for server in node.state.servers if server.run} - shown:
        found |= {run.number: run for run in await find_runs(node, before=number + 1)}
    oldest_of_place = {(run.name, run.port): run for run in runs if run.record}
    for run in [*oldest_of_place.values(), *found.values()]:
        earlier = await find_runs(node, before=run.number, port=run.port)
        earlier += await find_runs(node, before=run.number, name=run.name, role="") if run.name else []
        found |= {other.number: other for other in earlier if other.number not in shown}
    return sorted(found.values(), key=lambda run: -run.number)


async def read_history(node: Node, limit: int = PAGE) -> History:
    runs: list[Run] = []
    while True:
        more, page = await _page(node, min(PAGE, limit - len(runs)), runs[-1].number if runs else None, {})
        runs += more
        if len(more) < PAGE or len(runs) >= limit:
            break
    older = await _referred_to(node, runs) if page["total"] > len(runs) else []
    numbers = [page["baseline"], *(run.number for run in (*runs, *older))]
    latest = await node.ask(FindBenchmarks(limit=LATEST_BENCHMARKS))
    own = await node.ask(FindBenchmarks(runs=tuple(numbers), newest_only=True))
    benchmarks = (*latest, *(result for result in own if result not in latest))
    return History(tuple(runs), page["total"], page["baseline"], benchmarks, tuple(older))


async def skipped_files(node: Node) -> list[str]:
    """A note for each stored file that this connection has come upon and could not use."""
    skipped = await node.call("skipped_files")
    return [f"{path} was skipped: {reason}." for path, reason in sorted(skipped.items())]


async def mark_imported(node: Node, server: Server, name: str) -> None:
    """Have the node keep, for the new profile, the secrets and hidden variables that were not copied into it."""
    if server.run:
        await node.call("mark_imported", run=server.run, name=name)


async def store_flags(node: Node, server: Server) -> None:
    """Keep the engine's resolved flags in the record, apart from the log."""
    report = server.report
    if server.run and report.flags:
        fields = {
            "flags": report.flags,
            "derived": report.derived,
            "kv_tokens": report.kv_tokens,
            "version": report.version,
        }
        with contextlib.suppress(ServedeckError):
            await node.call("annotate", run=server.run, part="effective", fields=fields)


async def set_note(node: Node, number: int, note: str) -> None:
    await node.call("annotate", run=number, part="notes", fields={"note": note})


async def set_baseline(node: Node, number: int | None) -> None:
    if number is not None:
        await open_run(node, number)
    await node.call("set_baseline", run=number)


async def cap_log(node: Node, number: int, keep_bytes: int) -> None:
    await node.call("annotate", run=number, part="notes", fields={"cap_bytes": keep_bytes})


async def disk_use(node: Node) -> int:
    return int(await node.call("disk_use"))


async def prune(node: Node, keep: int, confirmed: list[int] | None = None) -> list[int]:
    """The runs that would go; given those as `confirmed`, the runs that went."""
    return list(await node.call("prune", keep=keep, confirmed=confirmed))
