"""The keys that start and stop servers. Each shows a plan first, and only `y` confirms it."""

from dataclasses import replace
from typing import TYPE_CHECKING

from servedeck.backends.nodes.state import Server
from servedeck.profiles.errors import ServedeckError
from servedeck.tui.host import Host

if TYPE_CHECKING:
    from servedeck.backends.operations.draft import Draft
    from servedeck.backends.operations.plans import Plan


def confirming_keys(verb: str, refused: bool, errors: bool) -> dict[str, str]:
    return {} if refused else {"F": f"{verb} in spite of the errors"} if errors else {"y": verb}


class Changes:
    def __init__(self, host: Host) -> None:
        self.host, self.session = host, host.session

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
        return await self.host.show(
            title, lambda width: plan_lines(plan, width, self.session.node.now()), keys, guarded=True
        )

    async def launch(self, draft: "Draft", plan: "Plan | None" = None) -> None:
        from servedeck.backends.operations import deploy
        from servedeck.backends.operations.checks import warning
        from servedeck.backends.operations.plans import plan_launch

        with self.host.working("checking the launch", cancellable=True):
            plan = plan or await plan_launch(self.session.fleet, draft)
        if dropped := self.session.edits_dropped_by(draft, plan.places):
            lost = warning(None, f"This drops the staged edits of {', '.join(dropped)}; w would write them first.")
            plan = replace(plan, problems=[*plan.problems, lost])
        if key := await self.confirm(plan):
            self.host.show_pane("Live")
            self.session.look_at(plan.places)
            with self.host.working(f"{plan.verb}ing") as job:
                job.outlives_console = plan.is_one_step
                await deploy.carry_out(self.session.fleet, plan, self.host.progress, force=key == "F")
            self.session.launched(draft, plan.places)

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
        from servedeck.backends.operations.deploy import plan_rollback

        draft = self.session.draft
        assert draft
        with self.host.working("checking the last good launch", cancellable=True):
            back, plan = await plan_rollback(self.session.fleet, draft, self.session.failed_member or self._server())
        await self.launch(back, plan)

    async def stop(self) -> None:
        from servedeck.backends.operations import deploy
        from servedeck.backends.operations.plans import plan_stop

        server, draft = self._server(), self.session.draft
        if not any(member.present for member in self.session.members):
            raise ServedeckError(f"{server.label} is not running.")
        plan = await plan_stop(self.session.fleet, [server], draft.profile if draft else None)
        if await self.confirm(plan):
            with self.host.working("stopping") as job:
                job.outlives_console = len(plan.stops) == 1
                await deploy.stop(self.session.fleet, plan, self.host.progress)
            self.host.say(f"Stopped {server.label}: processes gone, port free.", "good")
