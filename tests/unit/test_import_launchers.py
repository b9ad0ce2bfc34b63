"""Containers, Compose files, units, manifests, recipes and llama-swap's config."""

import pytest

from servedeck.backends.operations.import_engines import UnknownEngineError
from servedeck.backends.operations.import_files import SeveralServersError, from_file, from_text
from servedeck.profiles.errors import InputError


@pytest.fixture
def from_saved(tmp_path):
    def save_and_import(name, text, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return from_file(path, **options)

    return save_and_import


def has_note(imported, words):
    return any(words in note for note in imported.notes)


def test_docker_run_is_parted_into_launcher_variables_and_flags():
    imported = from_text(
        "export ON_HOST=1 PASSED=2\n"
        "sudo docker run -dit --rm --name llm --gpus all -p 8001:8000 -v $HOME/hf:/hf -v ./m:/m -v cache:/c \\\n"
        "  -e PASSED -e A=b -e HF_TOKEN -w /w vllm/vllm-openai:v1 org/m --port 8000"
    )
    options = ["--gpus=all", "--publish=8001:8000", "--volume=~/hf:/hf", "--volume=./m:/m", "--volume=cache:/c"]
    assert imported.profile.document() == {
        "engine": "vllm",
        "cwd": "/w",
        "launcher": {"kind": "docker", "image": "vllm/vllm-openai:v1", "name": "llm", "options": options},
        "flags": {"model": "org/m", "port": 8000},
        "env": {"PASSED": "2", "A": "b", "HF_TOKEN": {"env": "HF_TOKEN"}},
    }
    assert "absolute: ./m (line 2)" in imported.notes[0]
    assert "sudo" in imported.notes[1]


def test_a_relative_host_path_starts_at_the_scripts_folder(from_saved, tmp_path):
    imported = from_saved("run.sh", "podman run -v ./m:/m --env-file .env ghcr.io/ggml-org/llama.cpp:server -m /m/a")
    assert (imported.profile.engine, imported.profile.launcher.kind) == ("llamacpp", "podman")
    assert imported.profile.launcher.options == [f"--volume={tmp_path}/m:/m", f"--env-file={tmp_path}/.env"]


@pytest.mark.parametrize(
    ("line", "command", "options"),
    [
        ("--entrypoint vllm img serve /m", ["vllm", "serve"], ["--entrypoint="]),
        ("--entrypoint bash img -c 'set -e; exec vllm serve /m'", ["vllm", "serve"], ["--entrypoint="]),
        (
            "img bash -c 'pip install x && vllm serve /m'",
            ["bash", "-c", 'pip install x && exec vllm serve "$@"', "bash"],
            [],
        ),
        ("img sh -c 'vllm serve /m & warm-up; wait'", ["sh", "-c", 'vllm serve "$@" & warm-up; wait', "bash"], []),
        ("org/vllm-fork serve /m", ["serve"], []),
    ],
)
def test_the_command_is_what_follows_the_image(line, command, options):
    profile = from_text(f"docker run {line}").profile
    assert (profile.command, profile.launcher.options, profile.flags) == (command, options, {"model": "/m"})


def test_an_unknown_word_among_the_options_is_not_taken_for_the_image():
    imported = from_text("docker run $GPU_ARGS $(mounts) -e A=b $IMAGE vllm serve /m")
    assert (imported.profile.launcher.image, imported.profile.env) == ("$IMAGE", {"A": "b"})
    assert has_note(imported, "$(mounts) (line 1), $GPU_ARGS (line 1)")


def test_an_image_that_does_not_name_its_engine():
    assert from_text("docker run org/img --model-path /m --tp 2").profile.engine == "sglang"
    with pytest.raises(UnknownEngineError):
        from_text("docker run org/img --port 1")
    assert from_text("docker run org/img --port 1", "vllm").profile.command == []


def test_docker_exec_enters_a_container_and_the_one_that_sleeps_is_no_server():
    script = "docker run -d --name dev lmsysorg/sglang sleep infinity\n"
    profile = from_text(script + "docker exec -d -e A=b dev bash -c 'cd /w && sglang serve --model-path /m'").profile
    assert profile.launcher.model_dump(exclude_defaults=True) == {"kind": "docker", "container": "dev"}
    assert (profile.command, profile.cwd, profile.env) == (["sglang", "serve"], "/w", {"A": "b"})


COMPOSE = """x-common: &common
  image: vllm/vllm-openai:${TAG:-v1}
  ipc: host
services:
  web:
    image: nginx
  llm:
    <<: *common
    ports: [8001:8000]
    volumes: ["~/hf:/hf"]
    environment:
      A: true
      HF_TOKEN: planted1
      B: ${FROM_HOST}
    depends_on: [web]
    deploy:
      resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0", "1"]}]}}
    command: >
      --model ${MODEL:-${OTHER:-org/m}}
      --x '$$a b'
"""


def test_a_compose_file_stays_in_charge_of_its_service(from_saved, tmp_path):
    (tmp_path / ".env").write_text("MODEL=org/other  # the new one\n")
    imported = from_saved("compose.yaml", COMPOSE)
    assert imported.profile.document() == {
        "engine": "vllm",
        "launcher": {"kind": "compose", "files": [f"{tmp_path}/compose.yaml"], "service": "llm"},
        "flags": {"model": "org/other", "x": "$a b"},
        "env": {"A": "true"},
    }
    assert has_note(imported, "must be at that path on the node")


@pytest.mark.parametrize("form", ["```yaml\n{}```\n", "Try this:\n```\n{}```\nThen:\n```sh\ndocker compose up\n```"])
def test_markdown_around_a_file_is_taken_off(form):
    assert from_text(form.format(COMPOSE)).profile == from_text(COMPOSE).profile


@pytest.mark.parametrize(("typed", "passed"), [("True", "true"), ("FALSE", "false"), ('"True"', "True"), ("On", "On")])
def test_a_boolean_in_composes_environment_is_written_as_compose_passes_it(typed, passed):
    service = f"image: vllm/vllm-openai\ncommand: --model /m\nenvironment:\n  A: {typed}\n"
    assert from_text(service).profile.env == {"A": passed}


@pytest.mark.parametrize(
    ("text", "words"),
    [("", "It is empty"), ("# to do\n", "only comments"), ("services:\n\tllm: {}\n", r"(?s)line 2: .*use spaces")],
)
def test_a_compose_file_that_cannot_be_read_names_the_cause(from_saved, text, words):
    with pytest.raises(InputError, match=words):
        from_saved("compose.yaml", text)


def test_a_pasted_compose_file_becomes_a_docker_launcher():
    imported = from_text(COMPOSE.replace("\n", "\r"))
    launcher = imported.profile.launcher
    assert (launcher.kind, launcher.image) == ("docker", "vllm/vllm-openai:v1")
    assert launcher.options == ["--ipc=host", "--publish=8001:8000", "--volume=~/hf:/hf", '--gpus="device=0,1"']
    assert imported.profile.env == {"A": "true", "HF_TOKEN": {"keep": True}, "B": {"env": "FROM_HOST"}}
    assert has_note(imported, "depends_on (line 15)")


@pytest.mark.parametrize(
    ("entrypoint", "command", "kind", "words"),
    [
        ("vllm serve", "/m", "compose", []),
        ("vllm", "serve /m", "compose", ["serve"]),
        ("[bash, -c]", "[vllm serve /m]", "compose", ['exec vllm serve "$@"', "bash"]),
        ("vllm serve /m", "", "docker", ["vllm", "serve"]),
    ],
)
def test_a_services_command_is_what_follows_its_entry_point(from_saved, entrypoint, command, kind, words):
    text = f"services:\n  llm:\n    image: img\n    entrypoint: {entrypoint}\n    command: {command}\n"
    profile = from_saved("compose.yaml", text).profile
    assert (profile.launcher.kind, profile.command, profile.flags) == (kind, words, {"model": "/m"})


UNIT = """[Service]
User=llm
EnvironmentFile=-/etc/default/llm
Environment="ARGS=--port 1" MODEL=/m 'A=a b'
WorkingDirectory=/srv
ExecStart=/old
ExecStart=
ExecStart=-/opt/bin/vllm serve ${MODEL} $ARGS \\
#   --left-out \\
    --j '{"a": "100%%"}' --dir %h/x --t ${FROM_FILE}
"""


def test_a_unit_is_read_as_systemd_reads_it(from_saved):
    imported = from_saved("systemd/user/llm.service", UNIT)
    assert imported.profile.document() == {
        "engine": "vllm",
        "command": ["/opt/bin/vllm", "serve"],
        "cwd": "/srv",
        "launcher": {"kind": "systemd", "unit": "llm.service", "scope": "user"},
        "flags": {"model": "/m", "port": 1, "j": '{"a": "100%"}', "dir": "~/x", "t": "$FROM_FILE"},
        "env": {"ARGS": "--port 1", "MODEL": "/m", "A": "a b"},
    }
    assert "$FROM_FILE in t (line 8)" in imported.notes[0]
    assert "/etc/default/llm (line 3)" in imported.notes[1]


def test_a_pasted_unit_is_named_by_its_comment_or_gets_no_launcher():
    assert from_text(f"# /etc/systemd/system/chat.service\n{UNIT}").profile.launcher.unit == "chat.service"
    imported = from_text(UNIT)
    assert imported.profile.launcher is None
    assert has_note(imported, "The unit's name is not known")


@pytest.mark.parametrize("inside", ["vllm/vllm-openai", "img vllm serve", "--entrypoint vllm img serve"])
def test_a_unit_that_runs_docker_keeps_that_line(from_saved, inside):
    line = f"/usr/bin/docker run --rm -e A=b {inside}"
    profile = from_saved("llm.service", f"[Service]\nExecStart={line} --model /m\n").profile
    assert (profile.launcher.kind, profile.command, profile.flags) == ("systemd", line.split(), {"model": "/m"})


def test_a_unit_that_an_installer_writes():
    unit = "[Service]\nExecStart=docker run --name %N -e KEY=$KEY vllm/vllm-openai $MODEL --t $(nproc)"
    imported = from_text(f"MODEL=org/m\nsudo tee /etc/systemd/system/llm.service >/dev/null <<E\n{unit}\nE")
    assert imported.profile.launcher.unit == "llm.service"
    assert imported.profile.command == ["docker", "run", "--name", "llm", "-e", "KEY", "vllm/vllm-openai"]
    assert imported.profile.flags["model"] == "org/m"
    assert "in t (line 4)" in imported.notes[0]


def test_a_services_script_is_named_as_hiding_the_flags(from_saved):
    imported = from_saved("c.yml", "services:\n  llm:\n    image: vllm/vllm-openai\n    entrypoint: [sh, /start.sh]\n")
    assert has_note(imported, "/start.sh is taken to start")


def test_what_a_services_script_exports_is_kept(from_saved):
    text = "services:\n  llm:\n    image: img\n    command: sh -c 'export PATH=/x:$$PATH; vllm serve /m'\n"
    assert from_saved("c.yml", text).profile.env == {"PATH": {"expand": "/x:$PATH"}}


def test_an_operators_containers_are_picked_by_owner_and_name():
    role = "  - container: {{name: {0}, image: vllm/vllm-openai, args: [--model, <{0}_MODEL>]}}\n"
    text = "apiVersion: x/v1\nkind: X\nmetadata: {name: llm}\nroles:\n" + role.format("A") + role.format("B")
    assert "<B_MODEL> in model (line 6)" in from_text(text, pick="llm/B").notes[0]


MANIFEST = """apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {model: org/m}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: llm}
spec:
  template:
    spec:
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
        - {name: models, hostPath: {path: /srv/models}}
      containers:
        - name: server
          image: vllm/vllm-openai
          args: [--model, $(MODEL)]
          env:
            - {name: MODEL, valueFrom: {configMapKeyRef: {name: settings, key: model}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: hf, key: token}}}
          ports: [{containerPort: 8000}]
          resources: {limits: {nvidia.com/gpu: 2}}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /models}
"""


def test_a_pod_that_needs_nothing_from_its_cluster_runs_under_docker():
    profile = from_text(MANIFEST).profile
    assert (profile.flags, profile.env) == ({"model": "org/m"}, {"MODEL": "org/m", "HF_TOKEN": {"env": "HF_TOKEN"}})
    options = ["--publish=127.0.0.1:8000:8000", "--gpus=2", "--shm-size=2g", "--volume=/srv/models:/models"]
    assert profile.launcher.options == options


def test_a_pod_with_a_claim_gives_only_its_command():
    imported = from_text(MANIFEST.replace("hostPath: {path: /srv/models}", "persistentVolumeClaim: {claimName: m}"))
    assert imported.profile.launcher is None
    assert imported.notes[0].startswith("Line 17: Only the command was taken")
    assert has_note(imported, "the volume at /models (line 26)")


def test_a_recipe_fills_in_its_command_or_makes_one_from_its_defaults():
    recipe = "model: org/m\nruntime: sglang\ncontainer: img\nmods: [patch]\ndefaults: {tensor_parallel: 2}\n"
    imported = from_text(recipe + """command: |\n  vllm serve {model} -tp {tensor_parallel} --j '{{"a": {{}}}}'\n""")
    assert imported.profile.flags == {"model": "org/m", "tensor-parallel-size": 2, "j": '{"a": {}}'}
    assert has_note(imported, "mods (line 4)")
    assert from_text(recipe).profile.flags == {"model-path": "org/m", "tp-size": 2}


LLAMA_SWAP = """startPort: 9000
macros:
  server: /opt/llama-server-b1 --port ${PORT} -c ${context}
  context: 4096
models:
  small:
    macros: {context: 512}
    env: [CUDA_VISIBLE_DEVICES=1]
    cmd: |
      # it's the small one
      ${server}
      -m ${env.HOME}/${MODEL_ID}.gguf
  big:
    cmd: docker run -p ${PORT}:8000 vllm/vllm-openai --model org/big
"""


def test_a_model_of_llama_swap_is_picked_by_its_name():
    with pytest.raises(SeveralServersError) as raised:
        from_text(LLAMA_SWAP)
    assert list(raised.value.choices) == ["small", "big"]
    assert from_text(LLAMA_SWAP, pick="small").profile.document() == {
        "engine": "llamacpp",
        "command": ["/opt/llama-server-b1"],
        "flags": {"port": 9001, "ctx-size": 512, "model": "~/small.gguf"},
        "env": {"CUDA_VISIBLE_DEVICES": "1"},
    }
    assert from_text(LLAMA_SWAP.replace(" --", "\u00a0--"), pick="small").profile.flags["port"] == 9001
    assert from_text(LLAMA_SWAP, pick="big").profile.launcher.options == ["--publish=9000:8000"]


@pytest.mark.parametrize(
    "text",
    [
        "model: org/m\nlearning_rate: 0.1\nepochs: 3\nwarmup: 5\noptimizer: adam\n",
        "replicaCount: 1\nmodel: org/m\n",
        "model:\n  name: org/m\nport: 1\n",
        "services:\n  web:\n    image: nginx\n",
        "apiVersion: v1\nkind: Service\n",
        "- hosts: all\n",
    ],
)
@pytest.mark.parametrize("engine", [None, "vllm"])
def test_other_yaml_never_becomes_flags(text, engine):
    with pytest.raises(InputError):
        from_text(text, engine)


@pytest.mark.parametrize(
    "text",
    [
        "A=b\n\ndocker run -e NCCL_DEBUG -e HF_TOKEN vllm/vllm-openai /m",
        "image: vllm/vllm-openai\ncommand: /m\nenvironment: [NCCL_DEBUG, HF_TOKEN]",
        "image: vllm/vllm-openai\ncommand: /m\nenvironment: {NCCL_DEBUG: , HF_TOKEN: }",
    ],
)
def test_a_variable_that_is_passed_only_if_set_is_not_required_unless_it_is_a_secret(text):
    imported = from_text(text)
    assert imported.profile.env == {"HF_TOKEN": {"env": "HF_TOKEN"}}
    assert has_note(imported, "add any you need to [env]: NCCL_DEBUG (line 3)")


def with_set_up(step, quote="'"):
    return from_text(f"docker run -e HF_TOKEN img bash -c {quote}{step} && pip install x && vllm serve /m{quote}")


@pytest.mark.parametrize(
    ("step", "quote", "kept"),
    [
        ("huggingface-cli login --token $HF_TOKEN", "'", 'huggingface-cli login "--token" "$HF_TOKEN"'),
        ("hf auth login --token $HF_TOKEN", '"', 'hf auth login "--token" "$HF_TOKEN"'),
        ('login --token="${HF_TOKEN}"', "'", 'login "--token"="$HF_TOKEN"'),
        ("login --password=$HF_TOKEN", "'", 'login --passwor"d"="$HF_TOKEN"'),
        ("export MY_KEY=$HF_TOKEN", "'", 'export "MY_KEY"="$HF_TOKEN"'),
    ],
)
def test_set_up_that_only_names_a_secrets_variable_is_kept(step, quote, kept):
    assert with_set_up(step, quote).profile.command[2] == f'{kept} && pip install x && exec vllm serve "$@"'


@pytest.mark.parametrize(
    "step", ["git clone https://me:$HF_TOKEN@example.org/r", "git x --token ${T:-planted1}", "git x --token planted1$T"]
)
def test_only_the_step_that_would_be_hidden_is_left_out(step):
    imported = with_set_up(step)
    assert imported.profile.command[2] == 'true && pip install x && exec vllm serve "$@"'
    assert has_note(imported, "replaced by `true`: `git ")
    assert "planted" not in str(imported)


@pytest.mark.parametrize(
    "step",
    [
        "T=planted1; login --token $T",
        "T=planted1; git clone https://me:$T@example.org/r",
        "for T in planted1; do login --token $T; done",
        "export MY_KEY=planted1; export MY_KEY=$MY_KEY",
    ],
)
def test_set_up_that_gives_the_variable_its_value_is_not_kept(step):
    assert "planted" not in str(with_set_up(step))


def test_the_profiles_variables_win_over_a_units_file():
    assert has_note(from_text(UNIT), "[env] overrides them: /etc/default/llm")


@pytest.mark.parametrize(
    "script",
    [
        "vllm serve /m >> /var/log/vllm.log 2>&1",
        "pip install x; vllm serve /m 2>/var/log/vllm.log",
        "vllm serve /m 2>&1 | tee /var/log/vllm.log",
        "exec &>/var/log/vllm.log; vllm serve /m",
    ],
)
def test_a_units_output_is_said_to_go_elsewhere(from_saved, script):
    unit = f"[Service]\nExecStart=/bin/bash -c '{script}'\n"
    assert has_note(from_saved("llm.service", unit), "now goes to the journal")
    assert has_note(from_saved("llm.service", unit + "StandardOutput=append:/x"), "StandardOutput= says")
    assert has_note(from_text(unit), "the log that servedeck shows")


def test_what_redirects_nothing_to_a_file_is_not_said_to(from_saved):
    assert not has_note(from_saved("a.service", "ExecStart=sh -c 'vllm serve /m 2>&1'"), "redirection")
    assert has_note(from_saved("a.service", "ExecStart=vllm serve /m >> /x.log"), "No shell reads the command")


@pytest.mark.parametrize(
    "text",
    [
        "docker run -v ./m:/m -u $(id -u):$(id -g) vllm/vllm-openai $MODEL",
        'podman run --user "$UID:$GID" vllm/vllm-openai /m',
        "docker exec -u $USER dev vllm serve /m",
        "image: vllm/vllm-openai\ncommand: $MODEL\nuser: ${UID}:${GID}",
    ],
)
def test_a_user_that_is_not_known_comes_first_and_never_becomes_root(text):
    imported = from_text(text)
    assert "--user=WRITE-UID-AND-GID" in imported.profile.launcher.options
    assert "as in --user=1000:1000" in imported.notes[0]


@pytest.mark.parametrize("text", ["[Unit]\nDescription=x\n[Container]\nImage=vllm/vllm-openai", "[Kube]\nYaml=a.yml"])
def test_a_quadlet_file_is_named(text):
    with pytest.raises(InputError, match="Quadlet") as raised:
        from_text(text)
    assert "--from" in raised.value.next_step


def test_what_a_compose_file_includes_is_named(from_saved):
    include = "include:\n  - a.yml\n  - path: [b.yml]\n"
    assert has_note(from_saved("compose.yaml", include + COMPOSE), "a.yml (line 2), b.yml (line 3)")
    with pytest.raises(InputError, match="only includes others"):
        from_text(include)
    with pytest.raises(InputError, match="Files under include were not read"):
        from_text(include + "services:\n  web:\n    image: nginx\n")
