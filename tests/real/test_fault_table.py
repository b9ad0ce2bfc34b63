"""Faults by the steps of a restart. After each, something serves, nothing strays, and every record is true."""

import json
import os
import signal

import pytest

from servedeck.backends.agent.processes import procs
from tests.support.box import free_port, is_alive
from tests.support.fault_node import FaultNode, Gate, flags_served
from tests.support.faults import IN_CI, strike
from tests.support.waiting import wait_for


@pytest.mark.parametrize(("fault", "step"), IN_CI)
def test_a_failing_restart_that_meets_a_fault(box, fault, step):
    strike(FaultNode(box, small_disk=fault.startswith("disk")), fault, step, "crash")


@pytest.mark.parametrize(("step", "outcome"), [("drain", "good"), ("launch", "fail-and-stay")])
def test_other_outcomes_need_no_console_either(box, step, outcome):
    strike(FaultNode(box), "console", step, outcome)


def status_of(box, run):
    return json.loads(procs.read(f"{box.record(run)}/status.json") or "{}")


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not is_alive(pid))


def test_a_server_whose_keeper_died_before_recording_it_is_still_ended(box):
    worker_exit = Gate(box.root / "worker-exit")
    box.profile(flags={"worker-gate": str(worker_exit.path)})
    pid = box.up()["pid"]
    status = status_of(box, 1)
    kill(status["keeper"][0])
    kill(pid)
    before_the_start = {key: status[key] for key in ("port", "boot", "token", "keeper", "format")}
    (box.record(1) / "status.json").write_text(json.dumps(before_the_start))
    box.run("down", "--yes")
    assert worker_exit.arrivals()
    box.wait_until_empty()


class TestPrefillAndDecode:
    """All three on one node, with the router on the box's port."""

    @pytest.fixture
    def ports(self):
        return {"prefill": free_port(), "decode": free_port()}

    def write_profile(self, box, ports, context, decode=None):
        roles = {
            "prefill": {"flags": {"port": ports["prefill"]}},
            "decode": {"flags": {"port": ports["decode"], **(decode or {})}},
            "router": {"flags": {"port": box.port, "context-length": context}},
        }
        box.profile(flags={"context-length": context}, roles=roles)

    def kill_console_while_decode_loads(self, box, ports, context, **decode):
        """Returns the gate at which decode waits."""
        loading = Gate(box.root / f"loading-{context}")
        loading.close()
        self.write_profile(box, ports, context, {"gate": str(loading.path), **decode})
        up = box.start("up", "llm", "--yes")
        wait_for(loading.holds)
        up.kill()
        up.wait()
        assert procs.port_holder(box.port) is None
        return loading

    def contexts_served(self, box, ports):
        wait_for(lambda: flags_served(box.port))
        return [flags_served(port)["context_length"] for port in (*ports.values(), box.port)]

    def test_the_keeper_starts_the_router_and_rolls_all_three_back(self, box, ports):
        self.kill_console_while_decode_loads(box, ports, 100).open()
        assert self.contexts_served(box, ports) == [100, 100, 100]
        wait_for(lambda: status_of(box, 1)["restart"]["stage"] == "done" and status_of(box, 3).get("ready_at"))

        self.kill_console_while_decode_loads(box, ports, 200, faults="crash").open()
        assert self.contexts_served(box, ports) == [100, 100, 100]
        wait_for(lambda: status_of(box, 4)["restart"]["stage"] == "done")
        states = {run["run"]: run["state"] for run in box.json("runs")["runs"]}
        assert [states[run] for run in sorted(states)] == ["stopped"] * 4 + ["failed"] + ["ready"] * 3
        keeper = status_of(box, 4)["keeper"][0]
        box.wait_until_empty(but=[keeper, *(status_of(box, run)["pid"] for run in (6, 7, 8))])

    def test_the_next_connection_says_that_a_lost_keeper_left_the_router_out(self, box, ports):
        loading = self.kill_console_while_decode_loads(box, ports, 100)
        wait_for(lambda: status_of(box, 1)["restart"]["stage"] == "guarding")
        kill(status_of(box, 1)["keeper"][0])
        loading.open()
        offer = "its keeper ended before it started the router; `servedeck up llm` starts all again"
        wait_for(lambda: offer in [server["note"] for server in box.servers()])
        box.up()
        assert self.contexts_served(box, ports) == [100, 100, 100]
