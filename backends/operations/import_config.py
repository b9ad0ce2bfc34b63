"""A profile from an engine's own YAML file of flags. Other YAML is refused."""

import re
from pathlib import Path

from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.operations.import_engines import UnknownEngineError, engine_of_flags
from servedeck.backends.operations.importing import Imported, to_profile
from servedeck.profiles.errors import InputError
from servedeck.profiles.files import SAVE_AS_UTF8, nesting_error
from servedeck.profiles.values import Flags, flag_name, is_too_deep, snake

_FLAG = re.compile(r"[a-z][a-z\d-]*(\..+)?")
_TAKES_TABLE = re.compile(r".+-(config|overrides?|kwargs|args|params|prompt|scaling|modules|loras|paths|options)")
_USUAL_FLAG = re.compile(
    r"host|port|dtype|quantization|tokenizer|seed|revision|device|middleware|runner|task|api-key|hf-\S+|log-\S+"
    r"|(enable|disable|no|trust|skip|served|ssl|allowed?|limit|max|kv|mm|lora|tool|reasoning|schedule|stream)-.+"
    r"|.+-(parser|parallel-size|backend|config|dtype|template|format|policy|scheduling|dir|mode|kwargs|gb|timeout)"
)
_READABLE = (
    "It reads shell and sbatch scripts, Compose files, systemd units, Kubernetes manifests, sparkrun recipes, "
    "llama-swap configs, and an engine's own file of flags."
)


def from_config(text: str, engine: str | None) -> Imported:
    document = read_yaml(text, "")
    flags = {name: value for name, value in document.items() if value is not None}
    unknown = [name for name in document if not _is_known(name)]
    foreign = [name for name, value in document.items() if not _may_be_flag(name, value)]
    if foreign or len(unknown) > len(document) * (0.75 if engine else 0.5):
        keys = ", ".join(name[:40] for name in (foreign or unknown)[:5])
        raise InputError(
            f"It is neither a launch file nor an engine's config: no engine has the flags {keys}.", _READABLE
        )
    engine = engine or engine_of_flags(flags)
    if not engine:
        choices = " or ".join(f"--engine {name}" for name, one in ENGINES.items() if one.flags.config_flag)
        raise UnknownEngineError("Its keys do not show which engine it is for.", f"Add {choices}.")
    notes = [f"{name} has no value, and was left out." for name in document if name not in flags]
    if unknown:
        notes.insert(0, f"Taken as flags, though servedeck does not know them: {', '.join(unknown)}.")
    return to_profile({"engine": engine, "flags": flags}, notes)


def _may_be_flag(name: str, value: object) -> bool:
    has_table = isinstance(value, dict) or (isinstance(value, list) and any(isinstance(one, dict) for one in value))
    return bool(_FLAG.fullmatch(name)) and (not has_table or bool(_TAKES_TABLE.fullmatch(name)))


def _is_known(name: str) -> bool:
    """Whether it looks like an engine's flag. No node is at hand here, so there is no catalog to ask."""
    for engine in ENGINES.values():
        rules = engine.flags
        if rules.config_flag and (rules.field(name) in rules.defaults or name in rules.syntax.aliases):
            return True
        if rules.telltale_flags and rules.telltale_flags.fullmatch(snake(name)):
            return True
    return bool(_USUAL_FLAG.fullmatch(name))


def read_yaml(text: str, path: Path | str) -> Flags:
    """An engine's file of flags. A key with no value is None."""
    import yaml

    from servedeck.profiles.importing.yaml_nodes import readable, syntax_error

    lead = f"{path}: " if path else ""
    try:
        document = yaml.safe_load(readable(text))
    except yaml.YAMLError as error:
        line, problem, advice = syntax_error(error, text)
        raise InputError(f"{path}:{line}: {problem}." if path else f"line {line}: {problem}.", advice) from None
    except ValueError as error:
        raise InputError(f"{lead}a date or number cannot be read: {error}.", "Put it in quotes.") from None
    except RecursionError:
        raise nesting_error(path or "YAML") from None
    if is_too_deep(document):
        raise nesting_error(path or "YAML")
    if readable(text) != text and "\ufffd" in str(document):
        raise InputError(f"{lead}a value is not UTF-8 text.", SAVE_AS_UTF8)
    if not isinstance(document, dict) or not document:
        raise InputError(f"{lead}an engine's config is a mapping of flag names to values.")
    return {flag_name(str(key)): value for key, value in document.items()}
