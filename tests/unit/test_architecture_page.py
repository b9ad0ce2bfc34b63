"""docs/architecture.md names only files that exist, and leaves out no folder."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "architecture.md").read_text()


def named_paths():
    """A section whose heading names a folder gives its paths from there."""
    for section in re.split(r"(?m)^#+ ", PAGE):
        heading, _, text = section.partition("\n")
        folder = re.search(r"under `(.+)`", heading)
        base = ROOT / folder[1] if folder else ROOT
        yield from (base / path for path in re.findall(r"(?<!engine's )`([\w/]+(?:\.py|/))`", text))


def test_every_named_file_exists():
    paths = list(named_paths())
    assert len(paths) > 50
    assert [str(path.relative_to(ROOT)) for path in paths if not path.exists()] == []


def test_every_folder_of_the_backends_and_the_agent_is_named():
    named = {folder for path in named_paths() for folder in (path, path.parent)}
    packages = [*ROOT.glob("backends/*/__init__.py"), *ROOT.glob("backends/agent/*/__init__.py")]
    assert [str(file.parent.relative_to(ROOT)) for file in packages if file.parent not in named] == []
