"""Profiles and configuration as people type them, and importing what they already have."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.import_files import from_file, from_text
from servedeck.backends.operations.server_specs import server_specs
from servedeck.profiles.edits import parse_edit
from servedeck.profiles.errors import InputError
from servedeck.profiles.store import ProfileStore, examples

CLEAN = """engine = "sglang"  # the engine

[flags]
model-path = "/m"
# Tuned on the long prompts.
mem-fraction-static = 0.88
tp = 8
enable-metrics = true

[env]
NCCL_P2P_DISABLE = "1"
"""
TYPED = {
    "underscores": CLEAN.replace("mem-fraction-static", "mem_fraction_static").encode(),
    "dashes": CLEAN.replace("model-path", "--model-path").encode(),
    "quoted numbers": CLEAN.replace("0.88", '"0.88"').replace("= 8", '= "8"').replace("true", '"True"').encode(),
    "a bare variable": CLEAN.replace('"1"', "1").encode(),
    "a quoted version": f'version = "1"\n{CLEAN}'.encode(),
    "capitals": CLEAN.replace("sglang", "SGLang").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
}


@pytest.fixture
def store(tmp_path):
    (tmp_path / "clean.toml").write_text(CLEAN)
    return ProfileStore(tmp_path)


def launch(profile):
    (spec,) = server_specs(profile, None, {})
    return spec.argv()[3:], spec.variables()


@pytest.mark.parametrize("form", TYPED)
def test_a_profile_as_people_type_it_gives_the_same_launch(store, form):
    store.path_of("typed").write_bytes(TYPED[form])
    words = ["--model-path", "/m", "--mem-fraction-static", "0.88", "--tp", "8", "--enable-metrics"]
    assert launch(store.load("typed").profile) == (words, {"NCCL_P2P_DISABLE": "1"})


def test_every_error_is_named_at_once_with_its_line(store):
    store.path_of("bad").write_text('engine = "tgi"\nnode = ["a"]\n[flags]\ntp_size = 1\ntp-size = 2\n[env]\nA = [1]\n')
    with pytest.raises(InputError) as raised:
        store.load("bad")
    for words in (
        ":1: engine",
        ":2: node: unknown key; did you mean nodes?",
        ":4: flags.tp-size: appears twice",
        ":7: env.A",
    ):
        assert f"bad.toml{words}" in str(raised.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("```toml", "Markdown fence"),
        ("engine = “sglang”", "typographic"),
        ("\nengine = sglang", r"bad.toml:2"),
        ('extends = "bad"', "extends itself"),
        ('extends = "~no-such-user/base"', "extends: there is no .*~no-such-user/base.toml"),
        ('engine = "sglang"\ngpus = true', ":2: gpus: must list GPU numbers"),
        ('engine = "sglang"\ngpus = [false]', ":2: gpus: must list GPU numbers"),
        (
            'engine = "sglang"\n[roles.decode.flags]\ntp_size = 1\ntp-size = 2',
            ":3: roles.decode.flags.tp-size: appears",
        ),
    ],
)
def test_a_broken_file_names_its_cause(store, text, words):
    store.path_of("bad").write_text(text)
    with pytest.raises(InputError, match=words):
        store.load("bad")


def test_a_path_in_an_unknown_users_home_is_a_missing_file(store):
    with pytest.raises(InputError, match="No such file"):
        store.load("~no-such-user/llm.toml")


def test_saving_keeps_comments_order_and_spelling_and_an_alias_is_the_same_flag(store):
    Draft.of_file(store.load("clean"), edits=["tensor-parallel-size=4", "enable-metrics=", "env.A=b"]).save(store)
    assert (
        store.load("clean").text
        == CLEAN.replace("tp = 8", "tp = 4").replace("enable-metrics = true\n", "") + 'A = "b"\n'
    )


def test_a_file_that_changed_on_disk_is_not_overwritten(store):
    draft = Draft.of_file(store.load("clean"), edits=["tp=4"])
    store.path_of("clean").write_text(CLEAN.replace("0.88", "0.9"))
    with pytest.raises(InputError, match="changed on disk"):
        draft.save(store)
    draft.reload()
    assert [draft.save(store).profile.flags[name] for name in ("tp", "mem-fraction-static")] == [4, 0.9]


def test_a_variant_stores_only_what_differs_from_what_it_extends(store):
    store.path_of("variant").write_text('extends = "clean"\n')
    saved = Draft.of_file(store.load("variant"), edits=["tp=2", "enable-metrics="]).save(store)
    assert saved.profile.flags == {"model-path": "/m", "mem-fraction-static": 0.88, "tp": 2}
    assert "model-path" not in saved.text and store.load("clean").text == CLEAN


def test_a_secret_that_was_typed_in_is_used_but_never_saved(store):
    draft = Draft.of_file(store.load("clean"), edits=["api-key=typed-secret", "env.HF_TOKEN=typed-token"])
    with pytest.raises(InputError, match=r"api-key, env\.HF_TOKEN would put a secret into the file"):
        draft.save(store)
    assert store.load("clean").text == CLEAN
    assert "typed" not in str(draft.staged) and draft.profile.flags["api-key"] == "typed-secret"


def test_a_secret_in_the_file_stays_and_another_one_counts_as_staged(store):
    (store.folder / "keyed.toml").write_text(f'{CLEAN.partition("[flags]")[0]}[flags]\napi-key = "the-first-key"\n')
    assert "the-first-key" in Draft.of_file(store.load("keyed"), edits=["tp=2"]).save(store).text
    rotated = Draft.of_file(store.load("keyed"), edits=["api-key=the-second-key"])
    assert [str(edit) for edit, _ in rotated.staged] == ["api-key={ keep = true }"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a=0.5", 0.5),
        ("a=true", True),
        ("a=[1, 2]", [1, 2]),
        ("a=/x y", "/x y"),
        ("a=", None),
        ("env.A=1", "1"),
        ("a=2026-01-01", "2026-01-01"),
    ],
)
def test_an_edit_is_toml_where_it_parses_and_text_otherwise(text, value):
    assert repr(parse_edit(text).value) == repr(value) and parse_edit(str(parse_edit(text))) == parse_edit(text)


def test_ranks_roles_and_the_router_are_filled_in():
    profiles = {example.name: example.profile for example in examples()}
    addresses = {"box1": "192.0.2.1", "box2": "192.0.2.2"}
    ranks = server_specs(profiles["two-nodes"], None, addresses)
    assert [(m.node, m.flags["node-rank"], m.flags["dist-init-addr"]) for m in ranks] == [
        ("box1", 0, "192.0.2.1:20500"),
        ("box2", 1, "192.0.2.1:20500"),
    ]
    prefill, decode, router = server_specs(profiles["prefill-decode"], None, addresses)
    assert (prefill.flags["disaggregation-mode"], "enable-hierarchical-cache" in decode.flags) == ("prefill", False)
    assert "--prefill http://192.0.2.1:30000 8998 --decode http://192.0.2.2:30000" in " ".join(map(str, router.argv()))


SCRIPT = """#!/bin/bash
set -e  # stop early
cd /srv/llm && source env/bin/activate
export NCCL_P2P_LEVEL=SYS
MODEL=/models/big; TP=8
touch never-run
SGLANG_ENABLE_SPEC_V2=1 nohup python -m sglang.launch_server \\
    --model-path "$MODEL" --tp=${TP} \\
    --json-model-override-args '{"rope": {"factor": 4}}' \\
    --api-key $KEY --port $(next-port) 2>&1 | tee -a log &
"""


@pytest.mark.parametrize("script", [SCRIPT, SCRIPT.replace("\n", "\r\n")])
def test_a_shell_script_is_read_and_what_cannot_be_resolved_is_named(script):
    imported = from_text(script)
    assert imported.profile.document() == {
        "engine": "sglang",
        "command": ["/srv/llm/env/bin/python", "-m", "sglang.launch_server"],
        "cwd": "/srv/llm",
        "flags": {
            "model-path": "/models/big",
            "tp-size": 8,
            "json-model-override-args": '{"rope": {"factor": 4}}',
            "api-key": {"env": "KEY"},
            "port": "$(next-port)",
        },
        "env": {"NCCL_P2P_LEVEL": "SYS", "SGLANG_ENABLE_SPEC_V2": "1"},
    }
    assert "$(next-port) in port (line 10)" in imported.notes[0]


@pytest.mark.parametrize("prompt", ["$ ", "(env) ops@gpu7:~/llm$ ", "[root@gpu7 ~]# "])
def test_a_prompt_sign_is_left_out(prompt):
    assert from_text(f"{prompt}vllm serve /m").profile.command == ["vllm", "serve"]


@given(
    st.lists(
        st.sampled_from([*"'\"\\$`(){}&|;<>#= \n~-", "vllm serve", "export ", "A=", "$A", "cd ", "--x"])
        | st.text(max_size=3)
    )
)
def test_any_text_is_imported_or_refused_with_a_message(parts):
    with contextlib.suppress(InputError):
        assert from_text("".join(parts) + "\nvllm serve /m").profile.engine == "vllm"


def test_an_engines_yaml(tmp_path):
    (tmp_path / "config.yaml").write_text("model-path: /m\ntp_size: 2\nenable-metrics: true\nhost:\n")
    imported = from_file(tmp_path / "config.yaml")
    profile = imported.profile
    assert imported.notes == ("host has no value, and was left out.",)
    assert (profile.engine, profile.flags) == ("sglang", {"model-path": "/m", "tp-size": 2, "enable-metrics": True})


def test_a_broken_config_names_its_line(tmp_path):
    (tmp_path / "config.toml").write_text('[nodes.a]\nssh = "a"\nstatedir = "/x"\n')
    with pytest.raises(InputError, match=r"config.toml:3: nodes.a.statedir: unknown key; did you mean state_dir"):
        Fleet(tmp_path)


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        ("--trust-remote-code org/m -O3", {"model": "org/m", "trust-remote-code": True, "optimization-level": 3}),
        ("--port 8001 /models/m", {"model": "/models/m", "port": 8001}),
        (
            """m --model-loader-extra-config '{"threads": 4}'""",
            {"model": "m", "model-loader-extra-config": '{"threads": 4}'},
        ),
    ],
)
def test_vllm_commands_as_people_type_them(words, flags):
    assert from_text(f"vllm serve {words}").profile.flags == flags


def test_a_containers_secret_variables_are_not_copied():
    imported = from_text("docker run -e HF_TOKEN=planted1 --env=MY_KEY=planted2 -e A=b image vllm serve org/m")
    assert "planted" not in str(imported) and imported.profile.env["A"] == "b"


def test_a_yaml_file_is_told_by_the_keys_that_only_one_engine_has(tmp_path):
    (tmp_path / "a.yaml").write_text("host: h\nport: 1\ntensor_parallel_size: 2\nenable-prefix-caching: true\n")
    assert from_file(tmp_path / "a.yaml").profile.engine == "vllm"
    (tmp_path / "a.yaml").write_text("host: h\nport: 1\n")
    with pytest.raises(InputError, match="--engine sglang or --engine vllm"):
        from_file(tmp_path / "a.yaml")


def test_unsetting_what_is_not_inherited_is_an_error(store):
    store.path_of("child").write_text('extends = "clean"\nunset = ["tp-size"]\n')
    with pytest.raises(InputError, match=r"child.toml:2: unset: no inherited flag or variable is named tp-size"):
        store.load("child")
