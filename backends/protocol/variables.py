"""Which of a process's variables may be shown. No list of secret names is complete, so the rest are hidden."""

from __future__ import annotations

import functools
import os
import re

from servedeck.backends.protocol.masking import MASK, is_secret_variable

LOGIN_VARIABLES = re.compile(
    r"(SSH_|XDG_|LC_|TMUX|TERM|DBUS_|BASH_|SERVEDECK_|LESS|VSCODE_|SUDO_|MOTD_|_)\w*"
    r"|PWD|OLDPWD|SHLVL|SHELL|LS_COLORS|LOGNAME|USER|MAIL|DISPLAY|COLORTERM|PS1|LINES|COLUMNS|STY|WINDOW"
    r"|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID|VIRTUAL_ENV_PROMPT"
)
"""These differ from one login to the next, and are left out of every record."""
ENGINE_VARIABLES = re.compile(
    r"(SGL|SGLANG|VLLM|LLAMA|GGML|NCCL|CUDA|TORCH|PYTORCH|TRITON|FLASHINFER|HF|OMP|GLOO|UCX|MC|NIXL|NVSHMEM|LD)(_|DYNAMO)\w*"
    r"|HUGGING_?FACE_\w+|PYTHONPATH|(?i:\w+_proxy)"
)
"""These can change how an engine behaves."""
_SYSTEM_VARIABLES = re.compile(
    r"(NVIDIA|MKL|KMP|GOMP|RUST|MASTER|OPENBLAS|TORCHINDUCTOR|TRANSFORMERS|TOKENIZERS)_\w+"
    r"|(CUBLAS|CUDNN|HIP|ROCR|HSA|FI|CONDA)_\w+|PYTHON\w+"
    r"|\w*PATH|\w+_(HOME|DIR|ROOT|VERSION|PORT)|HOME|TMPDIR|VIRTUAL_ENV|LANG|LANGUAGE|TZ|HOSTNAME|CC|CXX|EDITOR|PAGER"
)
_SWITCH = re.compile(r"\d{0,3}|true|false|on|off|yes|no", re.IGNORECASE)
_LOOKS_LIKE_CREDENTIAL = re.compile(r"@|(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20}")


def _is_path(value: str) -> bool:
    """A key in base64 can begin with a slash too, so the path must exist."""
    parts = [part for part in value.split(":") if part]
    return all(part.startswith("/") for part in parts) and any(map(os.path.exists, parts))


@functools.lru_cache(maxsize=4096)
def is_harmless(name: str, value: str) -> bool:
    if is_secret_variable(name, value):
        return False
    if _SWITCH.fullmatch(value):
        return True
    if ENGINE_VARIABLES.fullmatch(name) or _SYSTEM_VARIABLES.fullmatch(name):
        return value.startswith(("/", "file://")) or not _LOOKS_LIKE_CREDENTIAL.search(value) or _is_path(value)
    return _is_path(value)


def login_variables_among(env: dict[str, str], names: list[str]) -> dict[str, str]:
    """Picks the login variables out of `names`. `shown` drops these unless they are passed as `written`."""
    return {name: env[name] for name in names if name in env and LOGIN_VARIABLES.fullmatch(name)}


def shown(env: dict[str, str], written: dict[str, str] | None = None) -> dict[str, str]:
    """An environment as it may leave the node: login variables are dropped, and doubtful values are masked.

    A variable that the user has `written` in a profile is masked only if it is plainly a secret.
    """
    result = {}
    for name, value in env.items():
        if (written or {}).get(name) == value:
            result[name] = MASK if is_secret_variable(name, value) else value
        elif not LOGIN_VARIABLES.fullmatch(name):
            result[name] = value if is_harmless(name, value) else MASK
    return result
