"""Turns a launch's references to secrets into their values, which never leave the node."""

from __future__ import annotations

import functools
import os
from dataclasses import replace

from servedeck.backends.agent.launchers.kinds.base import Launch
from servedeck.backends.agent.launchers.kinds.registry import launcher_for
from servedeck.backends.agent.monitoring.alert_command import alerting_of
from servedeck.backends.agent.processes import procs
from servedeck.backends.agent.store import run_secrets
from servedeck.backends.agent.store.parts import ExactCommand
from servedeck.backends.agent.store.records import Records
from servedeck.backends.agent.store.run_secrets import ENV, Secrets
from servedeck.backends.protocol import masking, variables
from servedeck.backends.protocol.engines import EngineTraits
from servedeck.backends.protocol.errors import AgentError
from servedeck.backends.protocol.masking import MASK
from servedeck.backends.protocol.operations.launching import Command
from servedeck.backends.protocol.words import Expansion, SecretReference, Variable, Word


def _masked_secret(word: str) -> str:
    """A secret option as a record shows it.

    One that does not look secret alone was masked whole, because of the option before it.
    """
    masked = masking.mask_options([word])[0]
    return MASK if masked == word else masked


class Resolver:
    """A launch's command line and environment. For a relaunch, they are those that the earlier run had."""

    def __init__(self, records: Records, command: Command) -> None:
        self.records = records
        self.command = command
        self.relaunch = command.secrets.relaunch
        self.used: dict[str, str] = {}
        self.kept: dict[str, str] = {}
        """Variables that were hidden in an earlier run without being known as secrets."""
        self.problems: list[str] = []
        self.stop_command = self._unmasked_command("stop_command", command.stop_command)
        self.log_command = self._unmasked_command("log_command", command.log_command)
        settings = command.launcher
        self.options = self._unmasked_options(settings.options) if settings else []
        settings = replace(settings, options=self.options) if settings else None
        self.launcher = launcher_for(records, settings, self.stop_command, self.log_command)
        self.site = self.launcher.site()
        self.cwd = self.site.folder(command.cwd)
        inherited = self.site.env if command.launcher else self._inherited()
        self.own_env = {name: self._variable(name, word, inherited) for name, word in command.env.items()}
        self.env = {**inherited, **self.own_env}
        self.argv = [value for word in command.argv for value in self._values(word)]

    def launch(self, engine: EngineTraits) -> Launch:
        """If the command names no folder, a container or a unit uses its own default."""
        cwd = self.cwd if self.command.cwd or not self.command.launcher else ""
        returning = self.records.status(self.relaunch).instance if self.relaunch else None
        words = [word for word in self.command.argv if isinstance(word, SecretReference) and not word.prefix]
        references = {word.name: word.env for word in words if word.env and word.env in self.site.env}
        secrets = [*self.secrets().values.values(), *self.kept.values()]
        return Launch(engine, ExactCommand(self.argv, self.env, cwd), self.own_env, secrets, returning, references)

    @property
    def helper_commands(self) -> dict[str, list[str]]:
        return {"stop_command": self.stop_command, "log_command": self.log_command}

    def _inherited(self) -> dict[str, str]:
        record = self.records.launch(self.relaunch) if self.relaunch else None
        if self.relaunch is None or record is None or record.env is None:
            return dict(os.environ)
        login = {name: value for name, value in os.environ.items() if variables.LOGIN_VARIABLES.fullmatch(name)}
        hidden = run_secrets.hidden_variables(self.records, self.relaunch)
        env = {name: hidden.get(name, value) for name, value in record.env.items()}
        return {**login, **{name: value for name, value in env.items() if value != MASK}}

    def _distance(self, run: int) -> int | None:
        """How closely an earlier run is related to this launch, where 0 is closest. None for another server's run."""
        wanted = self.command.secrets
        record = self.records.launch(run)
        name = record.name if record else ""
        if wanted.name and wanted.name in self.records.notes(run).imported_as:
            return 0
        if record and name and name == wanted.name:
            return 0 if record.role == wanted.role else 1
        if wanted.port is None or self.records.port(run) != wanted.port:
            return None
        return 3 if name else 2

    def _never_worked(self, run: int) -> bool:
        """What was typed for a launch that failed must not replace the value that worked."""
        record = self.records.launch(run)
        return not ((record and record.adopted) or self.records.status(run).ready_at)

    @functools.cached_property
    def _source_runs(self) -> list[int]:
        distances = {run: self._distance(run) for run in self.records.numbers()}
        related = [run for run, distance in distances.items() if distance is not None]
        related.sort(key=lambda run: (distances[run], self._never_worked(run), -run))
        return [*self.command.secrets.runs, *related]

    def _stored_values(self, run: int, name: str) -> list[str]:
        secrets = run_secrets.load(self.records, run)
        found = [value for key, value in secrets.values.items() if key.partition("#")[0] == name]
        variable = name[len(ENV) :]
        if not found and name.startswith(ENV) and variable in secrets.digests:
            value = run_secrets.hidden_variables(self.records, run).get(variable)
            if value is not None:
                self.kept[variable] = value
                return [value]
        return found

    def _look_up(self, name: str, reference: SecretReference) -> tuple[list[str], str]:
        """Returns a secret's values, and the problem to report if the first is empty.

        A value that was given as empty is no problem, unless it is an API key.
        """
        given_empty = "it is empty, so anyone could use the server" if masking.is_api_key(name) else ""
        as_before = self._stored_values(self.relaunch, name) if self.relaunch else []
        if as_before:
            return as_before, given_empty
        if reference.env is not None:
            return [{**os.environ, **self.site.env}.get(reference.env, "")], f"${reference.env} is not set on the node"
        if reference.file is not None:
            path = os.path.expanduser(reference.file)
            trouble = "is empty" if os.path.isfile(path) and os.access(path, os.R_OK) else "cannot be read"
            return [procs.read(path).strip()], f"{reference.file} {trouble}"
        if reference.value is not None:
            return [reference.value], given_empty
        earlier = filter(None, (self._stored_values(run, name) for run in self._source_runs))
        return next(earlier, [""]), "no earlier run of yours on this node holds it"

    def _variable(self, name: str, word: Variable, inherited: dict[str, str]) -> str:
        if not isinstance(word, Expansion):
            return self._values(word)[0]
        if self.relaunch and name in inherited and not self.command.launcher:  # it was expanded for the earlier run
            return inherited[name]
        return word.value_of(name, inherited)

    def _values(self, word: Word) -> list[str]:
        if isinstance(word, str):
            return [self.site.folder(word) if word.startswith("~/") else word]
        name = masking.full_flag(word.name)
        values, why_empty = self._look_up(name, word)
        if why_empty and not values[0]:
            self.problems.append(f"The secret {name} has no value: {why_empty}.")
        if any("\0" in value for value in values):
            self.problems.append(f"The secret {name} holds a NUL character, which no program can be given.")
            values = [""]
        if not (name.startswith(ENV) and name[len(ENV) :] in self.kept):
            for number, value in enumerate(values, 1):
                self.used[name if number == 1 else f"{name}#{number}"] = value
        return [word.prefix + value for value in values]

    def _unmasked_command(self, name: str, words: list[str]) -> list[str]:
        if any(MASK in word for word in words):  # finding the source runs reads every record
            try:
                return unmasked_command(self.records, self._source_runs, name, words)
            except AgentError as error:
                self.problems.append(str(error))
        return words

    def _unmasked_options(self, options: list[str]) -> list[str]:
        """Replaces each masked option with the first option of an earlier run that masks to the same text."""
        whole: list[str] = []
        for option in options:
            if MASK not in option:
                whole.append(option)
                continue
            stored = (pair for run in self._source_runs for pair in run_secrets.load(self.records, run).values.items())
            earlier = (word for name, word in stored if name.startswith(run_secrets.OPTION) and word not in whole)
            found = next((word for word in earlier if _masked_secret(word) == option), None)
            if found is None:
                self.problems.append(
                    f"No run of yours on this node has the secret in {option}. Give its value in the profile."
                )
            whole.append(found or option)
        return whole

    def unmasked_alert_command(self, words: list[str]) -> list[str]:
        """Fills in the arguments of on_alert from an earlier run.

        A copied profile has them masked, since a pager's address is a secret.
        """
        if words[1:] != [MASK]:
            return words
        for run in self._source_runs:
            whole = alerting_of(self.records, run).command
            if whole[:1] == words[:1]:
                return whole
        raise AgentError("No run of yours on this node has the arguments of on_alert. Give them in the profile.")

    def secrets_changed_since(self, run: int | None) -> list[str]:
        """The names of the secrets that an earlier run had with another value."""
        if run is None:
            return []
        earlier = run_secrets.load(self.records, run)
        digests = {name: masking.digest(value) for name, value in earlier.values.items()}
        digests.update({ENV + name: digest for name, digest in earlier.digests.items()})
        own = {**self.used, **{ENV + name: value for name, value in self.kept.items()}}
        changed = [name for name, value in own.items() if name in digests and digests[name] != masking.digest(value)]
        return list(dict.fromkeys(name.partition("#")[0] for name in changed))

    def masked_argv(self) -> list[str]:
        hidden = set(self.used.values()) - {""}
        return masking.split_argv([MASK if word in hidden else word for word in self.argv])[0]

    def recorded_env(self) -> dict[str, str]:
        referenced = [name for name, word in self.command.env.items() if isinstance(word, SecretReference)]
        written = {name: self.own_env[name] for name, word in self.command.env.items() if isinstance(word, str)}
        return {**variables.shown(self.env, written), **dict.fromkeys(referenced, MASK)}

    def secrets(self) -> Secrets:
        named = dict(self.used)
        named.update(run_secrets.option_secrets(self.options))
        for name, words in self.helper_commands.items():
            named.update(run_secrets.command_secrets(name, words))
        secrets = run_secrets.collect(named, self.argv, self.env, self.recorded_env())
        secrets.kept.update(self.kept)
        return secrets


def unmasked_command(records: Records, runs: list[int], name: str, words: list[str]) -> list[str]:
    """Restores the secrets of a masked stop_command or log_command from one of these runs."""
    if not any(MASK in word for word in words):
        return words
    for run in runs:
        whole = run_secrets.load(records, run).values.get(name, "").split("\0")
        if masking.mask_command(whole) == words:
            return whole
    raise AgentError(f"{name} holds a secret that no run of yours on this node has. Give its value in the profile.")
