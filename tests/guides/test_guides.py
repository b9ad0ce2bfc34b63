"""Every step of every guide in docs/guides is done as written, and shows what the guide says."""

import contextlib
import tempfile

import pytest

from tests.guides.nodes import Site
from tests.guides.reader import Reader
from tests.guides.situations import SITUATIONS
from tests.guides.steps import GUIDES, read_sections
from tests.support.box import Box

SECTIONS = [section for guide in GUIDES for section in read_sections(guide)]
STEP_S = 120
LONG_STEP_S = 1200
# For time, CI leaves out what launches many times, and console steps that commands repeat.
OUTSIDE_CI = {
    "containers-and-nodes: A container, in the console",
    "demo: A first tour",
    "fix: Get it back first",
    "fix: Or find the cause and fix it",
    "launch: In the console",
    "pairing: In the console",
    "slowdown: In the console",
    "try-flags: In the console",
    "try-flags: With commands",
    "tune: In the console",
    "tune: With commands",
    "upgrade: Compare beside the live server",
}


def as_case(section):
    marks = [pytest.mark.outside_ci] if section.name in OUTSIDE_CI else []
    return pytest.param(section, id=section.name, marks=marks)


@pytest.fixture
def box():
    """In a folder with a short name, so that paths take about as much of the screen as in the guides."""
    folder = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
    with folder as root, contextlib.closing(Box(root)) as made:
        yield made


@pytest.fixture
def site(box):
    with contextlib.closing(Site(box)) as made:
        yield made


def test_what_is_left_out_of_ci_exists():
    assert {section.name for section in SECTIONS} >= OUTSIDE_CI


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("section", [as_case(section) for section in SECTIONS])
def test_the_steps_work_as_written(section, site, request):
    set_up = SITUATIONS.get(section.name) or SITUATIONS[section.guide.stem]
    set_up(site, request.getfixturevalue)
    step_s = LONG_STEP_S if section.name in OUTSIDE_CI else STEP_S
    with contextlib.closing(Reader(site, step_s)) as reader:
        reader.follow(section.steps)
