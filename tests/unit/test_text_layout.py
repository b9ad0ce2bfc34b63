"""Tables and wrapping."""

from servedeck.backends.measure.table import Table
from servedeck.tui.render.experiments import QueuedTrial, table_lines
from servedeck.tui.render.text import as_text, dim, length, table, wrapped

MARKUP = "[bold]x[/] :smile: [/oops]"


def test_columns_are_aligned_and_an_empty_one_takes_no_room():
    lines = table([[dim("run"), "", "state"], ["7", "", ("ready", "good")]], "><<", 40)
    assert as_text(lines) == " run  state\n   7  ready"
    assert ("run", "dim") in lines[0]
    assert ("ready", "good") in lines[1]


def test_only_the_named_columns_shrink_and_a_path_keeps_its_end():
    rows = [["model", "/models/team/big", "1,234"], ["note", "a rather long note", "5"]]
    assert as_text(table(rows, "<<>", 24, shrink=[1])) == " model  …team/big  1,234\n note   a rather…      5"
    assert as_text(table(rows, "<<>", 10, shrink=[1])) == " model  …big  1,234\n note   a r…      5"


def test_wide_characters_count_as_two_cells():
    assert [length(row) for row in table([["模型", "a"], ["x", "b"]], "><", 40)] == [8, 8]
    assert [length(row) for row in wrapped("模" * 8, 11)] == [11, 7]


def test_later_lines_are_indented_as_far_as_the_lead():
    assert as_text(wrapped("one two three\n\nfour", 11, lead=" · ")) == " · one two\n   three\n   four"
    assert wrapped("", 80) == []


def test_text_is_never_markup_or_an_escape():
    assert as_text(wrapped(f"\x1b[31m{MARKUP}", 80)) == f" {MARKUP}"
    assert as_text(table([[f"\x1b[31m{MARKUP}", "a\nb"]], "<<", 80)) == f" {MARKUP}  a b"


def test_trials_of_one_flag_keep_their_values_in_a_narrow_table():
    nothing_measured = Table("llm", None, (), "total_tok_s", ())
    queued = [QueuedTrial(f"max-running-requests {count}") for count in (8, 64)]
    rows = as_text(table_lines(nothing_measured, [], queued, 33)).splitlines()[1:]
    assert [row.split() for row in rows] == [["max-running-req…", "8", "queued"], ["max-running-re…", "64", "queued"]]
