"""Compose files."""

from dataclasses import replace

from servedeck.profiles.errors import InputError
from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.compose_options import run_options
from servedeck.profiles.importing.compose_variables import Interpolation
from servedeck.profiles.importing.containers import plain_name, with_absolute_paths
from servedeck.profiles.importing.inline import SHELLS
from servedeck.profiles.importing.launch import Launch, Source
from servedeck.profiles.importing.notes import NOT_INCLUDED, Note, Severity
from servedeck.profiles.importing.prefixes import program_of
from servedeck.profiles.importing.scripts import resolve
from servedeck.profiles.importing.words import split_command
from servedeck.profiles.importing.yaml_nodes import Item

_MOST_EXTENDED = 10


def services_of(document: Item) -> dict[str, Item]:
    """The services of a Compose file, or of a pasted part of one: the services alone, or one service's keys."""
    if document.get("services").is_table:
        return {name: item for name, item in document.get("services").table.items() if item.is_table}
    if document.get("image").is_text and document.get("command"):
        return {"": document}
    return {name: item for name, item in document.table.items() if item.get("image").is_text and item.get("command")}


def included_files(document: Item) -> list[Item]:
    return [path for entry in document.get("include").items for path in (entry.get("path") or entry).items]


def is_compose(document: Item) -> bool:
    return bool(services_of(document)) or any(one.text.endswith((".yml", ".yaml")) for one in included_files(document))


def read_compose(document: Item, source: Source) -> list[Launch]:
    variables = Interpolation(source)
    services = services_of(document)
    is_whole_file = source.path is not None and document.get("services").is_table
    unread = [Note(Severity.LEFT_OUT, path.line, NOT_INCLUDED, path.text) for path in included_files(document)]
    if not services:
        advice = "Import the one that has the server."
        raise InputError(f"line {unread[0].line}: this Compose file only includes others, which are not read.", advice)
    launches = []
    for name, item in services.items():
        variables.notes = []
        layers = _layers(item, services, variables.notes)
        service = {key: value for layer in layers for key, value in layer.table.items()}
        entry_point = _words(service.get("entrypoint", Item()), variables)
        start = Launch(
            line=(service.get("command") or service.get("entrypoint") or item).line,
            words=[*entry_point, *_words(service.get("command", Item()), variables)],
            env={key: value for layer in layers for key, value in _environment(layer, variables).items()},
            cwd=variables.text(service.get("working_dir", Item())),
            image=variables.text(service.get("image", Item())),
            in_container=True,
            follows_entry_point=not service.get("entrypoint"),
            name=name,
            passed_if_set=frozenset(key for layer in layers for key in _names_without_value(layer)),
        ).noting(*variables.notes, *unread)
        keeps_shell = is_whole_file and program_of(entry_point) in SHELLS and entry_point[-1].startswith("-")
        for launch in resolve(start, source, keeps_shell=keeps_shell):
            owned = _through_compose(launch, start.env, entry_point, source) if is_whole_file else None
            launches.append(owned or _through_docker(launch, service, variables, source))
    return launches


def _layers(service: Item, services: dict[str, Item], notes: list[Note]) -> list[Item]:
    """The services that a service extends, the most basic first, followed by the service itself."""
    layers = [service]
    while (extends := layers[0].get("extends")) and len(layers) < _MOST_EXTENDED:
        base = services.get(extends.text or extends.get("service").text)
        if extends.get("file") or base is None:
            notes.append(Note(Severity.GUESSED, extends.line, "The service that it extends was not read."))
            break
        layers.insert(0, base)
    return layers


def _words(command: Item, variables: Interpolation) -> list[str]:
    if command.is_text:
        return split_command(variables.text(command), command.line)
    return [variables.text(word) for word in command.items]


def _environment(service: Item, variables: Interpolation) -> dict[str, str]:
    environment = service.get("environment")
    env = {}
    for name, item in environment.table.items():
        if item.is_boolean:  # Compose passes `True` on as `true`
            env[name] = item.text.lower()
        else:
            env[name] = variables.text(item) if item else unknowns.variable(name, item.line)
    for item in environment.items:
        name, equals, value = variables.text(item).partition("=")
        env[name] = value if equals else unknowns.variable(name, item.line)
    return env


def _names_without_value(service: Item) -> list[str]:
    environment = service.get("environment")
    listed = [item.text for item in environment.items if "=" not in item.text]
    return [*listed, *(name for name, item in environment.table.items() if not item)]


def _through_compose(
    launch: Launch, service_env: dict[str, str], entry_point: list[str], source: Source
) -> Launch | None:
    """Gives a launch a Compose launcher. None if the entry point holds flags, which no override could change."""
    count = len(entry_point)
    if launch.engine and launch.command[:count] == entry_point:
        launch = replace(launch, command=launch.command[count:])
    elif not launch.engine and launch.words[:count] == entry_point and not any(map(_is_long_flag, entry_point)):
        launch = replace(
            launch, words=launch.words[count:], follows_entry_point=launch.follows_entry_point or count > 0
        )
        if entry_point:
            text = f"{unknowns.shown(entry_point[-1])} is taken to start the engine, and to pass its flags on."
            launch = launch.noting(Note(Severity.GUESSED, launch.line, text))
    else:
        return None
    # Compose fills in what is not known here, and a secret is best left where it is.
    env = {
        name: value
        for name, value in launch.env.items()
        if value != service_env.get(name) or _is_plain(name, value, source)
    }
    text = f"Compose launches it from {source.path}, which must be at that path on the node."
    notes = [Note(Severity.REMARK, 0, text)]
    if source.path and source.path.with_suffix(f".override{source.path.suffix}").is_file():
        text = "The override file beside it was not read, and is not in [launcher] files."
        notes.append(Note(Severity.GUESSED, 0, text))
    launcher = {"kind": "compose", "files": [str(source.path)], "service": launch.name}
    return replace(launch, launcher=launcher, env=env).noting(*notes)


def _is_plain(name: str, value: str, source: Source) -> bool:
    return bool(value) and not unknowns.within(value) and not source.holds_secret(f"{name}={value}")


def _is_long_flag(word: str) -> bool:
    return word.startswith("--")


def _through_docker(launch: Launch, service: dict[str, Item], variables: Interpolation, source: Source) -> Launch:
    """Gives a launch a docker launcher, with the service's keys as options."""
    notes: list[Note] = []
    if not launch.image:
        text = "The service builds its image, so only its command was taken. Add a [launcher] with the image's name."
        return replace(launch, in_container=False).noting(Note(Severity.BROKEN, launch.line, text))
    if source.path and service.get("entrypoint"):
        text = "Compose cannot change flags in an entry point, so the profile uses docker. Stop the service first."
        notes.append(Note(Severity.GUESSED, service["entrypoint"].line, text))
    variables.notes = []
    line = (service.get("volumes") or service.get("env_file", Item())).line
    options = with_absolute_paths(run_options(service, variables, notes), source.folder, line, notes)
    name = service.get("container_name", Item())
    launcher = {
        "kind": "docker",
        "image": launch.image,
        "name": plain_name(variables.text(name), name.line, notes),
        "options": [*options, "--entrypoint="] if service.get("entrypoint") else options,
    }
    return replace(launch, launcher=launcher).noting(*notes, *variables.notes)
