"""Turns a launch's references to secrets into their values, which never leave the node."""

from __future__ import annotations

import os
from typing import Any

from servedeck.backends.agent.common import Json
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store import run_secrets
from servedeck.backends.agent.store.records import Records
from servedeck.backends.agent.store.run_secrets import Secrets
from servedeck.backends.protocol import masking, variables
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.masking import MASK


class Resolver:
    """A launch's command line and environment. With `relaunch`, they are those that an earlier run had."""

    def __init__(self, records: Records, launch: Json) -> None:
        self.records = records
        self.launch = launch
        self.used: dict[str, str] = {}
        self.kept: dict[str, str] = {}
        """Variables that were hidden in an earlier run without being known as secrets."""
        self.problems: list[str] = []
        self._sources: list[int] | None = None
        self.cwd = os.path.expanduser(launch.get("cwd") or "~")
        self.own_env = {name: self.values(value)[0] for name, value in launch["env"].items()}
        self.env = {**self._inherited(), **self.own_env}
        self.argv = [value for word in launch["argv"] for value in self.values(word)]
        self.commands = {name: self._command(name) for name in run_secrets.COMMANDS}

    def _inherited(self) -> dict[str, str]:
        run = self.launch.get("relaunch")
        recorded = (self.records.launch(run) or {}).get("env") if run else None
        if not run or recorded is None:
            return dict(os.environ)
        login = {name: value for name, value in os.environ.items() if variables.LOGIN_VARIABLES.fullmatch(name)}
        hidden = run_secrets.hidden_variables(self.records, run)
        env = {name: hidden.get(name, value) for name, value in recorded.items()}
        return {**login, **{name: value for name, value in env.items() if value != MASK}}

    def _closeness(self, run: int) -> int | None:
        """Lowest for the runs whose secrets are most surely this launch's; None for another server's."""
        wanted, record = self.launch.get("secrets_of") or {}, self.records.launch(run) or {}
        name, on_port = wanted.get("name"), self.records.port(run) == wanted.get("port")
        if name and name in (self.records.read(run, "notes") or {}).get("imported_as", []):
            return 0
        if name and record.get("name") == name:
            return 0 if record.get("role", "") == wanted["role"] else 1
        if on_port and not record.get("name"):
            return 2
        return 3 if on_port else None

    def _source_runs(self) -> list[int]:
        if self._sources is None:
            ranked = []
            for run in self.records.numbers():
                closeness = self._closeness(run)
                if closeness is not None:
                    ranked.append((closeness, self._never_worked(run), -run))
            self._sources = [*self.launch.get("secrets_from", []), *(-run for *_, run in sorted(ranked))]
        return self._sources

    def _never_worked(self, run: int) -> bool:
        """What was typed for a launch that failed must not replace the value that worked."""
        was_found = (self.records.launch(run) or {}).get("found")
        return not (was_found or (self.records.read(run, "status") or {}).get("ready_at"))

    def _held_by(self, run: int, name: str) -> list[str]:
        secrets = run_secrets.load(self.records, run)
        found = [value for key, value in secrets.values.items() if key.partition("#")[0] == name]
        variable = name[4:]
        if not found and name.startswith("env.") and variable in secrets.digests:
            value = run_secrets.hidden_variables(self.records, run).get(variable)
            if value is not None:
                self.kept[variable] = value
                return [value]
        return found

    def _earlier(self, name: str) -> list[str]:
        return next(filter(None, (self._held_by(run, name) for run in self._source_runs())), [""])

    def values(self, item: Any) -> list[str]:
        if isinstance(item, str):
            return [os.path.expanduser(item) if item.startswith("~/") else item]
        name = masking.full_flag(item["name"])
        as_before = self._held_by(self.launch["relaunch"], name) if self.launch.get("relaunch") else []
        if as_before:
            found, missing = as_before, "it is empty"
        elif "env" in item:
            found, missing = [os.environ.get(item["env"], "")], f"${item['env']} is not set on the node"
        elif "file" in item:
            path = os.path.expanduser(item["file"])
            is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
            found = [procs.read(path).strip()]
            missing = f"{item['file']} is empty" if is_readable else f"{item['file']} cannot be read"
        elif "value" in item:
            found, missing = [item["value"]], "it is empty"
        else:
            found, missing = self._earlier(name), "no earlier run of yours on this node holds it"
        if not found[0]:
            self.problems.append(f"The secret {name} has no value: {missing}.")
        if any("\0" in value for value in found):
            self.problems.append(f"The secret {name} holds a NUL character, which no program can be given.")
            found = [""]
        if not (name.startswith("env.") and name[4:] in self.kept):
            self.used.update({name if i == 0 else f"{name}#{i + 1}": value for i, value in enumerate(found)})
        return [item.get("prefix", "") + value for value in found]

    def _command(self, name: str) -> list[str]:
        words: list[str] = self.launch.get(name) or []
        if any(MASK in word for word in words):
            try:
                return whole_command(self.records, self._source_runs(), name, words)
            except AgentError as error:
                self.problems.append(str(error))
        return words

    def secrets_changed_since(self, run: int | None) -> list[str]:
        """The names of those that an earlier run had with another value."""
        if run is None:
            return []
        earlier = run_secrets.load(self.records, run)
        digests = {name: masking.digest(value) for name, value in earlier.values.items()}
        digests.update({f"env.{name}": digest for name, digest in earlier.digests.items()})
        own = {**self.used, **{f"env.{name}": value for name, value in self.kept.items()}}
        changed = [name for name, value in own.items() if name in digests and digests[name] != masking.digest(value)]
        return list(dict.fromkeys(name.partition("#")[0] for name in changed))

    def masked_argv(self) -> list[str]:
        hidden = set(self.used.values()) - {""}
        return masking.split_argv([MASK if word in hidden else word for word in self.argv])[0]

    def recorded_env(self) -> dict[str, str]:
        referenced = [name for name, value in self.launch["env"].items() if not isinstance(value, str)]
        return {**variables.shown(self.env, self.own_env), **dict.fromkeys(referenced, MASK)}

    def secrets(self) -> Secrets:
        named = dict(self.used)
        for name, words in self.commands.items():
            named.update(run_secrets.command_secrets(name, words))
        secrets = run_secrets.collect(named, self.argv, self.env, self.recorded_env())
        secrets.kept.update(self.kept)
        return secrets


def whole_command(records: Records, runs: list[int], name: str, words: list[str]) -> list[str]:
    """A stop_command or log_command whose secrets were masked, as one of these runs had it."""
    if not any(MASK in word for word in words):
        return words
    for run in runs:
        whole = run_secrets.load(records, run).values.get(name, "").split("\0")
        if masking.mask_command(whole) == words:
            return whole
    raise AgentError(f"{name} holds a secret that no run of yours on this node has. Write it out in the profile.")
