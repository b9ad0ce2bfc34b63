"""`connect`, `connect --forward` and `ask`, on scripted servers and over every transport."""

import contextlib
import json
import os
import signal
import socket
import subprocess

import httpx
import pytest

from tests.support import rigs
from tests.support.sshd import Link, Sshd
from tests.support.waiting import wait_for

KEY = "a-key-for-every-request"


@contextlib.contextmanager
def forwarding(box, *words):
    """Gives what `connect` has printed."""
    process = box.start("connect", *words, "--json", "--forward")
    lines = []
    while lines[-1:] != ["}\n"]:
        lines.append(process.stdout.readline())
        assert lines[-1], process.stderr.read()
    yield json.loads("".join(lines))
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0


def models_status(base_url, key=KEY):
    with contextlib.suppress(httpx.HTTPError):
        return httpx.get(f"{base_url}/models", headers={"Authorization": f"Bearer {key}"}, trust_env=False).status_code


def test_the_curl_line_works_and_holds_no_key(box):
    box.by_hand("--api-key", KEY)
    connection = box.json("connect")
    assert (connection["base_url"], connection["model"]) == (f"http://127.0.0.1:{box.port}/v1", "scripted")
    assert connection["needs_key"] and KEY not in json.dumps(connection)
    rigs.program("curl")
    env = {**box.env, "SERVEDECK_API_KEY": KEY, "http_proxy": "http://127.0.0.1:1"}
    assert b"data: [DONE]" in subprocess.run(["sh", "-c", connection["curl"]], env=env, capture_output=True).stdout


def test_a_forward_needs_nothing_of_sshd_adds_no_key_and_outlasts_a_restart_and_a_lost_link(box):
    sshd = Sshd(box, "box1", settings="DisableForwarding yes")
    with contextlib.closing(Link(sshd.port)) as link:
        sshd.alias("far", Port=link.port)
        box.profile(flags={"api-key": KEY}, nodes=["box1"])
        box.up(options=[sshd.option])
        assert box.json("connect", "box1", sshd.option)["only_on_node"] == "box1"
        with forwarding(box, "far", sshd.option) as connection:
            url = connection["base_url"]
            assert url != f"http://127.0.0.1:{box.port}/v1"  # that port is the server's own, since the node is here
            assert (models_status(url), models_status(url, "none")) == (200, 401)
            body = {"max_tokens": 4000, "padding": os.urandom(1 << 20).hex()}
            headers = {"Authorization": f"Bearer {KEY}"}
            answer = httpx.post(f"{url}/chat/completions", json=body, headers=headers, trust_env=False, timeout=60)
            assert answer.text.count("data: ") == 1003

            box.up("max-running-requests=2", options=[sshd.option])
            wait_for(lambda: models_status(url) == 200)
            link.cut()
            assert models_status(url) is None
            link.state = "up"
            wait_for(lambda: models_status(url) == 200)
        assert models_status(url) is None


def test_a_forward_over_a_command_ends_a_request_with_its_client_and_goes_to_no_stranger(box):
    box.add_node("a")
    server = box.by_hand("--enable-metrics", "--tok-s", 20, env=box.node_env("a"))

    def running():
        return httpx.get(f"http://127.0.0.1:{box.port}/metrics", trust_env=False).text.split()[1]

    with forwarding(box, "a") as connection:
        url = f"{connection['base_url']}/chat/completions"
        with httpx.stream("POST", url, json={"max_tokens": 10**6}, trust_env=False) as answer:
            lines = answer.iter_lines()
            assert next(lines).startswith("data: ") and running() == "1"
        wait_for(lambda: running() == "0")
        server.terminate()
        server.wait()
        with socket.create_server(("127.0.0.1", box.port)) as stranger:
            assert models_status(connection["base_url"]) is None
            stranger.setblocking(False)
            with pytest.raises(BlockingIOError):
                stranger.accept()


def test_a_port_that_is_taken_and_a_node_after_the_option_are_named(box):
    box.by_hand()
    assert f"Port {box.port} of this machine is in use" in box.run("connect", "--forward", box.port, status=2).stderr
    assert "Name the node before --forward" in box.run("connect", "--forward", "box1", status=2).stderr


def test_ask_shows_reasoning_and_tool_calls_apart_and_no_escape(box):
    box.by_hand("--api-key", KEY, "--tok-s", 200, "--faults", "escapes")
    tools = box.write("tools.json", '\ufeff{"tools": [{"type": "function", "function": {"name": "get_time"}}]}')
    answer = box.json("ask", "local", "What time is it?", "--max-tokens=100", f"--tools={tools}")
    assert (len(answer["reasoning"].split()), len(answer["text"].split()), answer["output_tokens"]) == (4, 21, 100)
    assert answer["tool_calls"] == [{"name": "get_time", "arguments": '{"zone": "UTC"}'}]
    assert answer["ttft_ms"] >= 20 and answer["decode_tok_s"] > 0 and answer["finish_reason"] == "length"
    with box.write("prompt", "Hello").open() as prompt:
        shown = box.run("ask", "-", f"--tools={tools}", stdin=prompt)
    assert len(shown.stdout.split("\n")[0].split()) == 2 and 'Tool call: get_time({"zone": "UTC"})' in shown.stdout
    assert "Reasoning:" in shown.stderr and "first token" in shown.stderr and "tok/s" in shown.stderr
    assert "\x1b" not in shown.stdout + shown.stderr and "\\x1b[2J" in shown.stdout


def test_an_answer_that_breaks_off_keeps_its_text_and_fails(box):
    box.by_hand("--faults", "error-in-200")
    answer = box.json("ask", f"http://127.0.0.1:{box.port}", "Hello", status=1)
    assert answer["reasoning"] and answer["error"] == "the scheduler gave up"
