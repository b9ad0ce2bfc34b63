"""An owner's log, a unit's files, and variables that name others."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servedeck.backends.agent.launchers.kinds import systemd
from servedeck.backends.agent.logs.copying import first_failure
from servedeck.backends.agent.logs.sources import ContainerLog, Entry, Journal, nanoseconds
from servedeck.backends.agent.processes.supervisors import NamedUnit, unit_in_cgroup
from servedeck.backends.agent.servers.owner_link import OwnerLink
from servedeck.backends.agent.servers.run_data import RunData
from servedeck.backends.agent.store.records import Records
from servedeck.backends.agent.units.unit_files import UnitFiles, read_variables
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.protocol.launchers import Instance, LauncherSettings
from servedeck.backends.protocol.records import RunRecord, RunStatus
from servedeck.backends.protocol.words import Expansion

STAMP = b"2026-03-01T10:00:00.000000007Z "


def test_times_are_read_with_their_zone_and_all_their_decimals():
    assert nanoseconds("1970-01-01T02:00:01.5+02:00") == 1_500_000_000
    assert nanoseconds("1970-01-01T00:00:00.000000007Z") == 7


def test_a_containers_stamps_are_taken_out_and_the_servers_own_stay():
    log = ContainerLog("docker", "llm")
    assert log.entry(STAMP + b"0.1 " + STAMP + b"I " + STAMP + b"loaded\n").text == b"0.1 I loaded\n"
    assert log.entry(STAMP + STAMP + b"at 2026-03-01T10:00:00Z it\n").text == STAMP + b"at 2026-03-01T10:00:00Z it\n"
    assert log.entry(b"Error: no such container\n") is None


def test_the_journal_gives_a_line_with_a_control_character_as_bytes():
    line = json.dumps({"__REALTIME_TIMESTAMP": "12", "MESSAGE": list(b"\r5%")}).encode()
    assert Journal([]).entry(line) == Entry(12_000, b"\r5%\n")


@pytest.mark.parametrize(
    ("launches", "first"),
    [
        (["fails 1", "fails 2", "starting"], "fails 1"),
        (["fired up and ready to roll; crashes", "starting"], "fired up and ready to roll; crashes"),
        (["fails 0", "fired up and ready to roll", "fails 1", "fails 2"], "fails 1"),
    ],
)
def test_the_first_failure_of_a_loop_is_the_first_since_it_last_served(launches, first):
    entries = [Entry(0, f"{line}\n".encode()) for text in launches for line in ("server_args=ServerArgs()", text)]
    assert first_failure(entries, ENGINES["sglang"].traits).decode().splitlines()[1:] == [first]


@pytest.mark.parametrize(
    ("cgroup", "unit"),
    [
        ("0::/system.slice/llm.service", NamedUnit("llm.service", None)),
        ("0::/user.slice/user-1000.slice/user@1000.service/app.slice/llm@a.service", NamedUnit("llm@a.service", 1000)),
        ("0::/user.slice/user-1000.slice/user@1000.service/tmux-spawn-1.scope", None),
        ("0::/system.slice/ssh.service", None),
    ],
)
def test_a_control_group_names_its_unit(cgroup, unit):
    assert unit_in_cgroup(cgroup) == unit


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")))
def test_any_value_is_read_back_from_the_file_of_variables(value):
    _, variables = UnitFiles("user", "llm.service").for_launch(["/bin/x"], {"A": value, "B": "2"}, "", [], [])
    assert read_variables(variables.text) == {"PYTHONUNBUFFERED": "1", "A": value, "B": "2"}


def test_only_root_may_change_a_system_unit(monkeypatch):
    monkeypatch.setattr(systemd.os, "geteuid", lambda: 12345)
    system = systemd.SystemdLauncher(LauncherSettings("systemd", unit="llm.service"))
    user = systemd.SystemdLauncher(LauncherSettings("systemd", unit="llm.service", scope="user"))
    assert "may not stop or change" in system.preview_stop(None, is_replaced=True).refusal
    assert user.why_not_allowed() == ""


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("PATH", "/x:$PATH", "/x:/bin"),
        ("LD_LIBRARY_PATH", "/x:${LD_LIBRARY_PATH}", "/x"),
        ("NOTE", "$$PATH costs 5$ ${PATH}s:", "$PATH costs 5$ /bins:"),
    ],
)
def test_a_variable_is_extended_from_what_the_server_inherits(name, text, value):
    assert Expansion(text).value_of(name, {"PATH": "/bin"}) == value


def test_a_try_that_the_owner_has_not_counted_yet_is_one_restart(tmp_path):
    instance = Instance("llm.service")
    data = RunData(Records(str(tmp_path)), RunRecord("vllm", 8000), readonly=True)
    owner = OwnerLink(data, instance, ENGINES["vllm"].traits).after_end(RunStatus(), is_being_tried=True)
    assert json.dumps(owner.restarts) == "1"
