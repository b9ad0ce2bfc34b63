"""The console's keys, mouse and choice of server in real tmux. A start is slow, so each test does several things."""

import contextlib
import re
import shlex

import httpx
import pytest

from tests.support.box import free_port, is_alive
from tests.support.tmux import Tmux

EDITOR = '#!/bin/sh\necho opened >> editors\nprintf "value? "; read value; echo "tp-size = $value" >> "$1"'


def test_odd_bytes_and_bursts_of_keys_reach_the_right_screens(box, tmux):
    profile = box.profile(flags={"max-running-requests": 64})
    pid = box.up()["pid"]
    box.write("editor", EDITOR).chmod(0o755)
    modes = tmux.terminal_modes()
    tmux.open(env=f"EDITOR={box.root}/editor")
    tmux.see("READY")

    tmux.press("-H", "e9")  # é in Latin-1. In UTF-8 it starts a character, so the next key is what spoils it.
    tmux.press("4")
    tmux.see("Runs of llm")

    tmux.press("2")
    tmux.press("-H", "e9")
    tmux.press("Down")
    tmux.type("je128\rR")
    tmux.see(r"(?s)Restart llm.*max-running-requests 64 → 128")
    tmux.press("C-q")
    tmux.see(r"(?s)Quit\?.*The staged edits of .* would be lost")
    tmux.press("Escape")
    tmux.see_no(r"Quit\?")
    tmux.see("Restart llm")
    tmux.type("n:save\r")
    tmux.see("Wrote ")
    assert "max-running-requests = 128" in profile.read_text()
    assert is_alive(pid) and not box.record(2).exists()

    tmux.type("EE")
    tmux.see(r"value\?")
    tmux.type("4\r")
    tmux.see("tp-size +4 .*not running yet")
    tmux.press("q")
    tmux.see("exited 0")
    assert (box.root / "editors").read_text() == "opened\n"
    assert tmux.terminal_modes() == modes and "Traceback" not in tmux.screen()
    assert tmux("display", "-p", "#{alternate_on} #{cursor_flag} #{mouse_any_flag}").split() == ["0", "1", "0"]


@pytest.mark.outside_ci
def test_of_two_servers_the_highlighted_the_named_or_the_last_shown_is_in_view(box, tmux):
    def reopen(*options):
        tmux.press("q")
        tmux.see("exited 0")
        tmux.open(*options)

    other_port = free_port()
    box.profile("first")
    box.profile("second", flags={"port": other_port})
    box.up(name="first")
    second = box.up(name="second")
    tmux.open()
    tmux.see(r"(?s)─ Servers.* first .*READY.* second .*READY")
    tmux.type("jX")
    tmux.see(rf"(?s)Stop second on local\?.*{second['pid']}")
    tmux.press("Escape")
    tmux.see_no("Stop second")

    assert tmux("display", "-p", "#{mouse_sgr_flag}").strip() == "1"
    tmux.click("first  ")
    tmux.see("^ local  first run 1")
    tmux.click("second  ")
    tmux.see("^ local  second run 2")
    tmux.click("1 Live")
    tmux.see("─ Traffic")
    tmux.drag_over(f"local:{other_port}")
    tmux.see("offered to the clipboard")
    assert tmux("show-buffer") == f"local:{other_port}"
    tmux.click("X stop")
    tmux.see("Stop second")
    tmux.click("esc cancel")
    tmux.see_no("Stop second")

    reopen()
    tmux.see("(?s)^ local  second run 2.*─ Traffic")
    reopen("--port", box.port)
    tmux.see("(?s)^ local  first run 1.*─ Traffic")
    reopen("--profile", "second")
    tmux.see("(?s)^ local  second run 2.*─ Traffic")


@pytest.mark.outside_ci
def test_a_server_is_tried_and_looked_back_on_over_a_poor_link_while_a_second_operator_watches(box, tmux):
    requests = box.write("requests", "")
    box.profile(flags={"enable-metrics": True, "requests-file": str(requests)})
    box.up()
    with contextlib.closing(Tmux(box)) as other:
        tmux.open("--refresh", 5)
        other.open(env="SERVEDECK_USER=kim")
        tmux.see("READY")
        other.see("READY")

        tmux.press("C")
        tmux.see(rf"base URL +http://127\.0\.0\.1:{box.port}/v1")
        tmux.press("f")
        screen = tmux.see("It is forwarded to this machine").string
        url = re.search(r"base URL +(\S+)", screen)[1]
        assert str(box.port) not in url  # that port is the server's own, since the node is here
        headers = {"Authorization": "Bearer forwarded"}
        assert httpx.get(f"{url}/models", headers=headers, trust_env=False).json()["data"][0]["id"] == "scripted"
        assert "/v1/models Bearer forwarded" in requests.read_text()
        tmux.type("\rHello\r")
        tmux.see(r"(?s)w[0-9a-f]+ w[0-9a-f]+ .*first token .* 512 tokens")
        tmux.press("Escape")
        tmux.see_no("base URL")

        tmux.press("7")
        tmux.see("Run 1, .* recorded|Nothing was recorded then")
        tmux.press(*["Left"] * 40, "n")  # to before the launch, whichever ten seconds of the clock it fell in
        tmux.see("launched run 1")
        tmux.press("Enter")
        tmux.see("(?s)─ Log.*server_args=.*paused.*This is the first line from")

        tmux.type("2acontext-length=512\r")
        other.see("ops has staged 1 edit: context-length")
        tmux.type("Ha long evaluation\r\r")
        other.see("(?s)HELD by ops.*a long evaluation")
        other.press("X")
        other.see("(?s)Stop llm.*held by ops.*a long evaluation")
        assert "y stop" not in other.screen()
        tmux.type("qq")
        tmux.see("exited 0")
        other.press("Escape")
        other.see_no("Stop llm|has staged")
        other.see("HELD by ops")


def test_a_stranger_on_a_gpu_is_named_without_its_secret_and_the_mouse_can_be_left_alone(box, tmux):
    stranger = box.spawn(["sh", "-c", "sleep 600; :", "train", "--api-key", "a-strangers-key"])
    env = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in box.gpu_env(1).items())
    box.gpu_state(f"0 proc {stranger.pid} 9000")
    tmux.resize(160, 47)
    for options, has_mouse in (([], "1"), (["--no-mouse"], "0")):
        tmux.open(*options, env=env)
        tmux.see(rf"GPU 0: pid {stranger.pid} of \w+, running for \d+s: .*train --api-key <secret>")
        assert tmux("display", "-p", "#{mouse_any_flag}").strip() == has_mouse
        tmux.press("q")
        tmux.see("exited 0")
