"""The options of `docker run` and `podman run`, each as one word in its long form, such as `--volume=/a:/b`."""

import posixpath
from dataclasses import dataclass

RUNTIMES = ("docker", "podman", "nerdctl")
_LONG_NAMES = {
    "a": "attach",
    "c": "cpu-shares",
    "d": "detach",
    "e": "env",
    "h": "hostname",
    "i": "interactive",
    "l": "label",
    "m": "memory",
    "p": "publish",
    "P": "publish-all",
    "q": "quiet",
    "t": "tty",
    "u": "user",
    "v": "volume",
    "w": "workdir",
    "net": "network",
    "net-alias": "network-alias",
}
_SWITCHES = (
    *("detach", "interactive", "tty", "rm", "rmi", "replace", "quiet", "init", "privileged", "publish-all"),
    *("read-only", "read-only-tmpfs", "no-healthcheck", "no-hosts", "no-hostname", "oom-kill-disable", "sig-proxy"),
    *("disable-content-trust", "env-host", "http-proxy", "unsetenv-all", "tls-verify", "passwd", "use-api-socket"),
)
_PROGRAM_SWITCHES = ("--remote", "-r", "--debug", "-D", "--tls", "--tlsverify")


@dataclass(frozen=True)
class ContainerCommand:
    """A command line that runs something in a container, in its parts."""

    runtime: str
    verb: str
    """`run` or `exec`."""
    lead: list[str]
    """The words up to and including the verb, as in `sudo docker run`."""
    options: list[str]
    target: str
    """The image, or the container that `exec` enters."""
    command: list[str]


def _read_options(words: list[str]) -> tuple[list[str], list[str]]:
    """Splits the words into the options that they start with, in long form, and the rest."""
    options = []
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        options.append(_take_option(rest))
    if rest[:1] == ["--"]:
        rest.pop(0)
    return options, rest


def _take_option(words: list[str]) -> str:
    """Removes the first option from `words`, with its value, and returns it in long form."""
    word = words.pop(0)
    if word.startswith("--"):
        typed, equals, value = word[2:].partition("=")
        attached = equals + value
    else:
        typed = word[1]
        attached = word[2:]
    name = _LONG_NAMES.get(typed, typed)
    if attached.startswith("="):
        return f"--{name}{attached}"
    if name in _SWITCHES:
        if attached:  # further letters are further options, as in -it
            words.insert(0, f"-{attached}")
        return f"--{name}"
    if not (attached or words):
        raise ValueError(f"{word} has no value")
    return f"--{name}={attached or words.pop(0)}"


def in_long_form(words: list[str]) -> list[str]:
    """Raises ValueError for words that are not all options."""
    options, rest = _read_options(words)
    if rest:
        raise ValueError(f"{rest[0]} belongs to no option")
    return options


def name_of(option: str) -> str:
    return option.partition("=")[0].removeprefix("--")


def values_of(options: list[str], name: str) -> list[str]:
    return [option.partition("=")[2] for option in options if name_of(option) == name]


def without(options: list[str], *names: str) -> list[str]:
    return [option for option in options if name_of(option) not in names]


def container_command(argv: list[str]) -> ContainerCommand | None:
    """Splits a `docker run` or `docker exec`. None for any other command line, and for one that names no image."""
    programs = [position for position, word in enumerate(argv) if posixpath.basename(word) in RUNTIMES]
    if not programs:
        return None
    position = programs[0] + 1
    while position < len(argv) and (argv[position].startswith("-") or argv[position] == "container"):
        word = argv[position]
        position += 1 if word in (*_PROGRAM_SWITCHES, "container") or "=" in word else 2
    if argv[position : position + 1] not in (["run"], ["exec"]):
        return None
    try:
        options, rest = _read_options(argv[position + 1 :])
    except ValueError:
        return None
    if not rest:
        return None
    runtime = posixpath.basename(argv[programs[0]])
    return ContainerCommand(runtime, argv[position], argv[: position + 1], options, rest[0], rest[1:])
