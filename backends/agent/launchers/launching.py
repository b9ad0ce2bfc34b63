"""Looks at a launch before it happens, and hands a confirmed change to a keeper."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import socket
import subprocess
import sys
import time

from servedeck.backends.agent import boot
from servedeck.backends.agent.background import run_command
from servedeck.backends.agent.calls import Call
from servedeck.backends.agent.common import PAUSED, Json
from servedeck.backends.agent.installs import facts
from servedeck.backends.agent.launchers import snapshots
from servedeck.backends.agent.launchers.resolving import Resolver, whole_command
from servedeck.backends.agent.logs.growth import free_bytes
from servedeck.backends.agent.processes import discovery, ownership, procs
from servedeck.backends.agent.servers.tracker import Servers
from servedeck.backends.agent.store import activity, locks, run_secrets
from servedeck.backends.agent.store.records import Records, read_json
from servedeck.backends.protocol import masking
from servedeck.backends.protocol.errors import AgentError

CATALOG_S, CONFIG_BYTES = 180, 1 << 20
LONGEST_WORD_BYTES = 128 << 10
"""Linux starts no program with a longer argument or variable."""


def _space(records: Records) -> Json:
    existing = os.path.abspath(records.root)
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    writable = os.path.isdir(existing) and os.access(existing, os.W_OK)
    free = {"shm_free": free_bytes("/dev/shm"), "disk_free": free_bytes(existing)}
    return {**free, "state_writable": writable, "state_dir": records.root}


def port_holder(port: int) -> Json | None:
    holder = procs.port_holder(port)
    process = procs.process(holder) if holder else None
    return None if holder is None else ownership.describe(process) if process else {"pid": None}


def survey(records: Records, pythons: list[str], engines: dict[str, list[str]]) -> Json:
    """What `doctor` reports. Each engine comes as its package and its program."""
    env = dict(os.environ)

    def installed(package: str, name: str) -> str | None:
        program = facts.find_program(name, env, "")
        for python in [*pythons, program and facts.find_python(program, env, "")] if package else []:
            code = facts.code(None, python, package, env, "")
            if code and code["installed"]:
                return f"{code['versions'].get(package, 'a checkout')} in {python}"
        return None if package else program

    return {
        **_space(records),
        "engines": {name: installed(*entry) for name, entry in engines.items()},
        "py_spy": facts.find_py_spy(pythons),
        "kills_at_logout": "\nKillUserProcesses=yes" in procs.read("/etc/systemd/logind.conf"),
    }


def own_address() -> str:
    """The node's first address that is not loopback, read without sending a packet."""
    rows = procs.read("/proc/net/fib_trie").splitlines()
    local = [above.split()[-1] for above, row in zip(rows, rows[1:]) if "host LOCAL" in row and "--" in above]
    return next((address for address in local if not address.startswith(("127.", "172.17."))), socket.gethostname())


def _why_it_cannot_start(resolved: Resolver) -> list[str]:
    env, cwd = resolved.env, resolved.cwd
    problems = [facts.why_not_runnable(resolved.argv, env, cwd)]
    for name, words in resolved.commands.items():
        if words and not facts.find_program(words[0], env, cwd):
            problems.append(f"The program of {name}, {words[0]}, was not found or is not executable.")
        elif words and os.path.isabs(words[0]):
            problems.append(facts.why_not_runnable(words[:1], env, cwd))
    if any(len(word.encode(errors="replace")) >= LONGEST_WORD_BYTES for word in [*resolved.argv, *env.values()]):
        problems.append("A flag or a variable is longer than the 128 KiB that Linux can pass. Put it in a file.")
    return list(filter(None, problems))


def _has_key(resolved: Resolver, engine: Json) -> bool:
    return discovery.FIRST_KEY in discovery.keys_in(resolved.argv, resolved.env, resolved.cwd, engine)


def inspect(records: Records, engines: Json, launch: Json) -> Json:
    resolved = Resolver(records, launch)
    env, cwd = resolved.env, resolved.cwd
    program = facts.find_program(resolved.argv[0], env, cwd)
    python = facts.find_python(program, env, cwd) if program else None
    if launch["python"] or not python:
        wanted = launch["python"] or launch["earlier_python"]
        python = facts.find_program(wanted, env, cwd) if wanted else None
    return {
        "program": program,
        "python": python,
        "cwd_exists": os.path.isdir(cwd),
        "secret_problems": resolved.problems,
        "changed_secrets": resolved.secrets_changed_since(launch.get("replaced_run")),
        "has_key": _has_key(resolved, engines[launch["engine"]]),
        "start_problems": _why_it_cannot_start(resolved),
        "env": resolved.recorded_env(),
        "port_holder": port_holder(launch["port"]),
        "models": {role: facts.model(name, env, cwd) for role, name in launch["models"].items()},
        **_space(records),
    }


def read_config(path: str, cwd: str) -> Json:
    """An engine's own file of flags, with its secrets masked."""
    try:
        with open(os.path.join(os.path.expanduser(cwd or "~"), os.path.expanduser(path)), "rb") as file:
            return {"text": masking.mask_text(file.read(CONFIG_BYTES).decode("utf-8-sig", "replace"))}
    except OSError as error:
        return {"error": error.strerror}


def catalog_output(records: Records, request: Json) -> Json:
    """What an engine prints about its flags, cached until the install changes."""
    resolved = Resolver(records, request)
    program, env, cwd = resolved.argv[0], {**resolved.env, **request["catalog_env"]}, resolved.cwd
    code = facts.code(program, program, request["package"], env, cwd)
    if code is None or code.get("installed") is False:
        return {"code": code, "output": None}
    key = hashlib.sha256(json.dumps([resolved.argv, code], sort_keys=True).encode()).hexdigest()[:24]
    path = records.path("cache", f"catalog-{key}.json")
    cached = read_json(path)
    if cached:
        return cached
    status, output = run_command(resolved.argv, CATALOG_S, env, cwd)
    if status != 0:
        reason = (output.strip().splitlines() or ["no output"])[-1][:300]
        raise AgentError(masking.mask_text(reason, resolved.used.values()))
    with contextlib.suppress(OSError):
        records.save(path, {"code": code, "output": output})
    return {"code": code, "output": output}


def _stop_target(servers: Servers, wanted: Json) -> Json:
    server = servers.current.get(wanted["server"])
    if server is None or (server["alive"] and not wanted["alive"]):
        raise AgentError("The server changed after the plan was made. Look again, then repeat.", "refused")
    command = wanted["stop_command"] or server["record"].get("stop_command") or []
    if server["alive"]:
        command = whole_command(servers.records, servers.records.numbers(), "stop_command", command)
    if server["alive"] and server["supervisor"] and not command:
        raise AgentError(f"The server belongs to {server['supervisor']}; its profile needs a stop_command.", "refused")
    strangers = {member["owner"] for member in server["members"]} - {procs.owner(os.getpid()), None}
    if strangers and os.geteuid() and not command:
        raise AgentError(f"The server's processes belong to {', '.join(sorted(strangers))}.", "refused")
    if server["run"] and (wanted["may_return"] or server["record"].get("found")):
        with contextlib.suppress(OSError):
            run_secrets.keep_for_relaunch(servers.records, server["run"])
    if server["run"] and wanted["may_return"]:
        with contextlib.suppress(OSError):
            snapshots.take(servers.records, server)
    servers.save_log(server)
    return {
        **wanted,
        "stop_command": command if server["alive"] else [],
        "run": server["run"],
        "port": server["port"],
        "status": server["status"],
        "access": servers.access(server),
    }


def _check_unchanged(servers: Servers, request: Json) -> None:
    """Refuse where somebody else has started a server since the plan was made."""
    launch, planned = request["launch"]["record"], {target["server"] for target in request["stop"]}
    for server in servers.current.values():
        record = server["record"]
        same_profile = launch["name"] and (record.get("name"), record.get("role")) == (launch["name"], launch["role"])
        same = same_profile or server["port"] == launch["port"]
        if same and server["alive"] and server["id"] not in planned:
            raise AgentError(f"{record.get('user')} started run {server['run']} after the plan was made.", "refused")


def _prepare_run(servers: Servers, request: Json, user: str) -> Json:
    launch, records = request["launch"], servers.records
    resolved = Resolver(records, launch)
    if resolved.problems:
        raise AgentError(" ".join(resolved.problems))
    record = {
        **launch["record"],
        "argv": resolved.masked_argv(),
        "env": resolved.recorded_env(),
        "cwd": resolved.cwd,
        "user": user,
        "started": time.time(),
    }
    snapshot = records.read(launch["relaunch"], "snapshot") if launch["relaunch"] else None
    engines_own_command = (snapshot or {}).get("command") or {}
    if engines_own_command:
        record["without_wrapper"] = True
    me = procs.process(os.getpid())
    assert me
    # Until the keeper takes over, the agent stands in for it, so that nobody takes the run for abandoned.
    status = {
        "port": record["port"],
        "boot": procs.boot_id(),
        "token": os.urandom(8).hex(),
        "keeper": [me.pid, me.start],
    }
    try:
        with records.numbering():
            run = records.create(record, {"status": status, **resolved.secrets().parts()})
    except OSError as error:
        raise AgentError(
            f"Cannot write a run record in {records.root}: {error.strerror}. Nothing was stopped."
        ) from None
    return {
        **launch,
        "run": run,
        "engine": record["engine"],
        "supervised": bool(record.get("stop_command")),
        "status": status,
        "argv": resolved.argv,
        "env": resolved.env,
        "cwd": resolved.cwd,
        **engines_own_command,
        "snapshot": snapshot,
        "log_command": resolved.commands["log_command"],
    }


def hand_over(
    servers: Servers, sources: boot.Bundle, settings: Json, request: Json
) -> tuple[subprocess.Popen[bytes], int | None]:
    """Stop some servers and start at most one. Once the keeper has the job, it no longer needs this agent."""
    user = settings["user"]
    held = locks.acquire(request["locks"], f"{user} ({request['summary']})")
    try:
        with servers.lock:
            servers.refresh()
            targets = [_stop_target(servers, wanted) for wanted in request["stop"]]
            if request["launch"]:
                _check_unchanged(servers, request)
            launch = _prepare_run(servers, request, user) if request["launch"] else None
        job = {**settings, "locks": held, "stop": targets, "launch": launch, "pause": request["pause"]}
        keeper = subprocess.Popen(
            [sys.executable, *boot.PYTHON_ARGUMENTS],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            pass_fds=held,
            start_new_session=True,
        )
        assert keeper.stdin
        keeper.stdin.write(sources.pack(boot.KEEPER_MODULE) + json.dumps(job).encode() + b"\n")
        keeper.stdin.flush()
    finally:
        locks.release(held)
    activity.log(servers.records, user, request["summary"])
    return keeper, launch["run"] if launch else None


def follow(call: Call[Json], keeper: subprocess.Popen[bytes], run: int | None) -> Json:
    """Pass a keeper's steps on. Cancelling the call ends its pause, and nothing else."""
    assert keeper.stdin and keeper.stdout
    keeper.wait()
    last = b""
    with keeper.stdin, keeper.stdout:
        for last in keeper.stdout:
            message = json.loads(last) if last.startswith(b"{") else {}
            if "step" in message:
                call.progress({**message, "run": run})
                if message["step"] == PAUSED:
                    call.cancelled.wait()
                    keeper.stdin.close()
            elif message:
                return {"run": run, "error": message.get("error")}
    raise AgentError(f"The keeper ended unexpectedly. {last.decode(errors='replace').strip()}")
