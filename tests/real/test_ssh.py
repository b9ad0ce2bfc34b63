"""SSH as operators have it, against real sshd processes on loopback."""

import contextlib
import getpass
import os
import shlex
import signal
import subprocess
import sys

import asyncssh
import pytest

from servedeck.profiles.errors import LoginError
from tests.support import rigs
from tests.support.box import free_port
from tests.support.sshd import Link, Sshd, key_agent, make_key
from tests.support.waiting import until, wait_for


@pytest.fixture
def sshd(box):
    return Sshd(box, "box1", box.gpu_env(3))


def gpus_seen(box, sshd, name, **options):
    return len(box.json("status", name, sshd.option, **options)["nodes"][0]["gpus"])


def test_a_whole_restart_takes_one_login(box, sshd):
    box.profile(nodes=["box1"])
    assert box.up(options=[sshd.option])["state"] == "ready"
    assert sshd.logins() == 1


def test_a_known_hosts_file_with_a_space_in_its_name(box, sshd):
    spaced = box.write("my hosts", (box.root / "known_hosts").read_text())
    sshd.alias("spaced", UserKnownHostsFile=f'/dev/null "{spaced}"')
    assert gpus_seen(box, sshd, "spaced") == 3


def test_include_match_and_every_spelling_of_a_node(box, sshd):
    included = box.write("conf.d/nodes", sshd.ssh_config.read_text().replace("Host box1", "Match host gpu*,127.0.0.1"))
    sshd.ssh_config.write_text(f"Include {included.parent}/*\n")
    for name in ("gpu7", f"{getpass.getuser()}@gpu7", f"ssh://{getpass.getuser()}@127.0.0.1:{sshd.port}"):
        assert gpus_seen(box, sshd, name) == 3


def test_a_jump_host_is_shared_by_the_nodes_behind_it(box, sshd):
    jump = Sshd(box, "jump")
    for name in ("inner1", "inner2"):
        sshd.alias(name, ProxyJump="jump")
    nodes = box.json("status", "inner1", "inner2", sshd.option)["nodes"]
    assert [len(node["gpus"]) for node in nodes] == [3, 3]
    assert (jump.logins(), sshd.logins()) == (1, 2)


def test_a_proxy_command(box, sshd):
    jump = Sshd(box, "jump")
    sshd.alias("inner", ProxyCommand=f"ssh -F {sshd.ssh_config} -W %h:%p jump")
    assert (gpus_seen(box, sshd, "inner"), jump.logins()) == (3, 1)


@pytest.fixture
def ssh_agent(box, sshd):
    """The variable of an agent that holds the box's key."""
    with key_agent(box, box.root / "id") as agent:
        yield agent


def test_a_key_in_an_agent(box, sshd, ssh_agent):
    (box.root / "id").unlink()
    sshd.alias("by-agent", IdentityFile="", IdentitiesOnly="")
    assert gpus_seen(box, sshd, "by-agent", env=ssh_agent) == 3
    assert "login as" in box.run("status", "by-agent", sshd.option, status=3).stderr


def test_an_open_control_master_is_used_without_a_new_login(box, sshd):
    sshd.alias("shared", ControlPath=f"/tmp/servedeck-test-master-{box.port}")
    master = box.spawn(["ssh", "-F", sshd.ssh_config, "-MN", "shared"])
    wait_for(lambda: os.path.exists(f"/tmp/servedeck-test-master-{box.port}"))
    assert (gpus_seen(box, sshd, "shared"), sshd.logins()) == (3, 1)
    master.terminate()
    master.wait()


def test_the_command_transport_over_the_system_ssh_and_named_groups(box, sshd):
    box.add_node("container", box.gpu_env(1))
    nodes = {**box.config["nodes"], "via-ssh": {"command": f"ssh -F {sshd.ssh_config} box1"}, "named": {"ssh": "box1"}}
    box.configure(nodes=nodes, groups={"all": ["container", "via-ssh", "named"]})
    assert [len(node["gpus"]) for node in box.json("status", "all", sshd.option)["nodes"]] == [1, 3, 3]


@pytest.mark.parametrize("shell", ["bash", "fish", "tcsh"])
def test_noisy_login_shells(box, shell):
    noise = """echo 'Welcome {"id": 1}'; echo motd >&2; printf 'no newline'"""
    login = f'ForceCommand {noise}; exec {rigs.program(shell)} -c "$SSH_ORIGINAL_COMMAND"'
    assert gpus_seen(box, Sshd(box, "noisy", box.gpu_env(1), login), "noisy") == 1


def test_an_unknown_host_shows_its_fingerprint_and_asks(box, tmux):
    sshd = Sshd(box, "new", known=False)
    assert "is not known (ED25519 SHA256:" in box.run("status", "new", sshd.option, status=3).stderr
    tmux.open("new", sshd.option)
    tmux.confirm(r"(?s)Trust new\?.*SHA256:")
    tmux.see("ssh ok")
    assert subprocess.run(["ssh", "-F", sshd.ssh_config, "-oBatchMode=yes", "new", "true"]).returncode == 0


def test_a_changed_host_key_is_refused(box, sshd):
    (box.root / "known_hosts").write_text(f"box1 {make_key(box.root / 'impostor')}")
    sshd.alias("lax", StrictHostKeyChecking="accept-new")
    for name in ("box1", "lax"):
        assert "CHANGED" in box.run("status", name, sshd.option, status=3).stderr
    assert sshd.logins() == 0


def test_an_encrypted_key_is_unlocked_in_a_dialog(box, sshd, tmux):
    sshd.authorized.write_text(make_key(box.root / "locked", "open sesame"))
    sshd.alias("locked", IdentityFile=box.root / "locked")
    tmux.open("locked", sshd.option)
    tmux.see("Passphrase for")
    tmux.type("open sesame")
    tmux.see("•{11}")
    tmux.press("Enter")
    tmux.see("ssh ok")


class Answers:
    def __init__(self, *answers):
        self.answers, self.prompts = list(answers), []

    async def ask(self, host, prompt, secret):
        self.prompts.append(prompt)
        return self.answers.pop(0)


async def test_an_encrypted_key_that_the_agent_holds_needs_no_passphrase(box, sshd, open_fleet, ssh_agent):
    subprocess.run(["ssh-keygen", "-q", "-p", "-P", "", "-N", "open sesame", "-f", box.root / "id"], check=True)
    box.env |= ssh_agent
    fleet = open_fleet(ssh_config=str(sshd.ssh_config))
    fleet.prompter = Answers("open sesame")
    await fleet.connect("box1")
    assert fleet.prompter.prompts == []


@pytest.mark.parametrize("answers", [["hunter2"], ["hunter2", "123456"], ["wrong"]])
async def test_passwords_and_second_factors(box, sshd, open_fleet, answers):
    """asyncssh is the server here, since sshd takes passwords only for real accounts."""
    second_factor = len(answers) == 2

    class Server(asyncssh.SSHServer):
        def password_auth_supported(self):
            return not second_factor

        def validate_password(self, username, password):
            return password == "hunter2"

        def kbdint_auth_supported(self):
            return second_factor

        def get_kbdint_challenge(self, username, lang, submethods):
            return "", "", "en", [("Password:", False), ("Code:", True)]

        def validate_kbdint_response(self, username, responses):
            return responses == ["hunter2", "123456"]

    async def run(process):
        agent = box.spawn(
            [sys.executable, *shlex.split(process.command)[1:]], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        await process.redirect(*(os.dup(pipe.fileno()) for pipe in (agent.stdin, agent.stdout)))
        await process.wait_closed()

    port, keys = free_port(), [box.root / "box1" / "host_key"]
    sshd.alias("guarded", Port=port)
    options = {"server_factory": Server, "server_host_keys": keys, "process_factory": run, "encoding": None}
    async with asyncssh.listen("127.0.0.1", port, **options):
        fleet = open_fleet(ssh_config=str(sshd.ssh_config))
        fleet.prompter = Answers(*answers)
        with pytest.raises(LoginError) if answers == ["wrong"] else contextlib.nullcontext():
            assert (await fleet.connect("guarded")).hello.has_proc
        assert len(fleet.prompter.prompts) == len(answers)
        await fleet.close()


def test_trouble_is_named_and_holds_up_no_other_node(box, sshd):
    sshd.alias("closed", Port=free_port())
    box.configure(nodes={"bare": {"ssh": "box1", "python": "/opt/none/python3"}})
    result = box.run("status", "closed", "box1", "bare", sshd.option, status=3)
    assert "closed: SSH to 127.0.0.1 port" in result.stderr and "Connection refused" in result.stderr
    assert "bare: the node has no usable python3" in result.stderr and "95.6" in result.stdout


@pytest.fixture
def link(sshd):
    with contextlib.closing(Link(sshd.port)) as made:
        sshd.alias("far", Port=made.port)
        yield made


async def test_a_cut_link_goes_stale_recovers_and_neither_loses_nor_repeats_a_line(box, sshd, link, open_fleet):
    box.profile(nodes=["far"])
    box.up(options=[sshd.option])
    follower = box.start("logs", "far", "-f", sshd.option)
    node = await open_fleet(ssh_config=str(sshd.ssh_config)).connect("far")

    def write(numbers):
        with (box.record(1, "box1") / "log").open("a") as log:
            log.writelines(f"line {number}\n" for number in numbers)

    def lines():
        return [row.text for row in node.watches["run-1"].rows.current() if row.text.startswith("line ")]

    write(range(50))
    await until(lambda: len(lines()) == 50)
    followed = [next(row for row in follower.stdout if row.startswith("line "))]
    link.cut()
    await until(lambda: node.state.stale)
    write(range(50, 100))
    link.state = "up"
    await until(lambda: not node.state.stale and len(lines()) >= 100)
    box.run("down", "box1", "--yes", sshd.option)
    followed += [row for row in follower.stdout if row.startswith("line ")]
    assert lines() == [row.strip() for row in followed] == [f"line {number}" for number in range(100)]


@pytest.mark.outside_ci
def test_a_silent_link_shows_its_age_and_recovers_while_other_nodes_go_on(box, sshd, link, tmux):
    tmux.open("far", "box1", sshd.option)
    tmux.see("2 of 2 nodes connected")
    link.state = "silent"
    tmux.see(r"STALE \d+s .*1 of 2 nodes connected")
    tmux.see("Press r to try again")
    link.state = "up"
    tmux.see("2 of 2 nodes connected")


async def test_a_killed_agent_is_replaced(box, sshd, open_fleet):
    node = await open_fleet(ssh_config=str(sshd.ssh_config)).connect("box1")
    for pid in [pid for pid, title in box.processes().items() if title.startswith("python")]:
        os.kill(pid, signal.SIGKILL)
    await until(lambda: node.state.stale)
    await until(lambda: not node.state.stale and len(node.state.gpus) == 3)
    assert sshd.logins() == 2
