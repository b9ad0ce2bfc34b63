"""The keys that start and stop servers. Each shows a plan first, and only `y` confirms it."""

import asyncio
import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING

from servedeck.backends.nodes.state import Server
from servedeck.profiles.errors import LoginError, ServedeckError
from servedeck.tui.dialogs import TOGGLE_KEY
from servedeck.tui.host import Host
from servedeck.tui.session import RolledBack

if TYPE_CHECKING:
    from servedeck.backends.operations.deploy import Place
    from servedeck.backends.operations.draft import Draft
    from servedeck.backends.operations.plans import Plan
    from servedeck.backends.operations.rollback import Rollback


def confirming_keys(verb: str, refused: bool, errors: bool) -> dict[str, str]:
    return {} if refused else {"F": f"{verb} in spite of the errors"} if errors else {"y": verb}


def rollback_key(enabled: bool) -> dict[str, str]:
    return {TOGGLE_KEY: "do not roll back" if enabled else "roll back"}


class Changes:
    def __init__(self, host: Host) -> None:
        self.host, self.session = host, host.session
        self.guarded_launches = 0
        """Those that this console would roll back if they failed."""
        self._rolling_back = asyncio.Lock()

    @property
    def has_failed(self) -> bool:
        return any(member.state == "failed" for member in self.session.members)

    def _server(self) -> Server:
        if self.session.server is None:
            raise ServedeckError(f"There is no server on {self.session.node.name}.")
        return self.session.server

    async def confirm(self, plan: "Plan") -> str | None:
        from servedeck.tui.views.plans import plan_lines

        nodes = dict.fromkeys(
            [*(launch.member.node for launch in plan.launches), *(server.node for server in plan.stops)]
        )
        title = f"{plan.verb.capitalize()} {plan.name or 'the server'} on {', '.join(nodes)}?"
        keys = confirming_keys(plan.verb, bool(plan.refusal), bool(plan.errors))
        if keys and plan.launches and plan.fallbacks:
            keys |= rollback_key(plan.way_back.enabled)
        return await self.host.show(
            title, lambda width: plan_lines(plan, width, self.session.node.now()), keys, guarded=True
        )

    async def _confirm_launch(self, plan: "Plan") -> "tuple[str | None, Plan]":
        from servedeck.backends.operations.rollback import turned_off

        shown = plan
        while (key := await self.confirm(shown)) == TOGGLE_KEY:
            shown = turned_off(plan) if shown is plan else plan
        return key, shown

    async def launch(self, draft: "Draft", plan: "Plan | None" = None) -> None:
        from servedeck.backends.operations.checks import warning
        from servedeck.backends.operations.plans import plan_launch
        from servedeck.backends.operations.rollback import Rollback, settled_all, start_guarded

        async with self._rolling_back:  # a plan made now would not know of the server that is being brought back
            pass
        with self.host.working("checking the launch", cancellable=True):
            plan = plan or await plan_launch(self.session.fleet, draft)
        if dropped := self.session.edits_dropped_by(draft, plan.places):
            lost = warning(None, f"This drops the staged edits of {', '.join(dropped)}; w would write them first.")
            plan = replace(plan, problems=[*plan.problems, lost])
        key, plan = await self._confirm_launch(plan)
        if not key:
            return
        self.host.show_pane("Live")
        self.session.look_at(plan.places)
        rollback = Rollback.of_plans(self.session.fleet, [plan], draft.profile)
        with self.host.working(f"{plan.verb}ing") as job:
            job.outlives_console = plan.is_one_step and not rollback.runs
            places = await start_guarded(self.session.fleet, plan, rollback, self.host.progress, force=key == "F")
        self.session.launched(draft, plan.places)
        if rollback.runs:
            self.guarded_launches += 1
            try:
                returning = await self._guard(draft, places, rollback)
            finally:
                self.guarded_launches -= 1
            with contextlib.suppress(ServedeckError):  # a newer launch has replaced it
                await rollback.finish_if_back(await settled_all(self.session.fleet, returning))

    async def _guard(self, draft: "Draft", places: "list[Place]", rollback: "Rollback") -> "list[list[Place]]":
        """Returns the launches that it has started in a failed one's place."""
        from servedeck.backends.operations import deploy

        fleet = self.session.fleet
        outcome = None
        while outcome is None:
            try:
                outcome = await deploy.settled(fleet, places)
            except LoginError:  # until the operator logs in again
                await asyncio.sleep(1)
            except ServedeckError:  # a newer launch has replaced this one
                return []
        failed = outcome.lead
        if outcome.ready:
            await rollback.finish()
        if failed.state != "failed" or not failed.run:
            return []
        async with self._rolling_back:
            self.session.note_failure(RolledBack(failed.node, failed.run, failed.record, failed.report))
            self.session.keep_edits(failed, draft)
            self.host.say(f"Run {failed.run} has failed. Rolling back.", "warn")
            returning = await rollback.start(lambda step: self.host.say(step, "warn"), failed)
            if returning and (servers := deploy.find(fleet, returning[0])):
                self.session.came_back(servers[0], failed)
        if rollback.problems:
            raise ServedeckError(" ".join(rollback.problems))
        return returning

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
        from servedeck.backends.operations.rollback import plan_last_good

        draft = self.session.draft
        assert draft
        with self.host.working("checking the last good launch", cancellable=True):
            back, plan = await plan_last_good(self.session.fleet, self.session.members, draft.profile)
        await self.launch(back, plan)

    async def stop(self) -> None:
        from servedeck.backends.operations import deploy
        from servedeck.backends.operations.plans import plan_stop

        async with self._rolling_back:
            server, draft, members = self._server(), self.session.draft, self.session.members
        is_running = any(member.present for member in members)
        if not (is_running or any(member.awaits_dismissal for member in members)):
            raise ServedeckError(f"{server.label} is not running.")
        plan = await plan_stop(self.session.fleet, [server], draft.profile if draft else None)
        if not any(member.present for member in plan.stops):
            await deploy.stop(self.session.fleet, plan, lambda step: None)
            self.session.look_away()
            self.host.say(f"Dismissed {server.label}. Its run stays on the Runs pane.")
            return
        if await self.confirm(plan):
            with self.host.working("stopping") as job:
                job.outlives_console = len(plan.stops) == 1
                await deploy.stop(self.session.fleet, plan, self.host.progress)
            self.host.say(f"Stopped {server.label}: processes gone, port free.", "good")
