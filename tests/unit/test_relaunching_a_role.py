"""A role's own command and variables count for a relaunch, as those of its profile do."""

import os

import pytest

from servedeck.backends.agent.launchers import process_snapshots
from servedeck.backends.agent.store import parts, run_secrets
from servedeck.backends.agent.store.records import Records
from servedeck.backends.protocol.records import RunRecord, RunStatus, StoredProfile, StoredRole


@pytest.mark.parametrize(("launched_after_s", "has_changed"), [(-1, True), (1, False)])
def test_an_edit_to_a_roles_wrapper_script_is_noticed(tmp_path, launched_after_s, has_changed):
    script = tmp_path / "prefill.sh"
    script.write_text("exec server\n")
    command = ["sh", str(script)]
    record = RunRecord(
        "sglang",
        30000,
        role="prefill",
        profile=StoredProfile({}, roles={"prefill": StoredRole(command)}),
        argv=[*command, "--port", "30000"],
        env={"PATH": os.defpath},
        started=script.stat().st_ctime + launched_after_s,
    )
    assert process_snapshots.has_wrapper_changed(record) == has_changed


def test_only_inherited_variables_are_forgotten_once_no_rollback_can_follow(tmp_path):
    records = Records(str(tmp_path))
    profile = StoredProfile({"SHARED": {"keep": True}}, roles={"decode": StoredRole(env={"OWN": {"keep": True}})})
    record = RunRecord("sglang", 30000, role="decode", profile=profile, argv=["server"])
    hidden = parts.HiddenVariables({"SHARED": "a", "OWN": "b", "INHERITED": "c"})
    with records.numbering():
        run = records.create(record, RunStatus(), {parts.VARIABLES: hidden})
    run_secrets.forget_inherited(records, run)
    assert run_secrets.load(records, run).kept == {"SHARED": "a", "OWN": "b"}
