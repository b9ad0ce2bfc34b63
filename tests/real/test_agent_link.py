"""Large and malformed messages never end the agent, and a lost agent never hangs a command."""

import json
import os
import signal
import sys

import pytest

from servedeck.backends.agent.processes import procs
from tests.support.waiting import wait_for

ENDLESS = ["--requests=2", "--max-tokens=100000"]


def write_prompts(box, character, megabytes):
    line = character * (megabytes * 1_000_000 // 2800 // len(character.encode()))
    return box.write("prompts.txt", f"Say {line}.\n" * 2800)


def test_fifteen_megabytes_of_cyrillic_prompts_are_sent(box):
    box.profile()
    box.up()
    prompts = write_prompts(box, "я", 15)
    process = box.start("bench", f"--prompts={prompts}", "--requests=2800", "--concurrency=16", "--max-tokens=4")
    errors = process.communicate(timeout=240)[1]
    assert process.returncode == 0, errors


def test_a_request_over_the_limit_is_refused(box):
    box.profile()
    box.up()
    prompts = write_prompts(box, "\x01", 8)  # JSON takes six bytes for each
    process = box.start("bench", f"--prompts={prompts}", "--requests=2800", "--max-tokens=4")
    errors = process.communicate(timeout=60)[1]
    assert (process.returncode, "32 MiB" in errors) == (2, True), errors


NOISY_RELAY = r"""
import os, subprocess, sys, threading

NOISE = [b"not json", b"\xff\xfe", b"[1]", b"null", b"[" * 100000, b'{"cancel": []}', b'{"op": "refresh"}']
NOISE += [b'{"id": [], "op": "refresh", "args": {}}', b'{"id": 999999, "op": 5}', b'{"event": "log"}']
agent = subprocess.Popen(sys.argv[2:], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

def copy(source, sink, noise):
    for line in source:
        sink.write(line + b"".join(row + b"\n" for row in noise))
        sink.flush()
        noise = []

def answers():
    agent.stdout.readline()
    copy(agent.stdout, sys.stdout.buffer, NOISE if sys.argv[1] == "answers" else [])
    os._exit(0)

threading.Thread(target=answers).start()
for _ in ("the loader", "the sources"):
    size = sys.stdin.buffer.readline()
    agent.stdin.write(size + sys.stdin.buffer.read(int(size)))
noise = {"requests": NOISE, "oversized": [b'"' + b"x" * (33 << 20) + b'"'], "answers": []}[sys.argv[1]]
copy(sys.stdin.buffer, agent.stdin, noise)
agent.stdin.close()
"""


@pytest.mark.parametrize("noise", ["requests", "oversized", "answers"])
def test_malformed_lines_are_skipped(box, noise):
    box.configure(nodes={"noisy": {"command": [sys.executable, str(box.write("relay.py", NOISY_RELAY)), noise]}})
    assert box.json("runs", "noisy")["total"] == 0


def kill_agent(command):
    (agent,) = [pid for pid, process in procs.table().items() if process.parent == command.pid and process.alive]
    os.kill(agent, signal.SIGKILL)


@pytest.mark.parametrize("command", ["ab", "bench", "bench URL"])
@pytest.mark.outside_ci
def test_a_command_whose_agent_is_killed_exits_3(box, command):
    box.profile(flags={"tok-s": 40})
    box.up()
    words = {
        "ab": ["ab", "llm", "--b=tok-s=41", "--yes"],
        "bench": ["bench"],
        "bench URL": ["bench", f"http://127.0.0.1:{box.port}"],
    }[command]
    for _ in range(4):  # the agent's exit races with the command's
        process = box.start(*words, *ENDLESS)
        next(line for line in process.stderr if "measuring" in line)
        kill_agent(process)
        errors = process.communicate(timeout=60)[1]
        assert process.returncode == 3, errors
        assert "Traceback" not in errors, errors


def test_following_a_launch_goes_on_when_the_agent_is_killed(box):
    box.profile(flags={"gate": str(box.root / "gate")})
    up = box.start("up", "llm", "--yes")
    next(line for line in up.stderr if ": weights" in line)
    kill_agent(up)
    next(line for line in up.stderr if "the connection is lost" in line)
    box.write("gate", "")
    wait_for(lambda: up.poll() is not None)
    assert up.returncode == 0


def test_an_answer_over_the_limit_is_an_error_and_not_a_lost_agent(box):
    box.profile()
    box.up()
    box.run("bench", "--requests=1", "--max-tokens=4")
    (stored,) = box.root.rglob("results/bench-*")
    result = json.loads(stored.read_text())
    for number in range(8):
        stored.with_stem(f"{stored.stem}{number}").write_text(json.dumps({**result, "notes": ["x" * (5 << 20)]}))
    assert "larger than the limit of 32 MiB" in box.run("runs", status=1).stderr
