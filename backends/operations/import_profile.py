"""Makes a profile of the launch that a reader found, and names each value that the file did not give."""

import itertools
import re
from typing import Any

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.engines.syntax import Syntax
from servedeck.backends.operations.importing import Imported, stray_words_note, to_profile
from servedeck.backends.protocol.masking import (
    MASK,
    SHORTEST_BARE_SECRET,
    is_secret_flag,
    is_secret_variable,
    mask_any_program,
    mask_command,
    mask_text,
)
from servedeck.profiles.importing import unknowns
from servedeck.profiles.importing.launch import Launch, Source
from servedeck.profiles.importing.notes import Note, Severity, as_sentences, default_taken
from servedeck.profiles.model import VARIABLE_NAME
from servedeck.profiles.text import visible
from servedeck.profiles.values import Flags

_FURTHER_FLAGS = re.compile(r"(?i)(args|arguments|opts|options|flags?|params|extras?)$|^@$")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*\+?(=|$)")
_SWITCH = re.compile(r"--(enable|disable|no|trust|enforce|skip)[-_]")
_MOST_SECRETS = 200
_UNKNOWN_USER = "--user=WRITE-UID-AND-GID"


def holds_secret(text: str) -> bool:
    return mask_any_program([text]) != [text]


def _secrets_of(source: Source) -> list[str]:
    """The values of variables with a secret's name, which a script may have put anywhere."""
    values = (value for name, value in source.settings if is_secret_variable(name, "value"))
    plain = [value for value in values if len(value) >= SHORTEST_BARE_SECRET and not re.match("[/~\ud800]", value)]
    return sorted(plain)[:_MOST_SECRETS]


def model_of(launch: Launch, source: Source) -> str:
    """A few words that tell a server from the others in its file: its model and port, or else its image or program."""
    parts = []
    if launch.engine:
        rules = ENGINES[launch.engine].flags
        flags, _ = rules.syntax.parse(launch.words)
        parts = [flags[name] for name in rules.model_flags["model"] if isinstance(flags.get(name), str)]
        if "port" in flags:
            parts.append(f"port {flags['port']}")
    program = next(iter([*launch.command, *launch.words]), "")
    text = ", ".join(parts) or launch.image or program
    secrets = _secrets_of(source) if len(source.settings) < 1000 else []
    return visible(mask_text(unknowns.shown(text), secrets))[:100]


def profile_of(launch: Launch, source: Source) -> Imported:
    return _Writer(launch, _secrets_of(source)).profile()


class _Writer:
    """Converts each value of a launch to its form in a profile, and collects the import warnings."""

    def __init__(self, launch: Launch, secrets: list[str]) -> None:
        self.launch = launch
        self.secrets = secrets
        self.notes = list(launch.notes)

    def profile(self) -> Imported:
        launch = self.launch
        document: dict[str, Any] = {
            "engine": launch.engine,
            "command": [self._text(word, "command") for word in mask_command(launch.command)],
            "cwd": self._text(launch.cwd, "cwd"),
            "flags": self._flags(ENGINES[launch.engine].flags.syntax),
            "env": self._env(),
        }
        if launch.launcher:
            document["launcher"] = {key: self._value(value, "[launcher]") for key, value in self._launcher().items()}
            if unknowns.within(launch.launcher.get("image", "")):
                document["launcher"]["image"] = re.sub(r"\s", "", document["launcher"]["image"])
        self._check_relative_paths(document)
        notes = [mask_text(unknowns.shown(note), self.secrets) for note in as_sentences(self.notes)]
        return to_profile(document, notes)

    def _note(self, severity: Severity, text: str, subject: str = "", line: int = 0) -> None:
        self.notes.append(Note(severity, line or self.launch.line, text, subject))

    def _launcher(self) -> dict[str, Any]:
        launcher = dict(self.launch.launcher)
        if "options" in launcher:
            launcher["options"] = [self._option(option) for option in launcher["options"]]
        return launcher

    def _option(self, option: str) -> str:
        """Replaces an unknown --user with one that no image has, so that the server cannot start as root by mistake."""
        if not (option.startswith("--user=") and unknowns.within(option)):
            return option
        self._note(
            Severity.UNSAFE,
            f"The container's user is not known, so it cannot start. In [launcher] options, replace {_UNKNOWN_USER} "
            "with the numbers that `id -u` and `id -g` print on the node, as in --user=1000:1000. "
            "Do not just remove it: the server would run as the image's user, usually root.",
        )
        return _UNKNOWN_USER

    def _text(self, text: str, place: str) -> str:
        def as_written(unknown: unknowns.Unknown) -> str:
            if unknown.kind == "optional" and unknown.name != "@" and not unknowns.only_unknown(text):
                self.notes.append(default_taken(unknown.name, unknown.line))
                return ""
            advice = "No value is known for these, so write it into the profile"
            self._note(Severity.BROKEN, advice, f"{unknown.shown} in {place}", unknown.line)
            return unknown.shown

        return self._masked(unknowns.replaced(unknowns.with_tilde(text), as_written))

    def _masked(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, MASK)
        return text

    def _value(self, value: Any, place: str) -> Any:
        if isinstance(value, list):
            return [self._value(item, place) for item in value]
        return self._text(value, place) if isinstance(value, str) else value

    def _flags(self, syntax: Syntax) -> Flags:
        words = self._without_unknown_flags(self.launch.words)
        flags, stray = syntax.parse(words)
        if stray:
            self._note(Severity.GUESSED, stray_words_note([unknowns.shown(word) for word in stray]))
        self._check_words(words, syntax)
        written = {}
        for name, value in flags.items():
            reference = self._reference(value, name) if is_secret_flag(name) and isinstance(value, str) else None
            written[name] = reference or self._value(value, name)
        return written

    def _without_unknown_flags(self, words: list[str]) -> list[str]:
        """Drops unresolved variables that stand where no value is expected, such as $EXTRA_ARGS."""
        kept: list[str] = []
        for word in words:
            unknown = unknowns.only_unknown(word)
            before = kept[-1] if kept else ""
            expects_value = not kept or (_FLAG.fullmatch(before) and "=" not in before and not _SWITCH.match(before))
            if unknown is None or (expects_value and not (unknown.is_outside and _FURTHER_FLAGS.search(unknown.name))):
                kept.append(word)
            elif unknown.name == "@":
                self._note(Severity.REMARK, "Flags that the script is given on its command line are not known.")
            elif unknown.kind == "optional":
                self.notes.append(default_taken(unknown.name, unknown.line))
            elif expects_value and kept and is_secret_flag(before):
                kept.append(word)
            else:
                self._note(Severity.BROKEN, "Left out, since no value is known for them", unknown.shown, unknown.line)
        return kept

    def _check_words(self, words: list[str], syntax: Syntax) -> None:
        starts = [position for position, word in enumerate(words) if _FLAG.match(word)]
        seen: Flags = {}
        for start, end in itertools.pairwise([*starts, len(words)]):
            for name, value in syntax.parse(words[start:end])[0].items():
                if seen.setdefault(name, value) != value and name not in syntax.repeatable and name[-1] != "+":
                    self._note(Severity.GUESSED, "Given more than once, and only the last value was kept", name)
        for word in words:
            if flag := re.match(r"(--[\w.-]+)\s", word):
                self._note(Severity.BROKEN, "A flag and its value are one word here, which the engine refuses", flag[1])
            elif word.startswith("{") and re.search("[“”]", word):
                self._note(Severity.BROKEN, "A JSON value has typographic quotes; use plain ones.")
            elif word in ("&&", "|", ";", "2>&1", "&") or re.match(r"#|[12&]?>>?(/|$)", word):
                self._note(Severity.BROKEN, "No shell reads the command, so the engine gets these as words", word[:2])

    def _reference(self, value: str, place: str) -> dict[str, str] | None:
        """An `env` or `file` reference, if the value is exactly one variable or one file that the node can read."""
        unknown = unknowns.only_unknown(value)
        if unknown and unknown.kind == "file":
            return {"file": unknown.name}
        if unknown and unknown.is_inherited and not unknown.is_home:
            self._note(Severity.LEFT_OUT, "Read on the node, where they must be set", unknown.shown, unknown.line)
            return {"env": unknown.name}
        return None

    def _env(self) -> dict[str, Any]:
        env: dict[str, Any] = {}
        for name, value in self.launch.env.items():
            unknown = unknowns.only_unknown(value)
            if not VARIABLE_NAME.fullmatch(name):
                self._note(
                    Severity.GUESSED, "Left out, since they are not valid variable names", unknowns.shown(name)[:20]
                )
            elif unknown and unknown.is_outside and unknown.name == name and self._can_do_without(name):
                text = "Left out, since they are passed on only where the host sets them; add any you need to [env]"
                self._note(Severity.LEFT_OUT, text, name, unknown.line)
            elif unknown and unknown.kind == "optional" and not self.launch.in_container and unknown.name == name:
                continue  # it is inherited anyway
            elif unknown and unknown.kind == "optional" and not is_secret_variable(name, "value"):
                env[name] = ""
                self.notes.append(default_taken(unknown.name, unknown.line))
            else:
                env[name] = self._reference(value, name) or self._variable(name, value)
        return env

    def _can_do_without(self, name: str) -> bool:
        return name in self.launch.passed_if_set and not is_secret_variable(name, "value")

    def _variable(self, name: str, value: str) -> Any:
        found = unknowns.within(value)
        is_from_home = len(found) == 1 and unknowns.with_tilde(value).startswith("~/")
        if is_from_home and (found[0].name == "~" or self.launch.in_container) and ":" not in value:
            return self._text(value, name)
        if not found or not all(unknown.is_inherited for unknown in found):
            return self._text(value, name)
        if self.launch.in_container and not name.endswith("PATH"):
            self._note(Severity.GUESSED, "Filled in from the container's variables, and not from the host's", name)
        pieces = unknowns.MARK.split(value)[::2]
        text = pieces[0].replace("$", "$$")
        for unknown, piece in zip(found, pieces[1:], strict=True):
            variable = "HOME" if unknown.is_home else unknown.name
            needs_braces = re.match(r"\w", piece)
            text += f"${{{variable}}}" if needs_braces else f"${variable}"
            text += piece.replace("$", "$$")
        return {"expand": self._masked(text)}

    def _check_relative_paths(self, document: dict[str, Any]) -> None:
        if self.launch.in_container or self.launch.image or unknowns.is_absolute(self.launch.cwd):
            return
        program = "".join(document["command"][:1])
        paths = [program] if "/" in program and not program.startswith(("/", "~", "$")) else []
        if document["cwd"]:
            paths.append(document["cwd"])
        for value in document["flags"].values():
            if isinstance(value, str) and re.fullmatch(r"\.\.?/.*|[\w][\w./-]*\.(gguf|ya?ml|jinja|json)", value):
                paths.append(value)
        for path in paths:
            self._note(Severity.GUESSED, "Relative paths, which start at the home folder unless cwd is absolute", path)
