"""The on_ready and on_failed commands."""

import signal

from tests.support.box import is_alive
from tests.support.waiting import wait_for


def configure_endless_hook(box):
    """Returns a function that waits for the ids of the hook, of its child, and of a child that ignores TERM."""
    script = "sleep 600 & child=$!; (trap '' TERM; exec sleep 600) & echo $$ $child $! > new; mv new pids; wait"
    box.configure(on_ready=["sh", "-c", script])
    box.profile()

    def pids():
        wait_for((box.root / "pids").exists)
        return [int(word) for word in (box.root / "pids").read_text().split()]

    return pids


def test_a_hook_that_runs_past_its_time_is_ended_with_its_children(box):
    pids = configure_endless_hook(box)
    box.shorten("backends.operations.hooks", HOOK_S=5)
    errors = box.run("up", "llm", "--yes").stderr
    assert "on_ready was ended after 5 s" in errors
    wait_for(lambda: not any(map(is_alive, pids())))


def test_an_interrupted_command_ends_its_hook(box):
    pids = configure_endless_hook(box)
    up = box.start("up", "llm", "--yes")
    running = pids()
    up.send_signal(signal.SIGINT)
    up.communicate()
    wait_for(lambda: not any(map(is_alive, running)))


def test_a_hook_that_fails_or_cannot_start_is_reported(box):
    box.profile()
    box.configure(on_ready=["sh", "-c", "exit 7"])
    assert "on_ready exited with status 7" in box.run("up", "llm", "--yes").stderr
    box.configure(on_ready=["/nonexistent/hook"])
    assert "on_ready did not run" in box.run("up", "llm", "--yes").stderr
