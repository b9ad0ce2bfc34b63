"""Reads a guide's numbered steps: what the reader does, and what the guide says that they will then see.

A step's first sentence holds its actions: "run `COMMAND`", "press `KEY`" and "type `TEXT`". An `sh` block is a command
too, and a `toml` block is saved under the path in "save this as `PATH`". Words in double quotes and the lines of a
`text` block must then appear in the terminal; a block's figures may differ. A command must exit with 0, unless a step
names its "exit status".
A step that begins with "Alice:" or "Bob:" is done in that operator's terminal.
"""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from tests.support.rigs import REPOSITORY

GUIDES = sorted((REPOSITORY / "docs" / "guides").glob("*.md"))
STEP = re.compile(r"^\d+\. (.*\n(?:(?: {3,}.*)?\n)*)", re.MULTILINE)
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```\n", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"`([^`]+)`")
ACTION = re.compile(r"\b(run|press|type|save this as) `([^`]+)`(?: until [^\"]*\"([^\"]+)\")?", re.IGNORECASE)
FIRST_SENTENCE = re.compile(r"(?:`[^`]*`|[^.`]|\.(?! ))*")
FIGURE = re.compile(r"(?<![\w=.,/:-])[+-]?\d+(?:[.,:-]\d+)*")


@dataclass(frozen=True)
class Action:
    verb: str
    text: str
    until: str = ""
    """The key is pressed again until exactly these words are shown."""
    file_content: str = ""


@dataclass(frozen=True)
class Quote:
    """Words of the screen. Wrapping and frames make no difference, and `...` stands for any text."""

    text: str
    figures_may_differ: bool = False
    """Not a number that is part of a word, a path or an edit, as in `box1/3` or `tp-size=4`."""

    def is_in(self, screen):
        patterns = []
        for piece in _plain(self.text).split("..."):
            words = FIGURE.split(piece.strip()) if self.figures_may_differ else [piece.strip()]
            patterns.append(r"[+-]?\d[\d.,:-]*".join(map(re.escape, words)))
        return bool(re.search(".*?".join(patterns), _plain(screen)))


def _plain(text):
    return " ".join(text.replace("│", " ").split())


@dataclass(frozen=True)
class Step:
    title: str
    operator: str
    actions: list[Action]
    quotes: list[Quote]
    exit_status: int | None


@dataclass(frozen=True)
class Section:
    """The steps under one heading. Each section starts from the situation that the guide's first lines describe."""

    guide: Path
    heading: str
    steps: list[Step]

    @property
    def name(self):
        return f"{self.guide.stem}: {self.heading}"


def read_step(text):
    prose = " ".join(BLOCK.sub("", text).split())
    blocks = {"sh": [], "toml": [], "text": []}
    for language, content in BLOCK.findall(text):
        assert language in blocks, f"Nothing checks a block of {language!r}: {prose}"
        blocks[language].append(textwrap.dedent(content))

    actions = []
    for verb, argument, until in ACTION.findall(FIRST_SENTENCE.match(prose)[0]):
        if verb.lower() == "save this as":
            actions.append(Action("save", argument, file_content=blocks["toml"].pop(0)))
        else:
            actions.append(Action(verb.lower(), argument, until))
    for block in blocks["sh"]:
        actions += [Action("run", line) for line in re.sub(r"\\\n *", "", block).splitlines()]
    assert actions, f"This step does nothing: {prose}"
    assert not blocks["toml"], f"This step does not save its file: {prose}"
    assert set(commands_in(prose)) <= {action.text for action in actions}, f"A command is not run: {prose}"

    quotes = [Quote(words) for words in re.findall(r'"([^"]+)"', CODE.sub("", prose))]
    for block in blocks["text"]:
        quotes += [Quote(line, figures_may_differ=True) for line in block.splitlines() if line.strip(" .")]
    operator = re.match(r"(Alice|Bob):", prose)
    status = re.search(r"exit status (?:is )?(\d+)", prose)
    return Step(prose, operator[1].lower() if operator else "ops", actions, quotes, int(status[1]) if status else None)


def commands_in(prose):
    return [code for code in CODE.findall(prose) if re.match(r"servedeck\s", code)]


def read_sections(guide):
    text = guide.read_text()
    outside_steps = STEP.sub("", text)
    assert "```" not in outside_steps, f"{guide.name} has a block outside its steps, where no test reads it"
    assert not commands_in(outside_steps), f"{guide.name} has a command outside its steps, where no test runs it"
    sections = []
    for part in re.split(r"^#+ ", text, flags=re.MULTILINE):
        if steps := [read_step(step) for step in STEP.findall(part)]:
            sections.append(Section(guide, part.partition("\n")[0], steps))
    assert sections, f"{guide.name} has no steps"
    return sections
