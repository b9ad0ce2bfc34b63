"""What the reader of each guide has before its first step. box1 always has a second server, on port 30001."""

import time

from servedeck.backends.demo.past_night import NIGHT_RUN_S
from servedeck.backends.demo.past_runs import PastRuns
from servedeck.backends.nodes.spec import NodeSpec
from servedeck.backends.operations.draft import Draft
from servedeck.profiles.store import ProfileStore
from tests.support.box import free_port


def no_node(site, fixture):
    """The demo brings its own."""


def servers_started_by_hand(site, fixture):
    site.add_box1(users=12)
    site.start_by_hand("chat-32b", 30000, "0,1", "--tp-size", 2)
    site.start_second_server()


def chat_is_serving(site, fixture, flags=None):
    site.add_box1()
    site.save_chat_profile(flags)
    site.box.up(name="chat")
    site.start_second_server()


def chat_has_few_slots(site, fixture):
    chat_is_serving(site, fixture, {"max-running-requests": 1})


def chat_has_failed(site, fixture):
    chat_is_serving(site, fixture)
    site.save_chat_profile({"mem-fraction-static": 0.95})
    site.box.up(name="chat", options=["--no-rollback"], status=1)


def an_upgrade_is_installed(site, fixture):
    chat_is_serving(site, fixture)
    site.nodes["box1"].install_sglang("sglang-new", "0.5.12", is_upgraded=True)


def chat_was_slow_last_night(site, fixture):
    box1 = site.add_box1(users=12)
    site.save_chat_profile({"max-running-requests": 64}, slo={"ttft": "2s"})
    draft = Draft.of_file(ProfileStore(site.box.root / "config" / "servedeck" / "profiles").load("chat"))
    node = NodeSpec("box1", state_dir=str(box1.home / "state" / "servedeck"))
    past = PastRuns(node, box1.hardware, box1.home, env={}, code=None)
    with fixture("monkeypatch").context() as patch:
        patch.setenv("TZ", site.time_zone)
        time.tzset()
        past.write(1, draft, [], began=time.time() - NIGHT_RUN_S, served_until=time.time() - 400)
    time.tzset()
    site.box.up(name="chat")
    site.start_second_server()


def a_server_in_a_container(site, fixture):
    containers = fixture("containers")
    box1 = site.add_box1(PATH=site.box.env["PATH"], DOCKER_HOST=site.box.env["DOCKER_HOST"])
    scope = f"--env=SERVEDECK_SCOPE={box1.home}"
    containers.by_hand(containers.scripted, "--enable-metrics", port=site.ports[30000], options=[scope])
    site.start_second_server()


def two_nodes(site, fixture):
    """Both are this machine, so they share the engine's path, and box2's server moves to another port."""
    site.add_box1()
    site.add_node("box2", FOLLOWER_PORT=str(free_port()))
    site.box.configure(nodes={name: {"ssh": name, "address": "127.0.0.1"} for name in site.nodes})
    site.start_second_server()


# By guide, or by guide and heading.
SITUATIONS = {
    "demo": no_node,
    "watch": servers_started_by_hand,
    "launch": servers_started_by_hand,
    "fix": chat_has_failed,
    "try-flags": chat_is_serving,
    "tune": chat_has_few_slots,
    "upgrade": an_upgrade_is_installed,
    "slowdown": chat_was_slow_last_night,
    "containers-and-nodes": a_server_in_a_container,
    "containers-and-nodes: One model on two nodes": two_nodes,
    "pairing": chat_is_serving,
}
