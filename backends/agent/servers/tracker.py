"""The node's servers, each second: the runs that are recorded, joined with the processes that are there."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time

from servedeck.backends.agent.background import in_background
from servedeck.backends.agent.common import Json
from servedeck.backends.agent.gpus.nvml import Gpus
from servedeck.backends.agent.installs import facts
from servedeck.backends.agent.logs import adopted as found_logs
from servedeck.backends.agent.logs import growth as log_growth
from servedeck.backends.agent.processes import discovery, ownership, procs
from servedeck.backends.agent.server_api import client as api
from servedeck.backends.agent.server_api.readiness import Reach
from servedeck.backends.agent.store import run_secrets
from servedeck.backends.agent.store.listing import Listing
from servedeck.backends.agent.store.records import Records
from servedeck.backends.agent.store.run_secrets import Secrets
from servedeck.backends.protocol import masking, variables
from servedeck.backends.protocol.errors import AgentError

COMPILERS = {"nvcc", "ptxas", "cicc", "cc1plus", "ninja", "cc1", "ld"}


def _size(path: str | None) -> int:
    try:
        return os.path.getsize(path or "")
    except OSError:
        return 0


class Servers:
    def __init__(self, engines: Json, records: Records, gpus: Gpus, readonly: bool) -> None:
        self.engines = engines
        self.records = records
        self.gpus = gpus
        self.readonly = readonly
        self.finder = discovery.Finder(engines)
        self.listing = Listing(records, readonly)
        self.current: dict[str, Json] = {}
        self.lock = threading.RLock()
        self._unrecorded: dict[str, tuple[Json, Json, Secrets]] = {}
        self._changes: dict[int, Json] = {}
        self._members: dict[str, dict[int, procs.Process]] = {}
        self._workers: dict[str, dict[str, str]] = {}
        self._titles: dict[tuple[int, str], Json] = {}
        self._work: dict[str, tuple[float, int, int, int]] = {}
        self._growth: dict[str, log_growth.Growth] = {}
        self._copies: dict[str, found_logs.LiveCopy] = {}
        self._endpoints: dict[str, api.Endpoint] = {}
        self._public: dict[str, tuple[object, Json]] = {}

    def refresh(self) -> dict[str, Json]:
        with self.lock:
            found = self.finder.scan()
            runs = self._runs()
            settled = not self.finder.changed and set(runs) <= set(self._members)
            table = None if settled else procs.table()
            if not settled:  # a new process may share a port
                self._endpoints = {}
            servers = {key: self._describe(key, record, status, table) for key, (record, status) in runs.items()}
            owned = {pid for key in servers for pid in self._members[key]}
            # The keeper of a supervised launch is looking for its process, and knows it by the port.
            awaited = {
                s["port"]
                for s in servers.values()
                if s["alive"] and s["record"].get("stop_command") and not self.records.read(s["run"], "process")
            }
            for pid, engine in found.items():
                if pid not in owned and discovery.port_of(pid, self.engines[engine]) not in awaited:
                    servers.update(self._adopt(pid, engine))
            for known in (self._members, self._workers, self._work, self._growth, self._copies, self._public):
                for key in set(known) - set(servers):
                    del known[key]
            self.current = servers
            return servers

    def get(self, key: str) -> Json:
        server = self.current.get(key) or self.refresh().get(key)
        if server is None:
            raise AgentError("That server is no longer there.")
        return server

    def secrets(self, server: Json) -> Secrets:
        stored = self._unrecorded.get(server["id"])
        return stored[2] if stored else run_secrets.load(self.records, server["run"])

    def reach(self, server: Json) -> Reach:
        pid, members = server["status"].get("pid") or 0, [member["pid"] for member in server["members"]]
        has_workers = bool(self._workers.get(server["id"]))
        endpoint = self._endpoints.get(server["id"])
        if not (endpoint and endpoint.is_still_proved() and server["status"].get("ready_at")):
            endpoint = api.own_endpoint(pid, members, server["port"], self.access(server))
        if endpoint is None:
            was_unproved = server["kept"] and server["status"].get("unproved")
            unproved = api.why_unproved(pid, members, server["port"]) or was_unproved or None
            return Reach(None, unproved, has_workers)
        self._endpoints[server["id"]] = endpoint
        return Reach(endpoint, None, has_workers)

    def access(self, server: Json) -> Json:
        engine = self.engines[server["record"]["engine"]]
        return discovery.access(server["status"].get("pid") or 0, engine, self.secrets(server).values)

    def update(self, server: Json, **fields: object) -> None:
        """Add to the status of a run that has no keeper; in memory where it cannot be written."""
        with self.lock:
            run = server["run"]
            if run is None:
                self._unrecorded[server["id"]][1].update(fields)
                return
            self._changes.setdefault(run, {}).update(fields)
            if not self.readonly and not self.records.is_skipped(run, "status"):
                stored = self.records.read(run, "status") or {}
                # The next agent asks the server again, so it must not find this one's failed attempt.
                self.records.try_write(run, "status", {**stored, **self._changes[run], "unanswered": None})

    def _runs(self) -> dict[str, tuple[Json, Json]]:
        runs = {key: (record, status) for key, (record, status, _) in self._unrecorded.items()}
        for run in self.listing.shown():
            record = self.records.launch(run)
            if record:
                runs[f"run-{run}"] = (
                    record,
                    {**(self.records.read(run, "status") or {}), **self._changes.get(run, {})},
                )
        return runs

    def _public_parts(self, key: str, record: Json, alive: bool) -> Json:
        """What may leave the node of a run's record. It is worked out again only when that changes."""
        run = record.get("run")
        process = self.records.read(run, "process") if run else None
        sources = (record, process, alive, run and self.records.read(run, "variables"))
        if key not in self._public or self._public[key][0] != sources:
            secrets = self.secrets({"id": key, "run": run})
            actual = run_secrets.public_process(process or record, record)
            parts = {
                "record": run_secrets.public_record(record, secrets, alive),
                "argv": actual["argv"],
                "env": actual["env"],
                "has_key": discovery.FIRST_KEY in secrets.values or "api-key" in secrets.values,
                "withheld": bool(run and run_secrets.is_withheld(self.records, run)),
            }
            self._public[key] = (sources, parts)
        return self._public[key][1]

    def _describe(self, key: str, record: Json, status: Json, table: dict[int, procs.Process] | None) -> Json:
        run = record.get("run")
        previous = self._members.get(key, {})
        if table is None:
            current = (procs.process(pid) for pid in previous)
            members = {p.pid: p for p in current if p and p.start == previous[p.pid].start}
        else:
            remembered = [*status.get("members", []), *ownership.identities(previous)]
            members = ownership.members({**status, "members": remembered}, table)
        self._members[key] = members
        same_boot = status.get("boot") == procs.boot_id()
        kept = same_boot and procs.is_running(*status.get("keeper", (None, None)))
        running = same_boot and procs.is_running(status.get("pid"), status.get("start"))
        stop = (self.records.read(run, "stop") if run else None) or {}
        alive = running or (kept and not status.get("ended"))
        server = {
            **self._public_parts(key, record, alive),
            "id": key,
            "run": run,
            "status": {**status, "members": ownership.identities(members)},
            "status_skipped": bool(run and self.records.is_skipped(run, "status")),
            "port": status.get("port", record["port"]),
            "alive": alive,
            "kept": kept,
            "suspended": any(p.state == "T" for p in members.values() if p.pid == status.get("pid")),
            "rebooted": not same_boot and not status.get("ended"),
            "supervisor": record.get("supervisor"),
            "stop": {**stop, "active": same_boot and procs.is_running(*stop["keeper"])} if stop else None,
            "members": [self._titled(p) for _, p in sorted(members.items()) if p.alive],
            "lost_worker": self._lost_worker(key, record, status, members) if running else None,
            "work": self._activity(key, members) if running and not status.get("ready_at") else None,
        }
        if not kept:
            self._keep_books(server, status)
        server["log"] = self._log(server)
        awaited = running and not kept and not status.get("ready_at")
        listeners = procs.listeners(status["pid"]) if awaited else []
        server["listening"] = any(listener.port == server["port"] for listener in listeners)
        server["log_bytes"] = None if alive else _size(server["log"])
        server["log_growth"] = self._log_growth(server) if alive and server["log"] else None
        return server

    def _log_growth(self, server: Json) -> Json | None:
        growth = self._growth.setdefault(server["id"], log_growth.Growth(server["log"]))
        if not (server["kept"] or server["record"].get("found") or self.readonly):
            growth.make_room()
        return growth.warning()

    def _titled(self, process: procs.Process) -> Json:
        key = (process.pid, process.name)
        if key not in self._titles:
            if len(self._titles) > 2000:
                self._titles.clear()
            self._titles[key] = ownership.describe(process)
        return self._titles[key]

    def _log(self, server: Json) -> str | None:
        if server["withheld"]:
            return None
        own = self.records.log_path(server["run"]) if server["run"] else None
        if not server["record"].get("found"):
            return own
        status = server["status"]
        copied = not server["alive"] and (status.get("log_lost") or os.path.exists(own or ""))
        return own if own and copied and not status.get("log_in_place") else server["record"].get("log")

    def _keep_books(self, server: Json, status: Json) -> None:
        """What a keeper would do, for a server that was started by hand or has lost its keeper."""
        if server["alive"]:
            self._follow_log(server)
            if server["status"]["members"] != status.get("members"):
                self.update(server, members=server["status"]["members"])
        elif not status.get("ended"):
            ending = self._finish_log(server) if server["record"].get("found") else {}
            self.update(server, ended=time.time(), rebooted=server["rebooted"], **ending)
            server["status"].update(ending)
        elif not server["members"] and server["run"] and not self.readonly:
            stored = self.records.read(server["run"], "status") or {}
            if stored.get("ended") or server["status_skipped"]:
                self.records.deactivate(server["run"])
            else:  # the disk was full
                self.update(server)

    def _may_copy_log(self, server: Json) -> bool:
        return bool(server["record"].get("log") and server["run"] and not self.readonly and not server["withheld"])

    def _follow_log(self, server: Json) -> None:
        if server["id"] not in self._copies and self._may_copy_log(server):
            with contextlib.suppress(OSError):
                copy = found_logs.LiveCopy(self.records, server, self.engines[server["record"]["engine"]])
                self._copies[server["id"]] = copy
                in_background(copy.follow)

    def _finish_log(self, server: Json) -> Json:
        engine = self.engines[server["record"]["engine"]]
        if server["id"] in self._copies:
            self._copies[server["id"]].step()
            return {"log_lost": False}
        if self._may_copy_log(server):
            return {"log_lost": not found_logs.copy_after_end(self.records, server, engine)}
        intact = found_logs.is_intact(server, engine)
        return {"log_lost": not intact, "log_in_place": intact and self.readonly}

    def has_copy(self, server: Json) -> bool:
        return server["id"] in self._copies

    def save_log(self, server: Json) -> None:
        copy = self._copies.get(server["id"])
        if copy:
            copy.step()
            copy.save()

    def _lost_worker(self, key: str, record: Json, status: Json, members: dict[int, procs.Process]) -> Json | None:
        known = {**status.get("workers", {}), **self._workers.get(key, {})}
        self._workers[key] = ownership.workers(known, members, self.engines.get(record["engine"], {}).get("worker"))
        for pid, title in ((int(pid), title) for pid, title in self._workers[key].items()):
            if pid not in members or not members[pid].alive:
                return {
                    "title": title,
                    "pid": pid,
                    "signal": members[pid].wait_status & 0x7F if pid in members else None,
                }
        return None

    def _activity(self, key: str, members: dict[int, procs.Process]) -> Json | None:
        """Whether a quiet launch is still working."""
        now, ticks = time.monotonic(), sum(process.cpu_ticks for process in members.values())
        counts = (re.search(r"read_bytes: (\d+)", procs.read(f"/proc/{pid}/io")) for pid in members)
        read_bytes = sum(int(count[1]) for count in counts if count)
        held = sum(
            mib or 0 for gpu in self.gpus.readings() for pid, mib in gpu.get("processes") or [] if pid in members
        )
        then, old_ticks, old_bytes, old_held = self._work.setdefault(key, (now, ticks, read_bytes, held))
        if now - then < 1.9:
            return self.current.get(key, {}).get("work")
        self._work[key] = (now, ticks, read_bytes, held)
        return {
            "gpu_mib": held - old_held,
            "cpu_pct": max(0, round((ticks - old_ticks) / procs.TICKS / (now - then) * 100)),
            "read_mb_s": max(0, round((read_bytes - old_bytes) / (now - then) / 1e6)),
            "compilers": sorted({process.name for process in members.values()} & COMPILERS),
        }

    def _adopt(self, pid: int, engine_name: str) -> dict[str, Json]:
        process, engine, env = procs.process(pid), self.engines[engine_name], procs.environ(pid)
        argv, log = procs.argv(pid), discovery.log_of(pid)
        if not process or not process.alive or not argv or self._is_being_launched(env):
            return {}
        shown = variables.shown(env or {})
        record = {
            "engine": engine_name,
            "found": True,
            "port": discovery.port_of(pid, engine),
            "argv": masking.split_argv(argv)[0],
            "program": facts.find_program(argv[0], env or {}, procs.link(f"/proc/{pid}/cwd")),
            "cwd": procs.link(f"/proc/{pid}/cwd") or None,
            "env": env and shown,
            "user": procs.owner(pid),
            "started": procs.started_at(process.start),
            "log": log,
            "supervisor": discovery.supervisor_of(pid),
        }
        status = {"pid": pid, "start": process.start, "boot": procs.boot_id(), "launched": record["started"]}
        status["log_mark"] = found_logs.mark(log)
        secrets = run_secrets.collect(discovery.keys_of(pid, engine), argv, env or {}, shown)
        run = None if self.readonly else self._record(record, status, secrets)
        key = f"run-{run}" if run else f"pid-{pid}"
        if run is None:
            self._unrecorded[key] = (record, status, secrets)
        return {key: self._describe(key, {**record, "run": run}, status, procs.table())}

    def _is_being_launched(self, env: dict[str, str] | None) -> bool:
        """Whether a process belongs to a run whose keeper has not written its id down yet."""
        token = (env or {}).get(ownership.RUN_VARIABLE)
        statuses = (self.records.read(run, "status") or {} for run in self.records.active())
        return bool(token) and any(s.get("token") == token and not s.get("ended") for s in statuses)

    def _record(self, record: Json, status: Json, secrets: Secrets) -> int | None:
        try:
            with self.records.numbering():
                for run in self.records.active():  # another console may have found it first
                    other = self.records.read(run, "status") or {}
                    if all(other.get(key) == status[key] for key in ("pid", "start", "boot")):
                        return run if self.records.launch(run) else None
                return self.records.create(record, {"status": status, **secrets.parts()})
        except OSError:
            return None

    def facts(self, server: Json) -> Json | None:
        """A run's code, model and hardware, read from its process the first time that they are asked for."""
        stored = self.records.read(server["run"], "facts") if server["run"] else None
        if stored or not server["alive"] or not server["status"].get("pid"):
            return stored
        engine = self.engines[server["record"]["engine"]]
        found = facts.of_process(server["status"]["pid"], engine, self.gpus.readings(), self.gpus.driver)
        if not self.readonly:
            self.records.try_write(server["run"], "facts", found)
        return found

    def complete_record(self, server: Json) -> None:
        self.update(server, log_mark=found_logs.mark(server["record"].get("log")))
        in_background(self.facts, server)
        self.save_log(server)
