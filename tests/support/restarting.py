"""What `servedeck up` and `down` do, called in the test's own process, on any fleet."""

from servedeck.backends.operations import execution
from servedeck.backends.operations.choosing import Selection, servers_to_stop
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.planning import plan_stop
from servedeck.backends.operations.restarts import Listener, RestartInProgress
from servedeck.backends.operations.rollback_plans import plan_restart


def _draft(fleet, name, edits):
    return Draft.of_file(fleet.profiles.load(name), edits=list(edits))


async def plan(fleet, *edits, name="llm", roll_back_to="what_it_stops"):
    return await plan_restart(fleet, _draft(fleet, name, edits), roll_back_to=roll_back_to)


async def start(fleet, *edits, name="llm", roll_back_to="what_it_stops", say=print):
    """The restart, once its servers have been started."""
    confirmed = await plan(fleet, *edits, name=name, roll_back_to=roll_back_to)
    restart = RestartInProgress(fleet, confirmed, _draft(fleet, name, edits).profile)
    await restart.start(say)
    return restart


async def up(fleet, *edits, **options):
    restart = await start(fleet, *edits, **options)
    return await restart.follow(Listener())


async def down(fleet, **selection):
    servers = await servers_to_stop(fleet, Selection(**selection))
    return await execution.stop(fleet, await plan_stop(fleet, servers), print)
