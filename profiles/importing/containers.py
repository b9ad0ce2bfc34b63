"""`docker run`, `podman run` and `docker exec`."""

import posixpath
import re
from dataclasses import replace
from typing import Any

from servedeck.profiles.errors import InputError
from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.launch import Launch, Source
from servedeck.profiles.importing.notes import Note, Severity
from servedeck.profiles.run_options import ContainerCommand, container_command, name_of, values_of, without

_IGNORED = ("detach", "rm", "interactive", "tty", "attach", "replace")
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_MOST_UNKNOWN_OPTIONS = 20
_OPTIONS_NAME = re.compile(r"(?i)(args?|opt(ion)?s?|flags?|mounts?|volumes?|devices?|gpus?|envs?)$")
_USUAL_OPTION = re.compile(r"-[vepw]$|--(name|gpus|rm|ipc|net|network|shm-size|runtime|env|volume|entrypoint)(=|$)")
_MOUNT_SOURCE = re.compile(r"((?:^|,)(?:source|src)=)([^,]*)")


def inside_container(host: Launch, run: ContainerCommand, source: Source) -> Launch:
    """The command that runs in the container. Of the host's variables it gets only those that `-e` names."""
    notes = _lead_notes(run, host.line)
    run = _without_unknown_options(run, notes)
    if any(unknowns.MARK_CHARACTERS.search(name_of(option)) for option in run.options):
        raise InputError(f"line {host.line}: the name of an option of {run.runtime} is not known.")
    env = {}
    for setting in values_of(run.options, "env"):
        name, equals, value = setting.partition("=")
        env[name] = value if equals else host.env.get(name, unknowns.variable(name, host.line))
    folder = _host_folder(host, source)
    options = without(run.options, *_IGNORED, "env", "name", "workdir", "entrypoint")
    options = with_absolute_paths(options, folder, host.line, notes, is_folder_sure=unknowns.is_absolute(host.cwd))
    entry_point = values_of(run.options, "entrypoint")[-1:]
    launcher: dict[str, Any] = {"kind": "podman" if run.runtime == "podman" else "docker"}
    name = _last_value(run, "name") if run.verb == "run" else run.target
    if run.verb == "exec":
        launcher["container"] = plain_name(name, host.line, notes) or "unknown"
    else:
        launcher |= {"image": run.target, "name": plain_name(name, host.line, notes)}
    launcher["options"] = [*options, "--entrypoint="] if entry_point else options
    return replace(
        host,
        words=[*filter(None, entry_point), *run.command],
        env=env,
        passed_if_set=frozenset(setting for setting in values_of(run.options, "env") if "=" not in setting),
        cwd=_last_value(run, "workdir"),
        image=run.target if run.verb == "run" else "",
        launcher=launcher,
        in_container=True,
        follows_entry_point=run.verb == "run" and not entry_point,
        name=host.name or (name if _NAME.fullmatch(name) else ""),
    ).noting(*notes)


def _host_folder(host: Launch, source: Source) -> str:
    """The folder that relative host paths start from. Empty if it is not known, as for pasted text."""
    if unknowns.is_absolute(host.cwd):
        return host.cwd
    return posixpath.join(source.folder, host.cwd) if source.folder else ""


def _last_value(run: ContainerCommand, option: str) -> str:
    values = values_of(run.options, option)
    return values[-1] if values else ""


def _without_unknown_options(run: ContainerCommand, notes: list[Note]) -> ContainerCommand:
    """Drops unknown words that were taken for the image but stand for options, as in `docker run $GPU_ARGS IMAGE`."""
    for _ in range(_MOST_UNKNOWN_OPTIONS):
        unknown = unknowns.only_unknown(run.target)
        if not (unknown and run.command) or re.search("(?i)image|img", unknown.name):
            break
        is_options = unknown.kind == "optional" or _OPTIONS_NAME.search(unknown.name)
        shorter = container_command([*run.lead, *run.options, *run.command])
        if not (shorter and (is_options or _USUAL_OPTION.match(run.command[0]))):
            break
        text = "Left out of the container's options, since no value is known for them"
        notes.append(
            Note(Severity.REMARK if unknown.kind == "optional" else Severity.BROKEN, unknown.line, text, unknown.shown)
        )
        run = shorter
    return run


def plain_name(name: str, line: int, notes: list[Note]) -> str:
    """The container's name, or "" with a note if it holds an unknown value."""
    if name and not _NAME.fullmatch(name):
        text = f"The container's name {unknowns.shown(name)} is not known; write it in [launcher]."
        notes.append(Note(Severity.BROKEN, line, text))
        return ""
    return name


def _lead_notes(run: ContainerCommand, line: int) -> list[Note]:
    """Notes on what is dropped from the words before `run`, such as sudo."""
    programs = [posixpath.basename(word) for word in run.lead]
    position = programs.index(run.runtime)
    notes = []
    if "sudo" in programs[:position]:
        text = f"sudo was left out: a launcher cannot use it. Your login must be able to run {run.runtime} itself."
        notes.append(Note(Severity.GUESSED, line, text))
    elif position:
        notes.append(Note(Severity.LEFT_OUT, line, f"{programs[0]} in front of {run.runtime} was left out."))
    for word in run.lead[position:]:
        if word.startswith("-"):
            text = f"Options of {run.runtime} itself that were left out"
            notes.append(Note(Severity.GUESSED, line, text, word.partition("=")[0]))
    if run.runtime not in ("docker", "podman"):
        text = f"There is no launcher for {run.runtime}, so it is written for docker."
        notes.append(Note(Severity.GUESSED, line, text))
    return notes


def with_absolute_paths(
    options: list[str], folder: str, line: int, notes: list[Note], is_folder_sure: bool = True
) -> list[str]:
    """Makes the host paths in mounts absolute, since on the node a relative one would start from another folder."""

    def absolute(path: str) -> str:
        if unknowns.is_absolute(path):
            return unknowns.with_tilde(path)
        if not folder:
            text = "Make these host paths in [launcher] absolute"
            notes.append(Note(Severity.BROKEN, line, text, unknowns.shown(path)))
            return path
        if not is_folder_sure:
            text = f"Host paths that were taken to be in {folder}"
            notes.append(Note(Severity.GUESSED, line, text, unknowns.shown(path)))
        return unknowns.with_tilde(unknowns.joined_path(folder, path))

    result = []
    for option in options:
        name = name_of(option)
        value = option.partition("=")[2]
        host_path, colon, rest = value.partition(":")
        if name == "volume" and colon and (host_path.startswith(".") or "/" in host_path or unknowns.within(host_path)):
            option = f"--volume={absolute(host_path)}:{rest}"
        elif name == "mount" and "type=bind" in value.split(","):
            option = "--mount=" + _MOUNT_SOURCE.sub(lambda found: found[1] + absolute(found[2]), value)
        elif name == "env-file":
            option = f"--env-file={absolute(value)}"
        result.append(option)
    return result
