"""Which editor opens a profile."""

import pytest

from servedeck.backends.operations.local_tools import edit_file
from servedeck.profiles.errors import ServedeckError


async def test_a_blank_variable_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("VISUAL", " ")
    monkeypatch.setenv("EDITOR", "touch")
    await edit_file(tmp_path / "llm.toml")
    assert (tmp_path / "llm.toml").exists()


async def test_an_unclosed_quote_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("VISUAL", "'my editor")
    with pytest.raises(ServedeckError, match="VISUAL is not a command"):
        await edit_file(tmp_path / "llm.toml")
