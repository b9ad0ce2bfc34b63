"""YAML with the line of each value, and with every value as the text that was typed."""

import re
from dataclasses import dataclass

import yaml

from servedeck.profiles.errors import InputError
from servedeck.profiles.files import SAVE_AS_UTF8, pasting_advice
from servedeck.profiles.importing import unknowns

_MOST_MERGES = 100
_NO_TEXT = re.compile("[\0\ud800-\udfff\ufffd]")


@dataclass(frozen=True)
class Item:
    """A YAML value, which may be missing. Asking for a type that it does not have gives an empty result."""

    node: yaml.Node | None = None
    line: int = 0
    """The line of its key, or its own if it has no key."""

    def __bool__(self) -> bool:
        return self.node is not None and self.node.tag != "tag:yaml.org,2002:null"

    @property
    def is_text(self) -> bool:
        return bool(self) and isinstance(self.node, yaml.ScalarNode)

    @property
    def is_table(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def text(self) -> str:
        if not (self.node and self.is_text):
            return ""
        if _NO_TEXT.search(self.node.value):
            raise InputError(f"line {self.line}: a value is not UTF-8 text.", SAVE_AS_UTF8)
        return unknowns.with_placeholders_marked(self.node.value, self.line)

    @property
    def text_line(self) -> int:
        """Where its text begins, which for a block is below the key."""
        if not isinstance(self.node, yaml.ScalarNode):
            return self.line
        return int(self.node.start_mark.line) + (2 if self.node.style in ("|", ">") else 1)

    @property
    def is_boolean(self) -> bool:
        """True or false with no quotes. As in YAML 1.2, `yes` and `on` are text."""
        has_tag = self.node is not None and self.node.tag == "tag:yaml.org,2002:bool"
        return has_tag and self.text.lower() in ("true", "false")

    @property
    def is_true(self) -> bool:
        return self.text.lower() in ("true", "yes", "on")

    @property
    def items(self) -> list["Item"]:
        """A single value counts as a list of one."""
        if isinstance(self.node, yaml.SequenceNode):
            return [Item(node, node.start_mark.line + 1) for node in self.node.value]
        return [self] if self.is_text else []

    @property
    def table(self) -> dict[str, "Item"]:
        """Its keys and values, including those that `<<` merges in."""
        table: dict[str, Item] = {}
        sources = [self.node]
        for source in sources:
            own = {}
            for key, value in source.value if isinstance(source, yaml.MappingNode) else ():
                if key.value != "<<":
                    own[Item(key).text] = Item(value, key.start_mark.line + 1)
                elif len(sources) < _MOST_MERGES:
                    sources += value.value if isinstance(value, yaml.SequenceNode) else [value]
            table = own | table
        return table

    def get(self, *keys: str) -> "Item":
        item = self
        for key in keys:
            item = item.table.get(key, Item())
        return item


def readable(text: str) -> str:
    """Replaces bytes that are not UTF-8. PyYAML refuses them even in a comment, where they do no harm."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def syntax_error(error: yaml.YAMLError, text: str) -> tuple[int, str, str]:
    """Returns the error's line, the problem, and advice."""
    mark = getattr(error, "problem_mark", None)
    line = mark.line + 1 if mark else 1
    problem = getattr(error, "problem", None) or "not YAML"
    advice = next(filter(None, map(pasting_advice, text.split("\n")[:line])), "")
    if not advice and r"'\t'" in problem:
        advice = "YAML does not allow a tab there; use spaces."
    if not advice and "{{" in text:
        advice = "If it is a template, import what it renders to, such as the output of `helm template`."
    return line, problem, advice


def documents(text: str) -> list[Item]:
    try:
        nodes = list(yaml.compose_all(readable(text), yaml.SafeLoader))
    except yaml.YAMLError as error:
        line, problem, advice = syntax_error(error, text)
        raise InputError(f"line {line}: {problem}.", advice) from None
    return [item for node in nodes if (item := Item(node, node.start_mark.line + 1))]
