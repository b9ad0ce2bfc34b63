"""The user's configuration file: named nodes, groups and a few settings."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from servedeck.profiles.errors import InputError
from servedeck.profiles.files import parse_toml, read_text
from servedeck.profiles.misplaced import is_valid, table_keys
from servedeck.profiles.model import Command, Names, Version
from servedeck.profiles.problems import describe_problems


class NodeConfig(BaseModel):
    """How one named node is reached."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    ssh: str = ""
    command: Command = []
    url: str = ""
    api_key_env: str = ""
    python: str = ""
    state_dir: str = ""
    address: str = ""


class Config(BaseModel):
    """All of config.toml."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Version = 1
    nodes: dict[str, NodeConfig] = {}
    groups: dict[str, Names] = {}
    on_ready: Command = []
    on_failed: Command = []
    ignore_env: Names = []


def read_config(path: Path) -> Config:
    text = read_text(path)
    document = parse_toml(text, path)
    misplaced = [
        key.problem(path)
        for key in table_keys(text, document)
        if key.name not in document and is_valid(Config, {key.name: key.value})
    ]
    if misplaced:
        raise InputError("\n".join(misplaced), "Correct the file. A group or node of that name needs quotes.")
    try:
        return Config.model_validate(document)
    except ValidationError as error:
        problems = describe_problems(error, path, text, [*Config.model_fields, *NodeConfig.model_fields])
        raise InputError("\n".join(problems), "Correct the file.") from None
