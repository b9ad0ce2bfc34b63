"""The keys that start and stop servers. Each shows a plan first, and only `y` confirms it."""

import asyncio
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from servedeck.backends.nodes.server import Server, ServerId
from servedeck.backends.runs.failures import RolledBack
from servedeck.profiles.errors import LoginError, ServedeckError
from servedeck.tui.dialogs import TOGGLE_KEY
from servedeck.tui.host import Host

if TYPE_CHECKING:
    from servedeck.backends.operations.draft import Draft
    from servedeck.backends.operations.outcomes import Outcome
    from servedeck.backends.operations.plans import Plan
    from servedeck.backends.operations.restarts import RestartInProgress

LOGIN_RETRY_S = 1


def confirming_keys(verb: str, refused: bool, errors: bool) -> dict[str, str]:
    return {} if refused else {"F": f"{verb} in spite of the errors"} if errors else {"y": verb}


def rollback_key(enabled: bool) -> dict[str, str]:
    return {TOGGLE_KEY: "do not roll back" if enabled else "roll back"}


class Changes:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.session = host.session
        self._guarded: set[RestartInProgress] = set()

    @property
    def owes_rollback(self) -> bool:
        """Whether a launch is under way that only this console would roll back."""
        return bool(self._guarded)

    @property
    def has_failed(self) -> bool:
        return any(server.state == "failed" for server in self.session.deployment_servers)

    def _server(self) -> Server:
        if self.session.server is None:
            raise ServedeckError(f"There is no server on {self.session.node.name}.")
        return self.session.server

    async def confirm(self, plan: "Plan") -> str | None:
        from servedeck.tui.render.plans import plan_lines

        as_it_was = f" as it was in run {plan.repeats_run}" if plan.repeats_run else ""
        title = f"{plan.verb.capitalize()} {plan.name or 'the server'} on {', '.join(plan.nodes)}{as_it_was}?"
        keys = confirming_keys(plan.verb, bool(plan.refusal), bool(plan.errors))
        if keys and plan.launches and plan.fallbacks:
            keys |= rollback_key(plan.way_back.enabled)
        return await self.host.show(
            title, lambda width: plan_lines(plan, width, self.session.node.now()), keys, guarded=True
        )

    async def _confirm_launch(self, plan: "Plan") -> "tuple[str | None, Plan]":
        from servedeck.backends.operations.way_back import turned_off

        shown = plan
        while (key := await self.confirm(shown)) == TOGGLE_KEY:
            shown = turned_off(plan) if shown is plan else plan
        return key, shown

    async def launch(self, draft: "Draft", plan: "Plan | None" = None) -> None:
        from servedeck.backends.operations.checks import warning
        from servedeck.backends.operations.restarts import RestartInProgress
        from servedeck.backends.operations.way_back import plan_restart

        with self.host.working("checking the launch", cancellable=True):
            plan = plan or await plan_restart(self.session.fleet, draft)
        if dropped := self.session.edits_dropped_by(draft, plan.addresses):
            lost = warning(None, f"This drops the staged edits of {', '.join(dropped)}; w would write them first.")
            plan = replace(plan, findings=[*plan.findings, lost])
        key, plan = await self._confirm_launch(plan)
        if not key:
            return
        confirmed_at = time.monotonic()
        self.host.show_pane("Live")
        self.session.look_at(plan.addresses)
        restart = RestartInProgress(self.session.fleet, plan, draft.profile)
        with self.host.working(f"{plan.verb}ing") as job:
            job.outlives_console = plan.outlives_console
            await restart.start(self.host.progress, force=key == "F")
        self.session.launched(draft, plan.addresses, confirmed_at)
        if plan.returning and not plan.outlives_console:
            self._guarded.add(restart)
        try:
            problems = await self._follow(restart, draft)
        finally:
            self._guarded.discard(restart)
        if problems:
            raise ServedeckError(" ".join(problems))

    async def _follow(self, restart: "RestartInProgress", draft: "Draft") -> list[str]:
        """Returns what went wrong, other than a failure that the Live pane shows."""
        from servedeck.backends.operations.restarts import Listener

        def on_outcome(outcome: "Outcome") -> None:
            if outcome.failed and restart.plan.returning:
                self._show_failure(outcome, draft)

        def on_restoring(outcome: "Outcome", returning: list[list[ServerId]]) -> None:
            self._guarded.discard(restart)
            if returning and (servers := self.session.fleet.find(returning[0])):
                self.session.came_back(servers[0], outcome.lead)

        listener = Listener(on_outcome=on_outcome, on_rollback_step=self._warn, on_restoring=on_restoring)
        while True:
            try:
                result = await restart.follow(listener)
            except LoginError:  # until the operator logs in again
                await asyncio.sleep(LOGIN_RETRY_S)
            else:
                return [result.launch.error, *result.problems] if result.launch.error else result.problems

    def _show_failure(self, outcome: "Outcome", draft: "Draft") -> None:
        failed = outcome.lead
        self.session.keep_edits(failed, draft)
        if outcome.error:
            self._warn(f"{outcome.error} Rolling back.")
        elif failed.run:
            self.session.note_failure(RolledBack(failed.node, failed.run, failed.record, failed.report))
            self._warn(f"Run {failed.run} has failed. Rolling back.")

    def _warn(self, text: str) -> None:
        self.host.say(text, "warn")

    async def restart(self) -> None:
        if self.session.node.spec.url:
            raise self.session.node.spec.no_shell()
        draft = self.session.draft
        if draft is None:
            self.host.perform("Profile.choose")
            return
        if draft.file and draft.changed_on_disk:
            draft.reload()
        await self.launch(draft)

    async def roll_back(self) -> None:
        from servedeck.backends.operations.way_back import plan_last_good

        draft = self.session.draft
        assert draft
        with self.host.working("checking the last good launch", cancellable=True):
            back, plan = await plan_last_good(self.session.fleet, self.session.deployment_servers, draft.profile)
        await self.launch(back, plan)

    async def stop(self) -> None:
        from servedeck.backends.operations import execution
        from servedeck.backends.operations.planning import plan_stop, wait_for_steady_state

        async with self.session.fleet.rolling_back:  # it is the returning server that is meant
            await wait_for_steady_state(self.session.node)
        server = self._server()
        draft = self.session.draft
        if not any(one.present or one.awaits_dismissal for one in self.session.deployment_servers):
            raise ServedeckError(f"{server.label} is not running.")
        plan = await plan_stop(self.session.fleet, [server], draft.profile if draft else None)
        if not any(one.present for one in plan.stops):
            await execution.stop(self.session.fleet, plan, lambda step: None)
            self.session.look_away()
            self.host.say(f"Dismissed {server.label}. Its run stays on the Runs pane.")
            return
        if await self.confirm(plan):
            with self.host.working("stopping") as job:
                job.outlives_console = plan.is_on_one_node
                await execution.stop(self.session.fleet, plan, self.host.progress)
            self.host.say(f"Stopped {server.label}: processes gone, port free.", "good")
