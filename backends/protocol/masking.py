"""The one route for hiding secrets, on the node and on the operator's side."""

from __future__ import annotations

import hashlib
import re
from typing import Any, Iterable, NamedTuple, Union

MASK = "<secret>"
OTHER_MASK = "<another secret>"
ENGINE_MASK = "<redacted>"
"""SGLang 1.0 prints this itself, for some settings even when they are unset."""
UNNAMED = "argument"
"""The name of a secret word that follows no flag."""
SHORTEST_BARE_SECRET = 6
"""A shorter secret is masked only beside its name: replacing `1234` everywhere would falsify figures."""

_WORDS = (
    r"api[-_]?keys?|(?:hf|hub|auth|access)[-_]token|password|secret(?:[-_]\w*key)?"
    r"|(?:backend[-_]extra|linker)[-_]config"
)
_FLAG = re.compile(rf"(?:{_WORDS}|^-*hft)$", re.IGNORECASE)
_ABBREVIATED = {"api-key": "ap", "admin-api-key": "adm", "hf-token": "hf-t", "ssl-keyfile-password": "ssl-keyfile-"}
"""argparse accepts any prefix of a flag. This maps each secret flag to the shortest prefix that means it."""
_VARIABLE = re.compile(
    r"(?:(?<!TIK)TOKEN|APIKEYS?|ACCESSKEY|SECRETKEY|SECRETS?|PASSW(?:OR)?D|PASSPHRASE|CREDENTIALS?)(?:_|$)"
    r"|(?:WEBHOOK|AUTHORIZATION)(?:_|$)"
    r"|(?:^|_)(?:KEYS?|PASS|PW|COOKIE|PAT|AUTH|DSN|HEADERS|LICEN[CS]E)(?:_|$)|_PWD$|(?:API|AUTH|ACCESS)_TOKENS"
)
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_ASSIGNED = re.compile(
    rf"""((?:{_WORDS})\\?['"]?[ \t]?[=:][ \t]?|(?:api-key|hf-token|password|\s-hft)(?:[ \t]+(?!-)|['"], ))"""
    rf"""(\[[^\]\n]*\]|\{{[^}}\n]*\}}|{_QUOTED}|[^\s,)}}'"]+)""",
    re.IGNORECASE,
)
_QUERY_NAME = r"(?:token|key|secret|password|pwd|signature|sig|credential|auth)"
_SHAPES = (
    r"(?<=Bearer )[\w.~+/=-]{6,}",
    r"\bhf_[A-Za-z0-9]{20,}|\bsk-[\w-]{16,}|\bgh[ps]_\w{30,}|\bxox[abp]-[\w-]{10,}|\beyJ[\w-]{8,}\.[\w.-]{16,}",
    r"(?<=://)[^\s/@:]*:[^\s/@]+(?=@)",  # a URL's password
    r"""(?<=://)[^\s/@:'"]{0,200}:[^\s@'",]{1,200}(?=@)""",  # one with a slash in it
    r"""(?<=://)(?<!ssh://)[^\s/@:'"]{1,500}(?=@)""",  # a token in a user's place
)
_SHAPED = re.compile("|".join(_SHAPES))
_AFTER_LEAD = re.compile(
    rf"([?&][\w.-]{{0,40}}?{_QUERY_NAME}="
    r"|(?:Account|SharedAccess)Key="
    r"""|authorization\\?['"]?[=:] ?\\?['"]?(?:basic|token|bearer)(?: |%20)"""
    r"""|://hooks\.[\w.-]+/|://[\w.-]+(?:/[\w.-]+){0,3}/webhook\w*/|://api\.telegram\.org/bot)[^\s&'"\\,]+""",
    re.IGNORECASE,
)
"""What follows a signed URL's parameter, a storage key's name, an HTTP authorization scheme, or a webhook's host."""
_CREDENTIAL = re.compile(r"(?<!\S)(?:(?:-u|--user)[ =](?!\d+:\d)\S+:|--(?:token|oauth2-bearer)[ =])\S+")
"""A credential as curl and kubectl take it. `docker exec -u 1000:1000` does not match."""
_USER_AND_GROUP = re.compile(r"(--user[ =]|-u ?)[\w.-]+:[\w.-]+")
"""A container's `--user NAME:GROUP`, which looks like a login but holds no password."""
ASSIGNMENT = re.compile(r"((?:--env=|-e)?([A-Z_][A-Z\d_]*)=)(.+)", re.DOTALL)
"""A variable among a command's words, as `env` and `docker run` take it."""
_CLUES = (
    *("key", "_token", "-token", "password", "secret", "config", "bearer "),
    *("hf_", "-hft", "sk-", "@", "ghp_", "ghs_", "xox", "eyj"),
)
"""Text with none of these cannot match `_ASSIGNED` or `_SHAPED`, which are slow."""
_LEAD_CLUES = ("?", "authorization", "hook", "telegram", "accountkey=", "accesskey=")
"""The same for `_AFTER_LEAD`."""
_UNSET = ("none", "null", "false", "true", "''", '""', "[]", "{}")


def digest(value: str) -> str:
    return hashlib.sha256(value.encode(errors="surrogateescape")).hexdigest()


class HashedSecret(NamedTuple):
    """Finds a secret in text, so that it can be masked without being stored. Records hold it as a JSON list."""

    start: str
    length: int
    digest: str

    @classmethod
    def of(cls, secret: str) -> HashedSecret:
        return cls(secret[:2], len(secret), digest(secret))

    def find_in(self, text: str) -> str:
        position = text.find(self.start)
        while position >= 0:
            candidate = text[position : position + self.length]
            if digest(candidate) == self.digest:
                return candidate
            position = text.find(self.start, position + 1)
        return ""


Mask = Union[str, HashedSecret]


def full_flag(name: str) -> str:
    """The secret flag that a name abbreviates, or else the name itself."""
    spelled = name.replace("_", "-")
    for flag, shortest in _ABBREVIATED.items():
        if flag.startswith(spelled) and spelled.startswith(shortest):
            return flag
    return name


def is_secret_flag(name: str) -> bool:
    return bool(_FLAG.search(full_flag(name)))


def is_api_key(name: str) -> bool:
    return bool(re.search(r"api[-_]?keys?$", name, re.IGNORECASE))


def is_secret_variable(name: str, value: str) -> bool:
    if mask_text(value) != value:
        return True
    is_switch_or_count = re.fullmatch(r"\d{0,3}|true|false", value, re.IGNORECASE)
    if is_switch_or_count or name.endswith(("_FILE", "_PATH", "_SOCK")):
        return False
    return bool(_VARIABLE.search(name.upper()))


def _mask_assigned(match: re.Match[str]) -> str:
    name, value = match.groups()
    has_only_a_space = name[-1] in " \t" and name[-2] not in "=:,"
    if value.lower() in _UNSET or (has_only_a_space and _is_prose(match)):
        return match[0]
    if value[0] in "'\"":
        return name + value[0] + MASK + value[0]
    if value[0] in "[{":
        return f"{name}'{MASK}'"
    return name + MASK


def _is_prose(match: re.Match[str]) -> bool:
    """Whether a name followed by a space is a word of a sentence and not a flag."""
    before = match.string[max(0, match.start() - 30) : match.start() + 4]
    return not re.search(r"(?:--[\w-]*|\s-hft)$", before)


def mask_text(text: str, secrets: Iterable[Mask] = ()) -> str:
    known = [secret if isinstance(secret, str) else secret.find_in(text) for secret in secrets]
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= SHORTEST_BARE_SECRET:
            text = text.replace(secret, MASK)
    lower = text.lower()
    if any(clue in lower for clue in _LEAD_CLUES):
        text = _AFTER_LEAD.sub(rf"\1{MASK}", text)
    if any(clue in lower for clue in _CLUES):
        text = _ASSIGNED.sub(_mask_assigned, text)
        text = _SHAPED.sub(MASK, text)
    return text


def mask_json(value: Any, secrets: Iterable[Mask] = ()) -> Any:
    if isinstance(value, dict):
        masked = {}
        for key, item in value.items():
            is_set = bool(item) and item != "{}"
            masked[key] = MASK if is_set and is_secret_flag(str(key)) else mask_json(item, secrets)
        return masked
    if isinstance(value, list):
        return [mask_json(item, secrets) for item in value]
    return mask_text(value, secrets) if isinstance(value, str) else value


def split_argv(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """A command line with its secrets masked, and those secrets by flag name. Further values get `name#2`."""
    masked: list[str] = []
    secrets: dict[str, str] = {}
    name = UNNAMED
    count = 0
    for word in argv:
        flag, equals, value = word.partition("=")
        variable = ASSIGNMENT.fullmatch(word)
        if variable and is_secret_variable(variable[2], variable[3]):
            secrets[f"env.{variable[2]}"] = variable[3]
            word = variable[1] + MASK
        elif word.startswith("-"):
            name = full_flag(flag.lstrip("-").replace("_", "-"))
            count = 0
            if equals and (is_secret_flag(name) or mask_text(value) != value):
                secrets[name] = value
                word = f"{flag}={MASK}"
        elif is_secret_flag(name) or mask_text(word) != word:
            count += 1
            numbered = name if count == 1 else f"{name}#{count}"
            secrets[numbered] = word
            word = MASK
        masked.append(mask_text(word))
    return masked, secrets


def mask_command(words: list[str]) -> list[str]:
    """Masks a stop_command or log_command, which can be any program and can hold a whole shell line."""
    masked, _ = split_argv(words)
    for position, word in enumerate(words):
        follows_flag = position > 0 and _CREDENTIAL.fullmatch(f"{words[position - 1]} {word}")
        if follows_flag or _CREDENTIAL.search(word):
            masked[position] = MASK
    return masked


def mask_options(words: list[str]) -> list[str]:
    """Masks a container's options, whose values can be settings themselves: `--log-opt=splunk-token=X`."""
    masked = mask_command(words)
    for position, (before, word) in enumerate(zip(["", *words], masked)):
        written = words[position]
        if _USER_AND_GROUP.fullmatch(written) or _USER_AND_GROUP.fullmatch(f"{before} {written}"):
            masked[position] = written
        elif before == "--creds":  # Podman's login to a registry
            masked[position] = MASK
        elif written.startswith("--creds="):
            masked[position] = f"--creds={MASK}"
        setting = re.fullmatch(r"(--[\w-]+=)?([A-Za-z][\w.-]*)=(.+)", word, re.DOTALL)
        if setting and MASK not in word and _is_secret_setting(setting[2], setting[3]):
            masked[position] = f"{setting[1] or ''}{setting[2]}={MASK}"
    return masked


def _is_secret_setting(name: str, value: str) -> bool:
    return is_secret_variable(re.sub(r"[.-]", "_", name.lstrip("+-")).upper(), value)


def _holds_secret_setting(text: str) -> bool:
    """A shell line, or a title that a process has given itself, can hold whole commands in one word."""
    words = text.split()
    return len(words) > 1 and _mask_settings(words) != words


def _mask_settings(words: list[str]) -> list[str]:
    masked = []
    for before, word in zip(["", *words], words):
        name, equals, value = word.partition("=")
        is_flag_value = re.fullmatch(r"-[\w.-]+", before) and not word.startswith("--")
        if (is_flag_value and _is_secret_setting(before, word)) or _holds_secret_setting(word):
            masked.append(MASK)
        elif equals and _is_secret_setting(name, value):
            masked.append(f"{name}={MASK}")
        else:
            masked.append(word)
    return masked


def mask_any_program(words: list[str]) -> list[str]:
    """Masks the command of a program whose flags are unknown. Any setting named like a secret counts as one."""
    return _mask_settings(mask_command(words))
