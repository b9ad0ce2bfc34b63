"""The reading of guides lets nothing escape, and its comparison can fail."""

import re

import pytest

from tests.guides.situations import SITUATIONS
from tests.guides.steps import GUIDES, Action, Quote, read_sections
from tests.support.rigs import REPOSITORY

README = REPOSITORY / "README.md"


def sections_of(tmp_path, text):
    guide = tmp_path / "guide.md"
    guide.write_text(f"# A guide\n\n{text}\n")
    return read_sections(guide)


def test_every_guide_has_a_situation_and_is_in_the_readme():
    names = {guide.stem for guide in GUIDES}
    assert names == {name.partition(":")[0] for name in SITUATIONS}
    assert names == set(re.findall(r"docs/guides/([\w-]+)\.md", README.read_text()))


def test_a_step_gives_its_actions_quotes_and_exit_status(tmp_path):
    text = """1. Bob: run `servedeck ask "Hi. You?"`, then press `q`. You see "one
   two", and can press `x`. The exit status is 4.

   ```text
   three
   ...
   ```"""
    ((step,),) = [section.steps for section in sections_of(tmp_path, text)]
    assert step.actions == [Action("run", 'servedeck ask "Hi. You?"'), Action("press", "q")]
    assert step.quotes == [Quote("one two"), Quote("three", figures_may_differ=True)]
    assert (step.operator, step.exit_status) == ("bob", 4)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("1. Press `q`.\n\n```sh\nservedeck status\n```", "a block outside its steps"),
        ("1. Press `q`.\n\nOr use `servedeck status`.", "a command outside its steps"),
        ("1. Press `q`. Or use `servedeck status`.", "A command is not run"),
        ("1. Press `q`.\n\n   ```bash\n   servedeck status\n   ```", "Nothing checks a block"),
        ("1. Press `q`.\n\n   ```toml\n   a = 1\n   ```", "does not save its file"),
        ("1. Hit `q`.", "does nothing"),
        ("Only words.", "has no steps"),
    ],
)
def test_what_no_test_would_run_is_refused(tmp_path, text, complaint):
    with pytest.raises(AssertionError, match=complaint):
        sections_of(tmp_path, text)


@pytest.mark.parametrize(
    ("quote", "screen", "expected"),
    [
        ("It serves 8 streams at 1,200 tok/s", "│ It serves 12 streams │\n│ at 980.5 tok/s │", True),
        ("stop ... start", "stop the old one\nstart the new one", True),
        ("01-02 03:01  limit broken", "11-30 03:01 limit broken", True),
        ("start ... stop", "stop the old one\nstart the new one", False),
        ("B is faster", "B is slower", False),
        ("tp-size=4", "tp-size=2", False),
        ("on box1", "on box2", False),
        ("8 streams", "no streams", False),
    ],
)
def test_in_a_block_only_figures_and_wrapping_may_differ(quote, screen, expected):
    assert Quote(quote, figures_may_differ=True).is_in(screen) is expected


def test_words_in_quotes_keep_their_figures():
    assert not Quote("run 3 READY").is_in("run 1 READY")
