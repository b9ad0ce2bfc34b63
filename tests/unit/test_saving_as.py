"""A draft that is saved under a new name, and a pasted wrapper that becomes one."""

import pytest

from servedeck.backends.operations.draft import Draft, draft_for
from servedeck.backends.operations.import_engines import UnknownEngineError
from servedeck.backends.operations.import_files import from_text
from servedeck.backends.operations.staging import save_as
from servedeck.profiles.edits import parse_edit
from servedeck.profiles.errors import ExistsError, InputError
from servedeck.profiles.store import ProfileStore
from servedeck.profiles.values import KEEP
from tests.support.restarting import plan, up

THEIRS = """\
# Tuned for long prompts
extends = "base"
unset = ["max-running-requests"]
description = "not # a comment"

[flags]
tp-size = 2  # one socket
api-key = "opensesame1"  # was opensesame1
"""


async def test_a_file_that_only_a_run_names_belongs_elsewhere(cluster, tmp_path):
    server = (await up(cluster.fleet)).launch.lead
    draft = draft_for(cluster.fleet, server)
    another_store = ProfileStore(tmp_path / "bob")
    assert not draft.belongs_elsewhere(cluster.fleet.profiles)
    assert draft.belongs_elsewhere(another_store)
    assert draft.copy().belongs_elsewhere(another_store)
    assert not Draft.of_file(another_store.load(str(draft.file.path))).belongs_elsewhere(another_store)


def test_a_copy_has_the_edits_the_comments_and_what_it_inherited_but_no_secret(cluster, tmp_path):
    cluster.profile("base", {"max-running-requests": 4}, env={"NCCL_DEBUG": "WARN"})
    original = cluster.fleet.profiles.path_of("theirs")
    original.write_text(THEIRS)
    draft = Draft.of_file(cluster.fleet.profiles.load("theirs"), edits=["tp-size=4"])
    wanted = draft.profile.model_copy(update={"flags": {**draft.profile.flags, "api-key": KEEP}})
    copy = draft.save_as(ProfileStore(tmp_path / "bob"), "mine")
    assert copy.profile == wanted
    assert "# Tuned for long prompts" in copy.text
    assert "tp-size = 4  # one socket" in copy.text
    assert "opensesame1" not in copy.text
    assert (draft.name, draft.file, draft.staged) == ("mine", copy, [])
    assert original.read_text() == THEIRS


async def test_the_new_profile_still_replaces_its_server_and_no_name_is_taken_twice(cluster):
    server = (await up(cluster.fleet)).launch.lead
    draft = Draft.of_file(cluster.fleet.profiles.load("llm"), edits=["tp-size=1"])
    with pytest.raises(ExistsError):
        await save_as(cluster.fleet, draft, "llm", server)
    await save_as(cluster.fleet, draft, "mine", server)
    assert draft.replaces == server.address
    assert [str(change) for change in (await plan(cluster.fleet, name="mine")).launches[0].changes] == [
        "tp-size unset → 1"
    ]


async def test_nothing_is_written_where_a_secret_would_be_lost(cluster):
    cluster.profile(flags={"api-key": "opensesame1"})
    draft = Draft.of_file(cluster.fleet.profiles.load("llm"))
    with pytest.raises(InputError, match="would lack api-key"):
        await save_as(cluster.fleet, draft, "mine", None)
    draft.stage([parse_edit("env.HF_TOKEN=typed-just-now")])
    with pytest.raises(InputError, match="HF_TOKEN would put a secret"):
        draft.save_as(cluster.fleet.profiles, "mine")
    assert cluster.fleet.profiles.names() == ["llm"]


def test_a_wrapper_is_imported_once_its_engine_is_named():
    script = "export NCCL_DEBUG=WARN\n./serve.sh --model-path /m --tp-size 2 > log 2>&1 &\ntail --follow log\n"
    with pytest.raises(UnknownEngineError):
        from_text(script)
    profile = from_text(script, "sglang").profile
    assert (profile.engine, profile.command, profile.env) == ("sglang", ["./serve.sh"], {"NCCL_DEBUG": "WARN"})
    assert profile.flags == {"model-path": "/m", "tp-size": 2}


@pytest.mark.parametrize("text", ["", "echo hello", "# nothing"])
def test_text_with_no_command_is_not_worth_asking_about(text):
    with pytest.raises(InputError) as raised:
        from_text(text)
    assert raised.type is InputError
