"""Trouble on the node or in the terminal leaves the console running and truthful."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from servedeck.backends.agent.processes import procs
from tests.benchmarks.measuring import Terminal
from tests.support.box import SCRIPTED, SERVEDECK, is_alive, kill_all
from tests.support.waiting import until, wait_for

HOSTILE = "\x1b]0;owned\x07\x1b[2J[bold red]x[/nope] [/srv/model]"
HARD_TO_MEASURE = (
    "模型已加载",
    "e\u0301",
    "\u26a0\ufe0f",  # a narrow sign, with variation selector 16
    "\U0001f469\u200d\U0001f4bb",  # two emoji, joined
    "\u2764\ufe0f\u200d\U0001f525",
    "\U0001f44d\U0001f3fd",  # with a skin tone
    "\U0001f680",
)
WITH_ANOTHER_FREEZE = """from servedeck.tui.actions.general import GeneralActions
from servedeck.tui.cli.main import main
{}
GeneralActions.action_freeze = freeze
main()"""


async def watching_by_hand(box, open_fleet):
    log = box.root / "hand.log"
    with log.open("ab") as output:
        box.spawn([*SCRIPTED, "--port", box.port], stdout=output, stderr=output)
    node = await open_fleet().connect("local")
    await node.until(lambda state: any(server.state == "ready" for server in state.servers))

    def shows(text):
        return any(text in row.text for row in node.watches["run-1"].rows.current())

    return node, log, shows


async def test_a_log_that_is_truncated_rotated_or_deleted(box, open_fleet):
    node, log, shows = await watching_by_hand(box, open_fleet)
    log.write_text("cut\n")
    await until(lambda: shows("cut"))
    log.rename(log.with_suffix(".1"))
    log.write_text("after the rotation\n")
    await until(lambda: shows("after the rotation"))
    with log.open("a") as still_open:
        log.unlink()
        still_open.write("after the deletion\n")
    await until(lambda: shows("after the deletion"))
    (server,) = node.state.servers
    assert (server.state, server.report.flags["port"]) == ("ready", box.port)


async def test_a_flood_of_lines_is_not_held_and_hides_no_failure(box, open_fleet):
    node, log, shows = await watching_by_hand(box, open_fleet)
    flood = "[2026-01-01 00:00:00] Receive: obj=GenerateReqInput(rid='0123456789abcdef', stream=True)\n" * 50_000
    with log.open("a") as file:
        for second in range(3):
            file.write(f"{flood}second {second}\n")
            file.flush()
            await until(lambda second=second: shows(f"second {second}"))
        file.write(f"{flood}[2026-01-01 00:00:09] Watchdog timeout (self.watchdog_timeout=300)\n{flood}")
    await node.until(lambda state: state.servers[0].report.cause == "watchdog_timeout")
    assert sum(len(piece.text or "") for piece in node.watches["run-1"].book.pieces) < 2 << 20


@pytest.mark.parametrize(
    ("fault", "hint"),
    [("hang", "did not answer"), ("401", "HTTP 401"), ("garbage", "nothing that can be read"), ("endless", "8 MiB")],
)
async def test_an_api_that_misbehaves_gives_a_hint_and_no_rate(box, open_fleet, fault, hint):
    box.profile(flags={"faults": fault})
    box.up()
    node = await open_fleet().connect("local")
    await node.until(lambda state: hint in " ".join(state.servers[0].report.hints))
    assert (node.state.servers[0].state, node.state.servers[0].report.throughput) == ("ready", None)


def test_after_a_reboot_the_old_ids_mean_nothing(box):
    box.profile()
    box.up()
    kill_all(box.processes())
    newcomer, path = box.spawn(["sleep", "600"]), box.record(1) / "status.json"
    same_id = {"pid": newcomer.pid, "start": procs.process(newcomer.pid).start, "boot": "an earlier boot"}
    path.write_text(json.dumps({**json.loads(path.read_text()), **same_id}))
    assert box.json("down", "--yes")["note"] == "the node was rebooted"
    assert box.up()["state"] == "ready" and newcomer.poll() is None


async def test_a_node_whose_clock_is_an_hour_ahead(box, open_fleet):
    skew = "import time;now=time.time;time.time=lambda:now()+3600;"
    box.write("skewed", f'#!/bin/sh\nexec {sys.executable} -I -S -u -c "{skew}$5"').chmod(0o755)
    box.configure(nodes={"local": {"python": str(box.root / "skewed")}})
    node, _, _ = await watching_by_hand(box, open_fleet)
    assert node.now() - os.path.getmtime(box.root / "skewed") > 3500
    assert not node.state.stale and node.state.servers[0].elapsed_s < 600


def test_a_home_that_cannot_be_written_still_watches_and_refuses_to_restart(box):
    box.env["XDG_STATE_HOME"] = str(box.write("a-file", ""))
    server = box.spawn([*SCRIPTED, "--port", box.port], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait_for(lambda: [s["state"] for s in box.servers()] == ["ready"])
    box.profile()
    assert box.up(options=["--replace"], status=1)["cause"] == "disk_full"
    assert "Nothing was stopped" in box.run("up", "llm", "--yes", "--replace", "--force", status=1).stderr
    assert server.poll() is None


def test_a_full_disk_loses_no_record_and_stops_nothing(box):
    box.profile()
    pid = box.up()["pid"]
    before = (box.record(1) / "run.json").read_bytes()
    # A limit of 0 on file sizes fails every write, as a full disk does.
    box.configure(nodes={"local": {"command": ["sh", "-c", 'ulimit -f 0; exec "$@"', "sh"]}})
    assert "Nothing was stopped" in box.run("up", "llm", "--yes", status=1).stderr
    box.run("runs", "--note", "1", "lost", status=1)
    assert is_alive(pid) and (box.record(1) / "run.json").read_bytes() == before
    assert [(run["run"], run["state"]) for run in box.json("runs")["runs"]] == [(1, "ready")]


def test_escapes_and_markup_in_a_log_a_flag_and_a_process_name_stay_text(box, tmux):
    box.env |= box.gpu_env(1)
    box.profile(flags={"host": HOSTILE})
    box.up()
    with (box.record(1) / "log").open("a") as log:
        log.write(f"said {HOSTILE}\n")
    named = box.spawn(["\x1b[2J[red]name", "600"], executable=shutil.which("sleep"))
    box.gpu_state(f"0 proc {named.pid} 100")
    for words in (["status"], ["logs"], ["runs"], ["profile", "show", "llm"], ["check", "llm", "--set=host=x"]):
        result = box.run(*words)
        assert "\x1b" not in result.stdout + result.stderr, words
    tmux.open(env=" ".join(f"{name}={value}" for name, value in box.env.items() if "NVML" in name or "LD_" in name))
    tmux.see(r"(?s): \[red\]name +│.*running for \w+: \[red\]name 600")
    tmux.press("3")
    tmux.see(r"said \[bold red\]x\[/nope\] \[/srv/model\]")
    tmux.press("2")
    tmux.see(r"host +\\x1b\]0;owned\\x07\\x1b\[2J\[b")
    assert "owned" not in tmux("display", "-p", "#{pane_title}")


def test_a_tiny_terminal_with_no_colour_and_no_utf8(box, tmux):
    box.profile()
    box.up()
    tmux.resize(40, 10)
    tmux.open(env="NO_COLOR=1 LC_ALL=C")
    tmux.see("llm run 1  READY")
    texts = ("model-path", "Log", "Runs of llm", "Press b", "Press p", "15 min", "1 server", "Decode", "Keys")
    for key, text in zip("23456701?", texts, strict=True):
        tmux.press(key)
        tmux.see(text)
        assert tmux.screen().isascii() and "38;5;" not in tmux.screen("-e") and "38;2;" not in tmux.screen("-e")
    tmux.press("C-c", "C-c")
    tmux.see("exited 0")


def test_a_resize_keeps_a_half_typed_edit_and_no_stray_key_confirms_a_plan(box, tmux):
    box.profile()
    pid = box.up()["pid"]
    tmux.open()
    tmux.see("READY")
    tmux.type("2amax-running-req")
    tmux.resize(160, 47)
    tmux.see("│ +max-running-req +│")
    tmux.resize(80, 23)
    tmux.type("uests=5\rR")
    tmux.see(r"(?s)Restart llm.*max-running-requests unset → 5")
    tmux.paste("y\ny")
    tmux.press("Enter", "Escape", "1", "2")  # escape and 1 arrive as one key
    tmux.see("max-running-requests +5 .*STAGED")
    assert is_alive(pid) and box.json("runs")["total"] == 1
    tmux.press("c")
    tmux.see("Saved ")
    assert "max-running-requests" in tmux("show-buffer")


def test_the_editor_gets_the_terminal_and_its_edit_is_shown(box, tmux):
    box.profile()
    box.up()
    box.write("editor", '#!/bin/sh\nprintf "value? "; read value; echo "tp-size = $value" >> "$1"').chmod(0o755)
    tmux.open(env=f"EDITOR={box.root}/editor")
    tmux.see("READY")
    tmux.press("2", "E")
    tmux.see(r"value\?")
    tmux.type("4\r")
    tmux.see("tp-size +4 .*not running yet")
    box.write("editor", "#!/bin/sh\nexit 3")
    tmux.press("E")
    tmux.see("(?s)tp-size +4 .*The editor exited with status 3")


def test_the_screen_after_many_small_updates_equals_a_whole_repaint(box, tmux):
    def below_the_header():
        """The header has the server's age, which runs on."""
        return tmux.screen("-e", "-S", "1")

    def assert_equals_a_whole_repaint():
        tmux.press("f")  # a later frame, by which a scrollbar has followed its text
        tmux.see("FROZEN")
        updated = below_the_header()
        tmux.press("?")
        tmux.see("Everywhere")
        tmux.wipe()
        tmux.press("Escape")
        wait_for(lambda: below_the_header() == updated, 20, lambda: updated + below_the_header())

    box.profile()
    box.up()
    tmux.open("--readonly")
    tmux.see("READY")
    tmux.press("3")
    with (box.record(1) / "log").open("a", buffering=1) as log:
        log.writelines(f"{number} {'x' * 200}\n" for number in range(30))
        tmux.see("29 xxx")
        for times in (30, 1, 2):  # each batch moves the last one up, over rows of other lengths
            log.write("".join(f"{times} times: {text * times} end\n" for text in HARD_TO_MEASURE))
            tmux.see(f"{times} times: {HARD_TO_MEASURE[-1]}")
    assert "模型已加载 end" in tmux.screen()
    assert_equals_a_whole_repaint()
    tmux.press("4")
    tmux.see(r"(?s)outcome.*Started.*enter open")
    assert_equals_a_whole_repaint()


def test_the_console_ends_although_its_terminal_has_closed(box):
    flood = "def freeze(self):\n    os.kill(os.getpid(), signal.SIGHUP)\n"
    flood += "    for _ in range(10_000): self.app._driver.write('x' * 100)\n"
    script = box.write("flood.py", WITH_ANOTHER_FREEZE.format(f"import os, signal\n{flood}"))
    terminal = Terminal(box, [sys.executable, script])
    terminal.see("No server here")
    os.write(terminal.master, b"f")
    terminal.see("xxxx")
    os.close(terminal.master)
    wait_for(lambda: terminal.process.poll() is not None)


def test_a_terminal_that_closes_without_a_hangup_ends_the_console_also_after_a_sigcont(box):
    terminal = Terminal(box, [SERVEDECK])
    terminal.see("No server here")
    terminal.process.send_signal(signal.SIGCONT)
    terminal.answer_time("4", "Runs on local")
    os.close(terminal.master)
    wait_for(lambda: terminal.process.poll() is not None)


def test_the_console_without_a_terminal_says_so(box):
    assert "needs a terminal" in box.run(status=2).stderr
    assert "Did you mean `servedeck status`" in box.run("staus", status=2).stderr


def test_ctrl_c_while_waiting_leaves_the_launch_alone(box):
    gate = box.root / "gate"
    box.profile(flags={"gate": str(gate)})
    waiting = box.start("up", "llm", "--yes")
    next(line for line in waiting.stderr if ": weights" in line)
    os.killpg(waiting.pid, signal.SIGINT)
    assert waiting.wait() == 130 and "Traceback" not in waiting.stderr.read()
    gate.touch()
    assert box.json("wait")["state"] == "ready"


def test_ctrl_c_at_a_plan_changes_nothing(box, tmux):
    box.profile()
    tmux.open("up", "llm")
    tmux.see(r"Start\? \[y/N\]")
    tmux.press("C-c")
    tmux.see("Interrupted")
    assert box.json("runs")["total"] == 0


def test_a_closed_pipe_ends_quietly(box):
    box.profile()
    box.up()
    with (box.record(1) / "log").open("a") as log:
        log.write("a line\n" * 100_000)
    result = box.spawn(["sh", "-c", f"{SERVEDECK} logs | head -n 1"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    output, errors = result.communicate()
    assert b"server_args" in output and errors == b""

    up = box.start("up", "llm", "--yes")
    up.stdout.close()
    assert "BrokenPipeError" not in up.stderr.read() and up.wait() == 0


def test_a_bug_restores_the_terminal_and_writes_a_redacted_report(box, tmux):
    bug = "def freeze(self):\n    local = 'in a ' + 'local variable'\n    raise KeyError('api_key=' + 'hunter2' * 2)"
    box.write("buggy.py", WITH_ANOTHER_FREEZE.format(bug))
    tmux.shell(f"{sys.executable} buggy.py; echo exited $?")
    tmux.see("local ok")
    tmux.press("f")
    tmux.see(r"(?s)hit a bug.*exited 1")
    assert tmux("display", "-p", "#{alternate_on} #{cursor_flag} #{mouse_any_flag}").split() == ["0", "1", "0"]
    (report,) = [path.read_text() for path in box.root.rglob("crashes/*")]
    assert "KeyError" in report and "hunter2hunter2" not in report and "in a local variable" not in report


@pytest.mark.outside_ci
def test_a_stuck_launch_says_so_and_shows_its_stack(box, tmux):
    may_trace = os.geteuid() == 0 or procs.read("/proc/sys/kernel/yama/ptrace_scope").strip() in ("", "0")
    box.profile(flags={"gate": str(box.root / "never")})
    box.up(options=["--detach"])
    tmux.open()
    tmux.see(r"(?s)WEIGHTS.*Quiet for \d+s, .*: CPU \d+%, disk 0 MB/s.*Usual causes: slow storage")
    tmux.press("S")
    tmux.see(r"pass_gate \(scripted.py" if may_trace else "Permission Denied")
