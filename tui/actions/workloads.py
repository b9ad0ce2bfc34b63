"""Choosing the workload and the limits that the Bench pane measures with."""

from typing import TYPE_CHECKING

from servedeck.backends.measure.attainment import EXAMPLE, limits_of_file, parse_limits_with_target
from servedeck.backends.measure.bench import own_limits
from servedeck.backends.measure.typed_workload import parse_lengths
from servedeck.backends.measure.usual_traffic import traffic_of_server
from servedeck.backends.measure.workload import (
    PROMPT_SETS,
    Workload,
    WorkloadOptions,
    built_in_like,
    make_workload,
)
from servedeck.backends.protocol.timings import LatencyLimits
from servedeck.backends.runs.speeds import Load
from servedeck.profiles.errors import InputError
from servedeck.profiles.files import expand_home
from servedeck.tui.render.text import Line, wrapped
from servedeck.tui.session import Session

if TYPE_CHECKING:
    from servedeck.tui.app import Console

_SOURCES = {
    "traffic": "Like this run's traffic, from its history",
    "lengths": "Lengths of your own, with a spread and a shared prefix",
    "file": "A file of your prompts",
    **{name: f"The built-in set {name}" for name in PROMPT_SETS},
}


def load_on_screen(session: Session) -> Load | None:
    return session.bench.shown_load or session.lead_archive.run_list.load


def workload_in_use(session: Session) -> Workload:
    """The workload that was just chosen. Otherwise the table's, if it can be rebuilt, so that a new row joins it."""
    bench = session.bench
    chosen = bench.workload
    load = load_on_screen(session)
    if load is None or (chosen and bench.has_new_workload):
        return chosen or make_workload()
    if chosen and chosen.summary().id == load.workload_id and load.concurrency in (None, *chosen.concurrency):
        return chosen
    return built_in_like(load.workload, load.concurrency or 1) or chosen or make_workload()


def limits_in_use(session: Session) -> LatencyLimits | None:
    """The limits that were typed, or else the table's, or else the profile's."""
    bench = session.bench
    if bench.has_own_limits:
        return bench.limits
    load = load_on_screen(session)
    if load and load.slo:
        return load.slo
    if session.draft and session.draft.file:
        return limits_of_file(session.draft.file)
    return own_limits(session.fleet, session.server) if session.server else None


def workload_text(workload: Workload) -> str:
    return f"{workload.summary().prompts_text}, {workload.longest_answer} tokens out"


async def _typed_lengths(app: "Console", current: Workload) -> Workload | None:
    def advise(text: str, width: int) -> list[Line]:
        about = workload_text(make_workload(parse_lengths(text)))
        return wrapped(f"{about}. The shared tokens are part of the input.", width, "dim")

    start = "in=1000 out=200 spread=30% shared=0"
    if current.input_tokens:
        start = f"in={current.input_tokens} out={current.max_tokens} spread={current.spread_pct:g}%"
        start += f" shared={current.shared_prefix or 0}"
    typed = await app.ask_text("Lengths, in tokens", start, advise)
    return make_workload(parse_lengths(typed)) if typed else None


async def _typed_file(app: "Console") -> Workload | None:
    """A file that cannot be used is asked for again, with the reason."""
    advice = "A path on this machine: text, JSON lines, CSV, ShareGPT or an OpenAI batch file."
    style = "dim"

    def advise(text: str, width: int) -> list[Line]:
        return wrapped(advice, width, style)

    typed: str | None = ""
    while typed := await app.ask_text("File of prompts", typed or "", advise):
        try:
            return make_workload(WorkloadOptions(prompts=str(expand_home(typed.strip()).absolute())))
        except InputError as error:
            advice = str(error)
            style = "bad"
    return None


async def _like_its_traffic(app: "Console") -> None:
    session = app.session
    server = session.lead_server or session.require_server()
    try:
        traffic = await traffic_of_server(session.fleet.node(server.node), server)
        options = traffic.fill_in(WorkloadOptions(concurrency=(traffic.streams,)))
    except InputError as error:
        raise InputError(error.problem, "Press i again, and give lengths of your own.") from None
    session.bench.rates_text = f"{traffic.rate:g} for 60s"
    _use(app, make_workload(options), f" {traffic}")


def _use(app: "Console", workload: Workload, remark: str = "") -> None:
    bench = app.session.bench
    bench.workload = workload
    bench.has_new_workload = True
    app.say(f"The next measurement sends {workload_text(workload)}.{remark}", "good")


async def choose_workload(app: "Console") -> None:
    current = workload_in_use(app.session)
    source = await app.choose("Workload", _SOURCES)
    chosen = None
    if source == "traffic":
        await _like_its_traffic(app)
    elif source == "lengths":
        chosen = await _typed_lengths(app, current)
    elif source == "file":
        chosen = await _typed_file(app)
    elif source:
        chosen = make_workload(WorkloadOptions(prompts=source))
    if chosen:
        _use(app, chosen.at(current.concurrency))


async def ask_limits(app: "Console", may_be_empty: bool) -> LatencyLimits | None:
    """Returns the typed limits. None if the operator cancels, or asks for no limits."""

    def advise(text: str, width: int) -> list[Line]:
        if not text.strip() and may_be_empty:
            return wrapped(
                f"No limits. Write any of {EXAMPLE}, and target=99 if 99% of requests must meet them.", width, "dim"
            )
        limits = parse_limits_with_target(text)
        return wrapped(f"{limits.target_pct:g}% of requests must meet {limits}.", width, "dim")

    bench = app.session.bench
    current = limits_in_use(app.session)
    typed = await app.ask_text("Limits", f"{current},target={current.target_pct:g}" if current else "", advise)
    if typed is None:
        return None
    bench.limits = parse_limits_with_target(typed) if typed.strip() else None
    bench.has_own_limits = True
    return bench.limits


async def set_limits(app: "Console") -> None:
    limits = await ask_limits(app, may_be_empty=True)
    if limits and not app.session.fleet.readonly:
        app.say(f"Press m to find the capacity within {limits}, or T to tune for it.", "good")
