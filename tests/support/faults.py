"""A restart that is held at one of its steps, and the faults that can strike it there."""

import contextlib
import errno
import fcntl
import os
import re
import signal
import time

from servedeck.backends.agent.processes import procs
from tests.support.box import is_alive
from tests.support.waiting import wait_for

STEPS = ["check", "drain", "stop", "launch", "cleanup", "rollback"]
"""`check` is the keeper's, under its locks. `cleanup` ends what the failed launch has left; `rollback` is loading."""
HANG_S = 2


def send(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def child_of(parent):
    return next((pid for pid, process in procs.table().items() if process.parent == parent and process.alive), None)


class HeldRestart:
    """An `up` that waits at `step` until it is released.

    With `lag_s`, the fault comes that long after the release, wherever the restart then is. The step may then also be
    `plan`, which begins as the agent starts.
    """

    def __init__(self, node, step, outcome, lag_s=None):
        self.node = node
        self.step = step
        self.outcome = outcome
        self.lag_s = lag_s
        self.is_held = lag_s is None
        self.old = node.serving()
        self.old_pid = procs.port_holder(node.box.port)
        self.new = node.new_setup(outcome)
        self.keeper = None
        self._gate = {
            "drain": self.old.draining,
            "stop": self.old.worker_exit,
            "launch": self.new.loading,
            "cleanup": self.new.worker_exit,
            "rollback": self.old.loading,
        }.get(step)

    def reach_step(self, through_relay=False):
        node = self.node
        node.connect(through_relay)
        node.box.profile(flags=self.new.flags)
        if self._gate:
            self._gate.close()
        if self.outcome == "hang-then-crash" and self.step in ("plan", "check", "drain", "stop"):
            self.new.loading.close()
        # No keeper can make its record, which is the last of its checks, while this lock is held.
        self._numbering = (node.records / "numbering.lock").open()
        fcntl.flock(self._numbering, fcntl.LOCK_EX)
        self.up = node.command("up", "llm", "--yes", "--drain=600")
        self.link = wait_for(lambda: child_of(self.up.pid), explain=node.describe)
        self.agent = wait_for(lambda: child_of(self.link)) if through_relay else self.link
        node.connect(through_relay=False)
        if self.step != "plan":
            self.keeper = wait_for(self._keeper_at_its_check, explain=node.describe, pause=0.3)
        if self._gate:
            self._numbering.close()
            wait_for(self._gate.holds, explain=node.describe)
        if self.step in ("stop", "cleanup"):  # or it would send KILL after some seconds
            send(self.keeper, signal.SIGSTOP)
        assert self._is_at_step(), node.describe()
        if not self.is_held:
            self._open()
            time.sleep(self.lag_s)

    def _keeper_at_its_check(self):
        for pid in self.node.strays():
            if any(path.endswith("numbering.lock") for path in procs.open_files(pid).values()):
                return pid
        return None

    def _is_at_step(self):
        if self._gate:
            return self._gate.holds()
        return not self.new.loading.arrivals() and self.node.serving() is self.old

    def _open(self):
        self._numbering.close()
        if self._gate:
            self._gate.open()
        if self.step in ("stop", "cleanup"):
            send(self.keeper, signal.SIGCONT)

    def release(self, was_cut_short=False):
        """Call it once the fault has struck."""
        if self.is_held:
            assert was_cut_short or self._is_at_step(), self.node.describe()
            if self.outcome == "hang-then-crash" and self.step == "launch":
                time.sleep(HANG_S)
            self._open()
        if not self.new.loading.path.exists():
            time.sleep(HANG_S)
            self.new.loading.open()

    def expect_finished(self):
        """The new set-up serves, or the old one is back if that failed."""
        serving = self.node.wait_until_serving()
        if self.step == "plan":  # the node may never have got the plan
            assert serving in (self.old, self.new)
            return
        assert serving is (self.new if self.new.is_good else self.old), self.node.describe()
        assert self.new.loading.arrivals() and not is_alive(self.old_pid), self.node.describe()

    def expect_up_to_end_truthfully(self):
        """3 says that it lost the node."""
        assert self.up.wait() in (3, 0 if self.new.is_good else 1), self.up.said()


def follow_the_offer(node, text):
    """The profile is still the one that was being launched, so only the way back can help where that fails."""
    offer = re.search(r"`servedeck (up .*?)`", text)
    assert offer, text
    node.command(*offer[1].split(), "--yes").wait()


def serve_or_follow_status(node):
    """Either the server is ready, or `status` says what happened and how to get it back."""

    def decided():
        _, servers = node.listed()
        states = {server["state"] for server in servers}
        return servers if states & {"ready", "failed"} and not states & {"starting", "stopping", "unknown"} else None

    servers = wait_for(decided, explain=node.describe)
    if any(server["state"] == "ready" for server in servers):
        return
    notes = " ".join(server["note"] or "" for server in servers)
    assert "keeper ended" in notes or "could not be brought back" in notes, f"{notes}\n{node.describe()}"
    follow_the_offer(node, notes)


def console_killed(restart):
    restart.reach_step()
    restart.up.process.kill()
    restart.up.wait()
    restart.release()
    restart.expect_finished()


def agent_killed(restart):
    restart.reach_step()
    restart.up.process.send_signal(signal.SIGSTOP)  # or it would start another agent at once
    send(restart.agent, signal.SIGKILL)
    wait_for(lambda: not is_alive(restart.agent))
    restart.release()
    restart.expect_finished()
    restart.up.process.send_signal(signal.SIGCONT)
    restart.expect_up_to_end_truthfully()


def _link_dead(restart, dies_by, ends_by):
    restart.reach_step(through_relay=True)
    restart.node.link_down.touch()
    restart.node.dead_link = [restart.link, restart.agent]
    send(restart.link, dies_by)
    assert is_alive(restart.agent) or not restart.is_held
    restart.release()
    restart.expect_finished()
    restart.node.link_down.unlink()
    restart.node.dead_link = []
    send(restart.link, ends_by)
    restart.expect_up_to_end_truthfully()


def link_cut(restart):
    _link_dead(restart, signal.SIGUSR1, signal.SIGKILL)


def link_frozen(restart):
    _link_dead(restart, signal.SIGSTOP, signal.SIGCONT)


def _kill_keeper(restart):
    send(restart.keeper, signal.SIGKILL)
    wait_for(lambda: not is_alive(restart.keeper))


def keeper_killed(restart):
    """`up` is still there, and makes the rollback itself."""
    restart.reach_step()
    _kill_keeper(restart)
    restart.release()
    assert restart.up.wait() in (0, 1), restart.up.said()
    if not restart.is_held:
        serve_or_follow_status(restart.node)


def keeper_and_console_killed(restart):
    restart.reach_step()
    restart.up.process.kill()
    restart.up.wait()
    _kill_keeper(restart)
    restart.release()
    serve_or_follow_status(restart.node)


@contextlib.contextmanager
def _full_disk(node):
    filler = node.state_dir / "filler"
    with filler.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            assert error.errno == errno.ENOSPC
    yield
    filler.unlink()


def disk_full(restart):
    """The room that the keeper holds back is enough for the rollback."""
    restart.reach_step()
    with _full_disk(restart.node):
        restart.release()
        if restart.is_held and restart.step == "check":
            assert restart.up.wait() == 1 and "Nothing was stopped" in restart.up.said()
        elif restart.is_held and restart.outcome != "fail-and-stay":  # only its log could show that failure
            wait_for(lambda: not is_alive(restart.old_pid) and restart.node.serving(), explain=restart.node.describe)
        else:
            time.sleep(HANG_S)
    assert restart.up.wait() in (0, 1), restart.up.said()
    if not restart.is_held:
        serve_or_follow_status(restart.node)


def _reserve_of(keeper):
    files = procs.open_files(keeper).items()
    return next((f"/proc/{keeper}/fd/{fd}" for fd, path in files if re.search("/machines/.*deleted", path)), None)


def disk_stays_full(restart):
    """Holding the keeper's reserve open stands for another writer, which takes that room as soon as it is free."""
    node = restart.node
    restart.reach_step()
    with _full_disk(node), open(_reserve_of(restart.keeper) or os.devnull, "rb"):
        restart.release()
        if restart.outcome != "fail-and-stay":  # only its log could show that failure
            wait_for(lambda: not _reserve_of(restart.keeper), explain=node.describe)
        told, servers = node.listed()
        assert "is full" in told["disk_note"]
        assert "ready" not in [server["state"] for server in servers] or node.serving()
    assert restart.up.wait() in (0, 1), restart.up.said()


def _second_operator(restart, *words):
    """Returns its exit status, once both commands have ended."""
    second = restart.node.command(*words, "--yes", user="second")
    if restart.is_held and restart.step == "cleanup":  # it waits for the rollback to get under way
        wait_for(lambda: child_of(second.pid), explain=second.said)
    elif restart.is_held:
        wait_for(lambda: second.has_ended() or "started run" in second.said(), explain=second.said)
    is_locked = restart.step in ("check", "drain", "stop")
    if restart.is_held and is_locked:
        assert second.wait() == 4 and "locked by ops" in second.said(), second.said()
    elif restart.is_held and restart.step != "cleanup":
        assert "TERM to" in second.said(), second.said()
    restart.release(was_cut_short=restart.step in ("launch", "rollback"))
    assert restart.up.wait() in (0, 1, 4), restart.up.said()
    return second.wait()


def second_up(restart):
    """It launches the same profile, so where that fails it must take the way back over."""
    restart.reach_step()
    if restart.step == "launch":  # its own launch is not to wait at the first one's gate
        restart.node.box.profile(flags=restart.node.new_setup(restart.outcome).flags)
    assert _second_operator(restart, "up", "llm") in (0, 1, 4)
    if restart.is_held and restart.step == "launch":
        assert "second stopped this launch" in restart.up.said()


def second_down(restart):
    """A stop that was asked for stands, and the first operator is told of it."""
    node = restart.node
    restart.reach_step()
    status = _second_operator(restart, "down", "--profile=llm")
    assert status in (0, 4)
    if status == 4 or (not restart.is_held and node.serving()):
        return
    wait_for(lambda: not node.strays() and not procs.port_holder(node.box.port), explain=node.describe)
    if restart.is_held and restart.step != "cleanup":
        assert "stopped by second" in restart.up.said()
        follow_the_offer(node, restart.up.said())
    else:  # the restart may have been over by then
        node.start_afresh()


FAULTS = {
    "console": console_killed,
    "link-cut": link_cut,
    "link-frozen": link_frozen,
    "agent": agent_killed,
    "keeper": keeper_killed,
    "keeper-and-console": keeper_and_console_killed,
    "disk-full": disk_full,
    "disk-stays-full": disk_stays_full,
    "second-up": second_up,
    "second-down": second_down,
}


TABLE = [(fault, step) for fault in FAULTS for step in STEPS]
IN_CI = [
    ("console", "rollback"),
    ("link-cut", "drain"),
    ("link-frozen", "launch"),
    ("agent", "stop"),
    ("keeper", "launch"),
    ("keeper-and-console", "cleanup"),
    ("disk-full", "stop"),
    ("disk-stays-full", "launch"),
    ("second-up", "launch"),
    ("second-down", "launch"),
]
"""Every fault and every step at least once."""


def strike(node, fault, step, outcome, lag_s=None):
    FAULTS[fault](HeldRestart(node, step, outcome, lag_s))
    node.check()
