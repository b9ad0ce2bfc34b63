"""The files that every Unix user of a node can write: holds, presence and activity."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest

from servedeck.backends.agent.store import activity, holds, locks, presences
from servedeck.backends.agent.store.folder import StateFolder
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.sharing import Hold, Presence


@pytest.fixture(autouse=True)
def own_shared_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "FOLDER", str(tmp_path))


def post(name, *entries):
    lines = [entry if isinstance(entry, str) else json.dumps(entry) for entry in entries]
    with open(locks.shared_path(name), "a") as file:
        print(*lines, sep="\n", file=file)


def hold_of(user):
    return Hold(user, "an eval", time.time(), time.time() + 60)


def test_only_a_sound_hold_counts_and_its_text_is_one_short_line():
    now = time.time()
    sound = {"user": "al\x1b[2Jice", "reason": "two\nlines" + "x" * 999, "since": now, "until": now + 60, "port": 1}
    ends = [now - 1, now + 30 * 86400, float("nan"), float("inf"), 10**400, "soon"]
    post("holds", "{", "[]", "[" * 9999, *({**sound, "port": 2, "until": until} for until in ends), sound)
    (found,) = holds.current()
    assert (found.port, found.user, found.reason[:9], len(found.reason)) == (1, "al [2Jice", "two lines", 200)


def test_a_hold_is_renewed_by_its_holder_alone_and_released_only_by_the_holders_name():
    holds.take(hold_of("alice"), [1, 2])
    holds.take(hold_of("alice"), [1, 2])
    with pytest.raises(AgentError, match="held by alice"):
        holds.take(hold_of("bob"), [2, 3])
    assert holds.release([1], "bob") is None
    assert [hold.port for hold in holds.current()] == [1, 2]
    assert holds.release([1], "alice").user == "alice"
    assert holds.current() == ()


def test_a_link_in_the_files_place_is_not_written_through(tmp_path):
    precious = tmp_path / "precious"
    precious.write_text("mine")
    Path(locks.shared_path("holds")).symlink_to(precious)
    with pytest.raises(AgentError, match="cannot be written"):
        holds.take(hold_of("alice"), [1])
    assert (holds.current(), precious.read_text()) == ((), "mine")


def test_a_presence_counts_while_its_agent_lives_and_renews_it():
    with subprocess.Popen(["true"]) as ended:
        pass
    entry = {"agent": os.getppid(), "renewed": time.time(), "presence": {"user": "bob", "staged": ["api-key=abc"]}}
    lapsed = {**entry, "renewed": time.time() - presences.LEASE_S - 1}
    post("presences", *({**entry, "agent": pid} for pid in (ended.pid, 0, -1, 10**30)), lapsed, "{", entry)
    own = presences.OwnPresences("ops")
    own.announce((Presence(measuring="a probe"),))
    assert presences.of_others() == (Presence("bob", None, ("api-key",)),)
    assert "a probe" in Path(locks.shared_path("presences")).read_text()
    own.withdraw()
    assert "a probe" not in Path(locks.shared_path("presences")).read_text()


def test_activity_is_in_order_with_no_duplicate_and_the_future_hides_nothing(tmp_path):
    folder = StateFolder(str(tmp_path / "state"))
    now = time.time()

    def entry(offset_s, text):
        return {"time": now + offset_s, "user": "bob", "text": text, "uid": os.getuid() + 1}

    post("activity", entry(-10, "second"), entry(-20, "first"), entry(-10, "second"))
    activity.log(folder, "ops", "third")
    assert [one.text for one in activity.recent(folder)] == ["first", "second", "third"]
    post("activity", *(entry(9000 + number, "from a wrong clock") for number in range(activity.SHOWN)))
    assert activity.recent(folder)[-1].text == "third"
