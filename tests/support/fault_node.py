"""A node on which restarts meet faults, and what must be true of it after each."""

import http.client
import itertools
import json
import socket
import sys
from pathlib import Path

from servedeck.backends.agent.processes import procs
from tests.support.box import free_port
from tests.support.waiting import wait_for

DISK_MB = 60
RELAY = Path(__file__).with_name("relay.py")
SCRIPTED_FAULTS = {"good": None, "crash": "crash", "hang-then-crash": "crash", "fail-and-stay": "fail-and-stay"}


def flags_served(port):
    """The flags of the server that answers a request for a token on this port, or None."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("POST", "/v1/completions", "{}")
        json.load(connection.getresponse())["choices"]
        connection.request("GET", "/server_info")
        return json.load(connection.getresponse())
    except (OSError, ValueError, http.client.HTTPException):
        return None
    finally:
        connection.close()


class Gate:
    """A file that a scripted process waits for. It begins open."""

    def __init__(self, path):
        self.path = path
        self._arrivals_before = 0
        self.open()

    def open(self):
        self.path.touch()

    def close(self):
        self._arrivals_before = len(self.arrivals())
        self.path.unlink()

    def arrivals(self):
        return [int(pid) for pid in procs.read(f"{self.path}.reached").split()]

    def holds(self):
        """Whether a process has come since it was closed, and waits there now."""
        waiting = map(procs.process, self.arrivals()[self._arrivals_before :])
        return not self.path.exists() and any(process and process.alive for process in waiting)


class Setup:
    """One set of flags with gates of its own, which also tell its server from any other."""

    def __init__(self, folder, outcome):
        folder.mkdir(parents=True)
        self.is_good = outcome == "good"
        self.loading = Gate(folder / "loading")
        self.draining = Gate(folder / "draining")
        self.worker_exit = Gate(folder / "worker-exit")
        self.flags = {
            "gate": str(self.loading.path),
            "exit-gate": str(self.draining.path),
            "worker-gate": str(self.worker_exit.path),
        }
        if not self.is_good:
            self.flags["faults"] = SCRIPTED_FAULTS[outcome]


class Command:
    """A servedeck command that runs in the background, with its output in a file."""

    def __init__(self, box, name, words, user):
        self._output = box.write(f"output/{name}", "")
        with self._output.open("a") as file:
            self.process = box.start(*words, env={"SERVEDECK_USER": user}, stdout=file, stderr=file)
        self.pid = self.process.pid

    def said(self):
        return " ".join(self._output.read_text().split())

    def has_ended(self):
        return self.process.poll() is not None

    def wait(self):
        wait_for(self.has_ended, 90, self.said)
        assert "hit a bug" not in self.said()
        return self.process.returncode


class FaultNode:
    """Has a working server, and two bystanders that any signal would end: an engine, and one with a worker's name."""

    def __init__(self, box, small_disk=False):
        self.box = box
        self.setups = {}
        self.commands = []
        self.link_down = box.root / "link-down"
        self.dead_link = []
        """The relay and the agent behind it, which may stay for as long as the link is dead."""
        self._numbers = itertools.count(1)
        self._checked_runs = 0
        self.state_dir = box.root / "state"
        if small_disk:
            holder, folder = box.small_disk(DISK_MB)
            self.state_dir = Path(f"/proc/{holder.pid}/root{folder}")
        self.records = self.state_dir / "machines" / socket.gethostname()
        self.connect(through_relay=False)
        self.bystander_port = free_port()
        box.by_hand(port=self.bystander_port)
        box.spawn(["sglang::scheduler_TP0", "7200"], executable="sleep")
        self.bystanders = list(box.children)
        self.start_afresh()

    def start_afresh(self):
        self.box.profile(flags=self.new_setup("good").flags)
        self.box.up()

    def connect(self, through_relay):
        node = {"state_dir": str(self.state_dir)}
        if through_relay:
            node["command"] = [sys.executable, "-S", str(RELAY), str(self.link_down)]
        self.box.configure(nodes={"local": node})

    def new_setup(self, outcome):
        setup = Setup(self.box.root / "gates" / str(next(self._numbers)), outcome)
        self.setups[setup.flags["gate"]] = setup
        return setup

    def command(self, *words, user="ops"):
        self.commands.append(Command(self.box, next(self._numbers), words, user))
        return self.commands[-1]

    def serving(self):
        """The set-up that answers on the port."""
        flags = flags_served(self.box.port)
        return self.setups[flags["gate"]] if flags else None

    def runs(self):
        return sorted(int(path.name) for path in self.records.glob("runs/[0-9]*"))

    def stored(self, run, part):
        return json.loads(procs.read(f"{self.records}/runs/{run}/{part}.json") or "{}")

    def strays(self):
        """All processes but the bystanders, the commands in progress, and the port's server with its keeper."""
        table = procs.table()
        server = table.get(procs.port_holder(self.box.port))
        roots = [process.pid for process in self.bystanders]
        roots += [command.pid for command in self.commands if not command.has_ended()]
        roots += [server.pid] if server else []
        expected = procs.descendants(roots, table)
        expected.update(self.dead_link)
        if server:
            expected.add(server.parent)
        return {pid: title for pid, title in self.box.processes().items() if pid not in expected}

    def describe(self):
        lines = [f"strays: {self.strays()}", *(command.said() for command in self.commands[-3:])]
        for run in self.runs()[-4:]:
            lines.append(f"run {run}: {self.stored(run, 'status')} {self.stored(run, 'stop')}")
        return "\n\n".join(lines)

    def wait_until_serving(self):
        """Returns the set-up that serves once all else has ended. It asks only the port and /proc."""
        return wait_for(lambda: not self.strays() and self.serving(), explain=self.describe, pause=0.3)

    def listed(self):
        """What the next connection says of the node, and of its servers on the port."""
        (node,) = self.box.json("status")["nodes"]
        return node, [server for server in node["servers"] if server["port"] == self.box.port]

    def check(self):
        self.wait_until_serving()
        assert [process.poll() for process in self.bystanders] == [None] * len(self.bystanders)
        assert flags_served(self.bystander_port)
        runs = self.runs()
        assert runs == list(range(1, json.loads((self.records / "last.json").read_text())["run"] + 1))
        wait_for(lambda: not self._unrecorded_launches(), explain=self.describe)
        recent = runs[max(0, self._checked_runs - 3) :]
        for run in recent:
            for path in self.records.glob(f"runs/{run}/*.json"):
                assert json.loads(procs.read(str(path)) or "{}") or not path.exists(), path
        wait_for(lambda: not self._untrue(recent), 30, lambda: f"{self._untrue(recent)}\n{self.describe()}")
        self._checked_runs = len(runs)

    def _unrecorded_launches(self):
        launched = {pid for setup in self.setups.values() for pid in setup.loading.arrivals()}
        return launched - {self.stored(run, "status").get("pid") for run in self.runs()}

    def _untrue(self, runs):
        told = {run["run"]: run["state"] for run in self.box.json("runs")["runs"]}
        return {run: told.get(run) for run in runs if told.get(run) not in self._true_states(run)}

    def _true_states(self, run):
        record = self.stored(run, "run")
        status = self.stored(run, "status")
        if procs.is_running(status.get("pid"), status.get("start")):
            return ["ready"]
        if not status.get("pid"):
            return ["failed"]
        if "--faults" not in record["argv"]:
            return ["stopped"]
        was_stopped_by_another = self.stored(run, "stop").get("user", record["user"]) != record["user"]
        return ["failed", "stopped"] if was_stopped_by_another else ["failed"]
