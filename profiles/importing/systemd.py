"""systemd units."""

import re
from dataclasses import dataclass, replace

from servedeck.profiles.errors import InputError
from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.launch import Launch, Source
from servedeck.profiles.importing.notes import Note, Severity
from servedeck.profiles.importing.scripts import resolve
from servedeck.profiles.importing.shell.scanner import unescaped
from servedeck.profiles.importing.words import check_length
from servedeck.profiles.run_options import container_command

_WORD = re.compile(r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\\.|[^\s"'\\])+|(\S)""")
_QUOTED = re.compile(r""""((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|((?:\\.|[^"'\\])+)""")
_VARIABLE = re.compile(r"\$\$|\$\{(\w+)\}", re.ASCII)
_UNIT_IN_COMMENT = re.compile(r"^[#;].{0,200}?(\S{0,200}systemd/(?:system|user)/[\w@.-]+\.service)\b", re.MULTILINE)
_QUADLET = re.compile(r"^[ \t]*\[(Container|Pod|Kube)\][ \t\r]*$", re.MULTILINE)
_SET_UP = re.compile(r"User|Group|ExecStartPre|Limit\w+|CPUAffinity|NUMA\w+|Memory(Max|High)|Nice|\w+Directory")


@dataclass(frozen=True)
class _Setting:
    key: str
    value: str
    line: int


def is_unit(text: str) -> bool:
    lines = (line.strip() for line in text.split("\n"))
    first = next((line for line in lines if line and not line.startswith(("#", ";"))), "")
    return (
        first in ("[Unit]", "[Service]", "[Install]") or first.startswith("ExecStart=") or bool(_QUADLET.match(first))
    )


def read_unit(text: str, source: Source) -> list[Launch]:
    settings, notes = _settings(text)
    starts = _since_reset(settings, "ExecStart")
    if not starts and _QUADLET.search(text):
        advice = "Start its service, and import the running server with `servedeck profile import NAME --from NODE`."
        raise InputError("It is a Quadlet file, which servedeck does not read.", advice)
    if not starts:
        raise InputError("The unit has no ExecStart= line.")
    env: dict[str, str] = {}
    for setting in _since_reset(settings, "Environment"):
        pairs = (word.partition("=") for word in _words(setting.value, setting.line))
        env |= {name: _with_specifiers(value, setting.line) for name, equals, value in pairs if equals}
    source.settings.update(env.items())
    for setting in _since_reset(settings, "EnvironmentFile"):
        advice = "Environment files that were not read, so their variables are unknown. [env] overrides them"
        notes.append(Note(Severity.GUESSED, setting.line, advice, setting.value.lstrip("-")))
    folders = [_with_specifiers(one.value.lstrip("-"), one.line) for one in _since_reset(settings, "WorkingDirectory")]
    launcher = _launcher(text, settings, source, notes)
    kept = (
        "Settings that stay in the unit on the node, and are not in the profile"
        if launcher
        else "Settings that were left out"
    )
    set_up = [one for one in settings if _SET_UP.fullmatch(one.key) and one.key != "WorkingDirectory"]
    notes += [Note(Severity.REMARK if launcher else Severity.LEFT_OUT, one.line, kept, f"{one.key}=") for one in set_up]
    launches = []
    for start in starts:
        start = replace(start, value=_with_unit_name(start.value, launcher.get("unit", "")))
        launch = Launch(start.line, _command(start, env), env=env, cwd="".join(folders[-1:]), notes=tuple(notes))
        launches += _launched_by_unit(launch, launcher, source) if launcher else resolve(launch, source)
    return [one.noting(_output_note(one, settings)) if one.loses_redirection else one for one in launches]


def _output_note(launch: Launch, settings: list[_Setting]) -> Note:
    outputs = [setting.value for setting in _since_reset(settings, "StandardOutput")] or ["journal"]
    if launch.launcher.get("kind") != "systemd":
        place = "the log that servedeck shows"
    elif outputs[-1].startswith(("journal", "syslog", "kmsg")):
        place = "the journal"
    else:
        place = "where the unit's StandardOutput= says"
    text = f"The redirection to a file was left out: the output now goes to {place}."
    return Note(Severity.LEFT_OUT, launch.line, text)


def _launched_by_unit(launch: Launch, launcher: dict[str, str], source: Source) -> list[Launch]:
    """The launches of a unit that systemd will go on starting. A `docker run` stays part of the command."""
    run = container_command(launch.words)
    if not run:
        found = resolve(replace(launch, launcher=launcher), source)
        # A container that a shell in the unit starts got a launcher of its own.
        text = "The unit starts its container through a shell, so the profile launches that directly. Stop the unit."
        return [one if one.launcher == launcher else _with_guess(one, text) for one in found]
    lead = [_passed_by_name(word) for word in launch.words[: len(launch.words) - len(run.command)]]
    inside = replace(launch, words=run.command, env={}, image=run.target, in_container=True, follows_entry_point=True)
    entry_point = [option.partition("=")[2] for option in run.options if option.startswith("--entrypoint=")][-1:]
    launches = []
    for one in resolve(replace(inside, words=[*entry_point, *run.command]), source, keeps_shell=True):
        command = [*lead, *one.command[len(entry_point) :]]
        words = one.words if one.engine else run.command
        outside = replace(one, command=command, words=words, env=launch.env, cwd=launch.cwd, in_container=False)
        launches.append(replace(outside, launcher=launcher))
    return launches


def _with_guess(launch: Launch, text: str) -> Launch:
    return launch.noting(Note(Severity.GUESSED, launch.line, text))


def _passed_by_name(word: str) -> str:
    """`-e NAME` does what `-e NAME=${NAME}` does, and needs no value here."""
    name, _, value = word.rpartition("=")
    unknown = unknowns.only_unknown(value)
    return name if unknown and name.removeprefix("--env=") == unknown.name else word


def _settings(text: str) -> tuple[list[_Setting], list[Note]]:
    """Reads a unit's settings, with continued lines joined. A comment within one is skipped, as systemd does."""
    logical: list[tuple[int, list[str]]] = []
    notes = []
    is_continued = False
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip()
        if line.startswith(("#", ";")) or not line:
            is_continued = is_continued and bool(line)
            continue
        is_loose_flag = bool(logical and not is_continued and re.match("--?[A-Za-z]", line))
        if is_loose_flag:
            advice = "The line above does not continue here, so systemd ignores this flag. It was imported anyway."
            notes.append(Note(Severity.GUESSED, number, advice))
        if not (is_continued or is_loose_flag):
            logical.append((number, []))
        is_continued = line.endswith("\\")
        logical[-1][1].append(line.removesuffix("\\"))
    settings = []
    for number, lines in logical:
        key, equals, value = " ".join(lines).partition("=")
        if equals:
            settings.append(_Setting(key.strip(), unknowns.with_placeholders_marked(value.strip(), number), number))
    return settings, notes


def _since_reset(settings: list[_Setting], key: str) -> list[_Setting]:
    """The settings of one key that are in force: an empty value clears the earlier ones."""
    found: list[_Setting] = []
    for setting in settings:
        if setting.key == key and setting.value:
            found.append(setting)
        elif setting.key == key:
            found.clear()
    return found


def _words(text: str, line: int) -> list[str]:
    words = []
    for word in _WORD.finditer(text):
        if word[1]:
            raise InputError(f"line {line}: a {word[1]} quote is never closed.")
        words.append("".join(unescaped("".join(piece)) for piece in _QUOTED.findall(word[0])))
    return words


def _with_unit_name(text: str, unit: str) -> str:
    name = unit.removesuffix(".service")
    prefix, _, instance = name.partition("@")
    values = {"%n": unit, "%N": name, "%p": prefix, "%i": instance}
    return re.sub("%.", lambda specifier: values.get(specifier[0]) or specifier[0], text)


def _with_specifiers(text: str, line: int) -> str:
    """Fills in `%h` and `%%`, and marks any other specifier as unknown."""

    def value(specifier: re.Match[str]) -> str:
        if specifier[0] == "%h":
            return unknowns.variable("~", line)
        return "%" if specifier[0] == "%%" else unknowns.other(specifier[0], line)

    return re.sub(r"%[%A-Za-z]", value, text)


def _command(start: _Setting, env: dict[str, str]) -> list[str]:
    """`${NAME}` stays within its word, and `$NAME` alone makes any number of words."""

    def value(name: str) -> str:
        return env.get(name, unknowns.variable(name, start.line))

    prefix = start.value[: len(start.value) - len(start.value.lstrip("-@:+!"))]
    words = []
    length = 0
    for word in _words(start.value.removeprefix(prefix), start.line):
        word = _with_specifiers(word, start.line)
        length += sum(len(value(name)) for name in re.findall(r"\$\{?(\w+)", word))
        check_length(length, start.line)
        if ":" in prefix:
            words.append(word)
        elif re.fullmatch(r"\$\w+", word, re.ASCII):
            words += _words(value(word[1:]), start.line)
        else:
            words.append(_VARIABLE.sub(lambda found: value(found[1]) if found[1] else "$", word))
    return [*words[:1], *words[2:]] if "@" in prefix else words


def _launcher(text: str, settings: list[_Setting], source: Source, notes: list[Note]) -> dict[str, str]:
    """The `[launcher]` for a unit. Its name comes from the file's name, or from a comment as `systemctl cat` prints."""
    commented = _UNIT_IN_COMMENT.search(text)
    paths = [str(source.path or ""), commented[1] if commented else ""]
    names = (re.search(r"([\w@.-]+\.service)(?:\.d/[^/]+|\.[a-z]+)?$", path) for path in paths)
    unit = next((name[1] for name in names if name), "")
    if not unit or "@." in unit or not re.match(r"\w", unit, re.ASCII):
        advice = 'To launch through systemd, add [launcher] with kind = "systemd" and unit.'
        warning = f"The unit's name is not known, so only its command was taken. {advice}"
        notes.append(Note(Severity.GUESSED, 0, warning))
        return {}
    if placed := re.search("systemd/(system|user)/", " ".join(paths)):
        scope = placed[1]
    else:
        values = {setting.key: setting.value for setting in settings}
        is_users = "User" not in values and ("%h" in text or values.get("WantedBy") == "default.target")
        scope = "user" if is_users else "system"
        remark = f"It is taken to be the {scope} unit {unit}; [launcher] can say otherwise."
        notes.append(Note(Severity.REMARK, 0, remark))
    return {"kind": "systemd", "unit": unit, "scope": scope}
