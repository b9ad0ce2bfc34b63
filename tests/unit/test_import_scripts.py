"""Shell scripts give the launch that a shell would, or a note that names the line."""

import contextlib
import json
import shlex
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servedeck.backends.operations.command_line import command_line
from servedeck.backends.operations.import_files import SeveralServersError, from_file, from_text
from servedeck.backends.operations.server_specs import server_specs
from servedeck.profiles.errors import InputError
from servedeck.profiles.importing.shell.variables import Variables
from servedeck.profiles.model import Profile

DECIDED = {
    "appending": 'ARGS="--port 1"\nARGS+=" -tp 8"\nvllm serve /m $ARGS',
    "arrays": 'A=(--x "a b"  # why\n  --y)\nA+=(1)\nB=()\nvllm serve /m "${A[@]}" "${B[@]}" --n ${#A[@]} --z "${A[1]}"',
    "a table": 'declare -A M=([a]=/a [b]=/b)\nM[c]=/c\nK=b\nvllm serve "${M[$K]}" --x ${M[c]}',
    "defaults": ': "${T:=4}"\nE=\nvllm serve ${A:-${B:-/m}} --t $T --u "${E:-a b}" --v ${E-x}y ${T:+--w "$T"}',
    "set -a": "X_A=0\nset -a\nX_B=1\nset +a\nX_C=2\nvllm serve /m",
    "two assignments on a line": "X_A=1 X_B=2\nvllm serve /m --x $X_B",
    "an uncalled function": "f() { export X_A=1; }\nfunction g {\n export X_B=1\n}\ng\nvllm serve /m",
    "locals": 'P=1\nf() { local P=2 m="$1"; shift; vllm serve "$m" --port $P "$@"; }\nf /m --x y',
    "a function's output": 'f() { if [ "$1" = a ]; then echo /a; else echo /b; fi; }\nvllm serve "$(f b)"',
    "subshells": "cd /usr\n(cd /; export X_A=1)\nexport X_B=1 | true\nvllm serve /m",
    "a long pipeline": "true | true | true\nvllm serve /m 2>&1 | cat",
    "pushd": "cd /usr\npushd bin >/dev/null\npopd >/dev/null\nvllm serve /m --x $PWD",
    "here-documents": 'cat >/dev/null <<E\nit\'s\nvllm serve /no\nE\nJ=$(cat <<\'E\'\n{"a": "$x"}\nE\n)\n'
    'vllm serve /m --j "$J"',
    "conditions": 'N=2\nif [[ $N -gt 4 ]]; then T=a; elif (( N == 2 )) && [ -n "$N" ]; then T=b; fi\n'
    "case $T in a) U=1;; b|c) U=2;; esac\n[ $U = 1 ] && U=3 || V=4\nvllm serve /m --u $U --v $V",
    "loops": 'for x in a b c; do [ $x = b ] && continue; A+=("--$x"); done\nvllm serve /m "${A[@]}"',
    "strings": "M=/a/b.c\nvllm serve $M --a ${M##*/} --b ${M%.*} --c ${M//./-} --d $(basename $M) --e $((2*(3+1)))",
    "eval": """C="vllm serve /m --j '{\\"a\\": 1}'"\neval "$C" """,
    "continuations": "vllm serve /m --a=\\\nb \\\n  `# a remark` \\\n  --c $'d\\te' 2>/dev/null --f",
    "unset": "export X_A=1 X_B=2\nunset X_A\nvllm serve /m",
    "exit": "vllm serve /m\nexit 0\nvllm serve /no",
}
STAND_IN = """import json, os, sys
env = {name: value for name, value in os.environ.items() if name.startswith("X_")}
print(json.dumps([sys.argv[1:], env, os.getcwd()]))
"""


@pytest.mark.parametrize("name", DECIDED)
def test_a_script_gives_the_launch_that_bash_does(tmp_path, name):
    (tmp_path / "vllm").write_text(f"#!{sys.executable} -S\n{STAND_IN}")
    (tmp_path / "vllm").chmod(0o700)
    path = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    words, env, cwd = json.loads(subprocess.check_output(["bash", "-c", DECIDED[name]], env=path, cwd=tmp_path))
    profile = from_text(DECIDED[name]).profile
    assert profile.flags == from_text(shlex.join(["vllm", *words])).profile.flags
    assert (profile.env, profile.cwd or str(tmp_path)) == (env, cwd)


@pytest.mark.parametrize(
    ("script", "flags", "note"),
    [
        ('T=8\n[ -n "$X" ] && T=1\nvllm serve /m --t $T', {"t": 8}, "does not decide: T (line 2)"),
        ("\nif nvidia-smi | grep -q H100; then export A=1; fi\nvllm serve /m", {}, "A (line 2)"),
        ('[ -n "$X" ] && export A=1\nvllm serve /m', {}, "A (line 1)"),
        ('case "$1" in a) T=1;; b) T=2;; *) exit 1;; esac\nvllm serve /m --t $T', {"t": 1}, "T (line 1)"),
        ("T=1\nwhile [ $# -gt 0 ]; do T=$2; shift; done\nvllm serve /m --t $T", {"t": 1}, "T (line 2)"),
        ("f() { [ -f /x ] && return; T=2; }\nf\nvllm serve /m --t $T", {"t": 2}, "T (line 1)"),
        ("vllm serve /m --t ${T:-1}", {"t": 1}, "default was taken: $T (line 1)"),
        ("\ncd $(dirname $0)\nvllm serve /m", {}, "in cwd (line 2)"),
        ("vllm serve /m --port 1 \\\n $EXTRA", {"port": 1}, "known for them: $EXTRA (line 2)"),
        ("source env.sh\nvllm serve /m", {}, "`source env.sh` (line 1)"),
        ("\npip install x\nvllm serve /m", {}, "`pip install` (line 2)"),
        ("source /conda/bin/activate llm\nvllm serve /m", {}, "`source /conda/bin/activate llm` (line 1)"),
        ("T=1\ncat > run.sh <<E\nvllm serve /m --t $T\nE", {"t": 1}, "Line 3: The launch is in a file that"),
        ("vllm serve /m --t 1 --t 2", {"t": 2}, "only the last value was kept: t"),
        ("./bin/vllm serve /m", {}, "Relative paths"),
        ("#SBATCH --gres=gpu:8\nsrun -N 1 -l vllm serve /m", {}, "#SBATCH --gres (line 1)"),
        ("tmux new -d -s llm 'vllm serve /m --t 1'", {"t": 1}, "tmux was left out"),
        ("ssh box bash <<E\nvllm serve /m --t 1\nE", {"t": 1}, "ssh was left out"),
        ("vllm serve /m \\\n  # --a 1 \\\n  --b 2", {"b": 2}, "Line 2: A comment or blank line"),
        ("vllm serve /m \\\n\n  --b 2", {"b": 2}, "Line 2: A comment or blank line"),
        ("vllm serve /m \\\n  --a 1\n  --b 2", {"a": 1, "b": 2}, "Line 2: A \\ is missing"),
        ("docker run \\\n  --rm\n  vllm/vllm-openai /m", {}, "Line 2: A \\ is missing"),
        ("vllm serve /m —port 1", {"port": 1}, "Line 1: A long dash"),
        ("vllm serve “/m” --j ‘{“a”: 1}’", {"j": '{"a": 1}'}, "Line 1: Typographic quotes"),
        ("It's this:\n\n```bash\nvllm serve /m --t <your size>\n```\nThat's all.", {"t": "<your size>"}, "(line 4)"),
    ],
)
def test_what_the_text_does_not_decide_is_named_with_its_line(script, flags, note):
    imported = from_text(script)
    assert imported.profile.flags == {"model": "/m", **flags}
    assert note in imported.notes[0]


def test_a_condition_that_does_not_reach_the_launch_is_not_mentioned():
    script = 'if [ -t 1 ]; then RED=1; fi\n[ -d /m ] || { echo "$RED no model"; exit 1; }\nvllm serve /m'
    assert from_text(script).notes == ()


def test_the_most_serious_note_comes_first():
    notes = from_text("mkdir logs\nsource env.sh\nvllm serve $MODEL --port ${PORT:-1}").notes
    assert [word in note for word, note in zip(("$MODEL", "env.sh", "mkdir", "$PORT"), notes, strict=True)] == [
        True
    ] * 4


def test_a_repeated_middleware_stays_repeated():
    (spec,) = server_specs(from_text("vllm serve /m --middleware a --middleware b").profile, None, {})
    assert spec.argv()[3:] == ["--middleware", "a", "--middleware", "b"]


def test_a_file_knows_its_own_folder(tmp_path):
    (tmp_path / "run.sh").write_text('HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"\ncd $HERE/a\nvllm serve /m')
    imported = from_file(tmp_path / "run.sh")
    assert imported.profile.cwd == f"{tmp_path}/a"
    assert "where it is on this machine" in imported.notes[0]


@pytest.mark.parametrize(
    ("value", "written"),
    [
        ("/x:$PATH", {"expand": "/x:$PATH"}),
        ("~/bin:$PATH", {"expand": "$HOME/bin:$PATH"}),
        ('"/x${PATH:+:$PATH}"', {"expand": "/x:$PATH"}),
        ("/x:${PYTHONPATH:-}", {"expand": "/x:$PYTHONPATH"}),
        ("'$a'${B}c", {"expand": "$$a${B}c"}),
        ("'/x:$PATH'", "/x:$PATH"),
        ("~/x", "~/x"),
        ("$OTHER", {"env": "OTHER"}),
        ('"$(cat ~/x)"', {"file": "~/x"}),
    ],
)
def test_a_variable_that_is_filled_in_on_the_node_goes_to_a_command_line_and_back(value, written):
    profile = from_text(f"export PATH={value}\nvllm serve /m").profile
    assert profile.env == {"PATH": written}
    (spec,) = server_specs(profile, None, {})
    assert from_text(command_line("", spec.variables(), spec.argv())).profile == profile


def test_several_launches_are_picked_by_number():
    script = "for gpu in 0 1; do\n  CUDA_VISIBLE_DEVICES=$gpu vllm serve /m --port $((8000 + gpu)) &\ndone\nwait"
    with pytest.raises(SeveralServersError) as raised:
        from_text(script)
    assert raised.value.choices == {"1": "line 2: /m, port 8000", "2": "line 2: /m, port 8001"}
    assert from_text(script, pick="2").profile.env == {"CUDA_VISIBLE_DEVICES": "1"}
    with pytest.raises(SeveralServersError, match="no server 3"):
        from_text(script, pick="3")


def test_the_branch_of_a_plain_run_is_taken_and_the_others_can_be_picked():
    script = 'if [ "$1" = big ]; then\n  vllm serve /big\nelse\n  vllm serve /small\nfi'
    imported = from_text(script)
    assert imported.profile.flags == {"model": "/small"}
    assert "--pick: 2 (line 2)" in imported.notes[0]
    assert from_text(script, pick="2").profile.flags == {"model": "/big"}


def test_a_function_that_only_an_argument_calls_is_found():
    assert from_text('start() { vllm serve /m; }\n"$@"').profile.flags == {"model": "/m"}


def test_a_mention_of_an_engine_is_no_launch():
    script = "cp build/llama-server /opt\npkill llama-server -9\nsudo systemctl stop llama-server\nllama-server -m /m"
    assert from_text(script).profile == Profile(engine="llamacpp", command=["llama-server"], flags={"model": "/m"})


@pytest.mark.parametrize(
    "script",
    [
        "MY_TOKEN=planted1\nexport OTHER=a-$MY_TOKEN\nvllm serve /m --x $MY_TOKEN",
        "vllm serve /m --api-key ${KEY:-planted1} --x $(fetch --auth planted2)",
        "huggingface-cli login --token planted1\nvllm serve /m",
        "docker run image bash -c 'hf auth login --token planted1 && vllm serve /m'",
        "docker run image bash -c 'pip install x; export MY_KEY=planted1; vllm serve /m'",
        "MY_KEY=planted1\nvllm serve /a/$MY_KEY\nvllm serve /b",
        "./serve.sh --api-key planted1 --model /m",
    ],
)
def test_no_secret_reaches_a_profile_a_note_or_a_message(script):
    try:
        shown = str(from_text(script, "vllm"))
    except InputError as error:
        shown = str(error)
    assert "planted" not in shown


@pytest.mark.parametrize(
    "line", ["export V{0}=x\ntool{0} --a", '[ -n "$X{0}" ] && export V{0}=x', "A+=(x{0})", "cat <<E\nit's\nE"]
)
def test_the_work_grows_in_step_with_the_script(monkeypatch, line):
    spent = []
    count_work = Variables.count_work
    monkeypatch.setattr(
        Variables, "count_work", lambda self, steps=1, **more: (spent.append(steps), count_work(self, steps))
    )
    totals = []
    for count in (250, 1000):
        spent.clear()
        script = "\n".join([*map(line.format, range(count)), "vllm serve /m"])
        assert from_text(script).profile.flags == {"model": "/m"}
        totals.append(sum(spent))
    assert totals[1] < 4.2 * totals[0]


@pytest.mark.parametrize(
    "script",
    [
        "( " * 5000,
        "A=(x)\n" + 'A=("${A[@]}" "${A[@]}")\n' * 60,
        "f0() { :; }\n" + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}\n" for n in range(40)) + "f40",
    ],
    ids=["nesting", "doubling", "calls"],
)
def test_a_script_without_an_end_is_refused(script):
    with pytest.raises(InputError, match=r"too deeply|too large"):
        from_text(script + "\nvllm serve /m")


PIECES = [*"'\"\\$`(){}[]&|;<>#= \n~-“‘!@*:/%", "if ", "then ", "fi", "case ", " in ", "for a", "do ", "done", "[[ "]
PIECES += ["${A", "$((", "<<E", "\nE\n", "A=", "f()", "eval ", "bash -c ", "docker run ", "-e ", "cd ", "vllm serve "]


@given(st.lists(st.sampled_from(PIECES), max_size=30))
def test_no_mark_of_an_unknown_value_is_ever_shown(pieces):
    with contextlib.suppress(InputError):
        assert "\\ud80" not in ascii(from_text("vllm serve /m " + "".join(pieces)))
