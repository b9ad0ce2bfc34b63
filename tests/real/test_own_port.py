"""A server whose command line names no port has the port of its own socket."""

from servedeck.backends.agent.processes import procs
from tests.support.box import SCRIPTED
from tests.support.waiting import wait_for

SETS_ITS_OWN_PORT = "import os, sys, scripted; scripted.main([*sys.argv[1:], '--port', os.environ['FROM_A_FILE']])"


def test_it_is_found_imported_and_launched_on_that_port(box):
    box.write("site/sglang/launch_server.py", SETS_ITS_OWN_PORT)
    env = {"FROM_A_FILE": str(box.port)}
    with (box.root / "hand.log").open("w") as log:
        box.spawn([*SCRIPTED, "--model-path", box.root / "model"], env, stdout=log, stderr=log)
    wait_for(lambda: procs.port_holder(box.port))
    assert box.json("wait", "--timeout=60")["port"] == box.port
    assert box.json("profile", "import", "found", "--from=local")["flags"]["port"] == box.port
    box.run("down", "--yes")

    path = box.profile(env=env)
    path.write_text(path.read_text().replace(f"port = {box.port}\n", ""))
    launched = box.up()
    assert (launched["state"], launched["port"]) == ("ready", box.port)
