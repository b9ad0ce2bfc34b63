"""The options that describe a workload and its limits, for `bench`, `capacity`, `ab` and `tune`."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import click

from servedeck.backends.measure import attainment
from servedeck.backends.measure.typed_workload import parse_shared_prefix, parse_spread, parse_streams
from servedeck.backends.measure.usual_traffic import UsualTraffic, traffic_of_run, traffic_of_server
from servedeck.backends.measure.workload import (
    PRESETS,
    PROMPT_SETS,
    Workload,
    WorkloadOptions,
    make_workload,
)
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.choosing import Selection, selected_server
from servedeck.backends.operations.draft import Draft
from servedeck.backends.protocol.timings import LatencyLimits
from servedeck.profiles.durations import parse_duration
from servedeck.profiles.errors import InputError
from servedeck.tui.cli.numbers import FiniteRange
from servedeck.tui.cli.printing import say

THIS_RUN = "this"
OWN_LIMITS = "profile"
_UNPARSED_OPTIONS = (
    "preset",
    "requests",
    "max_tokens",
    "prompts",
    "ignore_eos",
    "input_tokens",
    "output_tokens",
    "seed",
)
"""They go into `WorkloadOptions` as click gives them."""


@dataclass(frozen=True)
class AskedWorkload:
    """The workload options as they were given. With --like-run, the node's history must complete them."""

    options: WorkloadOptions
    like_run: str | None
    workload: Workload
    """What is sent without --like-run."""

    @property
    def has_own_streams(self) -> bool:
        return bool(self.options.concurrency) or self.options.preset != WorkloadOptions.preset

    def _like(self, traffic: UsualTraffic) -> tuple[Workload, UsualTraffic]:
        say(str(traffic))
        options = traffic.fill_in(self.options)
        if not self.has_own_streams:
            options = replace(options, concurrency=(traffic.streams,))
        return make_workload(options), traffic

    async def for_server(self, fleet: Fleet, server: Server) -> tuple[Workload, UsualTraffic | None]:
        if self.like_run is None:
            return self.workload, None
        node = fleet.node(server.node)
        if self.like_run == THIS_RUN:
            return self._like(await traffic_of_server(node, server))
        return self._like(await traffic_of_run(node, int(self.like_run)))

    async def for_profile(self, fleet: Fleet, draft: Draft) -> Workload:
        if self.like_run is None:
            return self.workload
        node = draft.on or next(iter(draft.profile.nodes), "local")
        if self.like_run == THIS_RUN:
            server = await selected_server(fleet, Selection(node, None, draft.name))
            workload, _ = await self.for_server(fleet, server)
        else:
            workload, _ = self._like(await traffic_of_run(await fleet.connect(node), int(self.like_run)))
        return workload


def workload_options(
    concurrency_help: str = "Concurrent streams; each number is one level.",
    requests_help: str = "Requests for each level.  [default: 4 a stream]",
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Adds the workload's options to a command, which gets them as one argument, `asked`."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @click.option(
            "--preset",
            type=click.Choice(list(PRESETS)),
            default="quick",
            show_default=True,
            help="A ready-made workload.",
        )
        @click.option("--concurrency", metavar="1,8", default="", help=concurrency_help)
        @click.option("--requests", type=click.IntRange(1), help=requests_help)
        @click.option("--max-tokens", type=click.IntRange(1), help="The longest answer.")
        @click.option("--prompts", metavar="SET|FILE", help=f"{', '.join(PROMPT_SETS)}, or a text, JSON or CSV file.")
        @click.option(
            "--ignore-eos", is_flag=True, help="Always generate --max-tokens, and do not flag answers that loop."
        )
        @click.option("--input-tokens", type=click.IntRange(1), help="Send made-up prompts of this mean length.")
        @click.option("--output-tokens", type=click.IntRange(1), help="Force answers of this mean length.")
        @click.option("--spread", metavar="PERCENT", help="How far input and output lengths vary around their mean.")
        @click.option(
            "--shared-prefix",
            metavar="TOKENS|system",
            help="Begin all prompts alike, to exercise the prefix cache.",
        )
        @click.option("--like-run", metavar="RUN|this", help="Take lengths, cache hits and load from a run's history.")
        @click.option("--seed", type=int, default=1, show_default=True, help="The random seed of arrival times.")
        @functools.wraps(command)
        def with_workload(
            concurrency: str, spread: str | None, shared_prefix: str | None, like_run: str | None, **options: Any
        ) -> Any:
            if like_run is not None and not re.fullmatch(f"{THIS_RUN}|[1-9][0-9]{{0,8}}", like_run):
                raise InputError(f"--like-run {like_run}: not a run's number.", f"Write one, or {THIS_RUN}.")
            described = WorkloadOptions(
                concurrency=parse_streams(concurrency),
                spread_pct=None if spread is None else parse_spread(spread),
                shared_prefix=None if shared_prefix is None else parse_shared_prefix(shared_prefix),
                **{name: options.pop(name) for name in _UNPARSED_OPTIONS},
            )
            workload = make_workload(WorkloadOptions() if like_run else described)
            return command(asked=AskedWorkload(described, like_run, workload), **options)

        return with_workload

    return decorate


def slo_option(help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def checked(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
        if text not in (None, OWN_LIMITS):
            attainment.parse_limits(text or "")
        return text

    return click.option("--slo", metavar="LIMITS", callback=checked, help=f"Any of {attainment.EXAMPLE}. {help}")


target_option = click.option(
    "--target",
    type=FiniteRange(attainment.LOWEST_TARGET_PCT, attainment.HIGHEST_TARGET_PCT),
    metavar="PERCENT",
    help="The share of requests that must meet every limit.  [default: the profile's, or 95]",
)


def chosen_limits(slo: str | None, target: float | None, own: LatencyLimits | None) -> LatencyLimits | None:
    """`own` are the profile's, which hold where no others are given."""
    if slo == OWN_LIMITS and own is None:
        raise InputError("The profile has no [slo] that limits a time.", f"Give --slo {attainment.EXAMPLE}.")
    limits = own if slo in (None, OWN_LIMITS) else attainment.parse_limits(slo or "")
    if limits is None:
        if target:
            raise InputError("--target needs limits.", f"Give --slo {attainment.EXAMPLE}.")
        return None
    return replace(limits, target_pct=target or (own or limits).target_pct)


def seconds_of(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    """The callback of an option that takes a duration."""
    if text is not None and not parse_duration(text):
        raise click.BadParameter("write a time above 0 with its unit, as in 90s, 10m or 2h")
    return parse_duration(text) if text else None
