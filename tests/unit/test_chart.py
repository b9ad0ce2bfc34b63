"""A chart's picture says what its values do."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servedeck.tui.render.chart import LABEL_WIDTH, Chart, Point, Series, chart_lines, time_at_column
from servedeck.tui.render.text import as_text, length
from servedeck.tui.render.traffic_charts import count_label

START = 1_771_999_200  # on the hour


def chart_of(values, is_area=True, **more):
    points = tuple(Point(START + 60 * n, START + 60 * (n + 1), v) for n, v in enumerate(values) if v is not None)
    series = Series("rate", "area", points, is_area)
    return Chart("Rate", (series,), START, START + 60 * len(values), 0, count_label, "nothing", **more)


def plot_of(chart, columns, rows):
    lines = as_text(chart_lines(chart, LABEL_WIDTH + 1 + columns, rows + 1)).splitlines()
    return [line[LABEL_WIDTH + 1 :].ljust(columns) for line in lines[:-1]]


def test_heights_follow_the_scale_and_zero_differs_from_unknown():
    assert plot_of(chart_of([1000, 500, 250, 0, None]), columns=5, rows=2) == ["█    ", "██▄▁ "]


def test_the_scale_and_the_axis_are_labelled_on_the_nodes_clock():
    chart = chart_of([1900] * 30)
    lines = as_text(chart_lines(Chart(**{**vars(chart), "utc_offset": 7200}), LABEL_WIDTH + 61, 7)).splitlines()
    assert [line[:LABEL_WIDTH].strip() for line in lines] == ["2k", "", "", "1k", "", "", "0"]
    assert lines[-1].index("08:10") + 2 == LABEL_WIDTH + 1 + 20


def test_a_line_keeps_a_spike_that_is_narrower_than_a_column():
    top, *_ = plot_of(chart_of([1] * 50 + [100] + [1] * 49, is_area=False), columns=10, rows=4)
    assert top[:5].isspace() and not top[5].isspace() and top[6:].isspace()


def test_the_limit_the_cursor_and_the_marks_are_where_their_values_are():
    chart = chart_of([None] * 9 + [80], limit=50, cursor=START + 150, marks=((START + 330, "bad"),))
    assert plot_of(chart, columns=10, rows=4)[1] == "╌╌│╌╌╌╌╌╌█"
    assert as_text(chart_lines(chart, LABEL_WIDTH + 11, 5)).splitlines()[-1].index("▲") == LABEL_WIDTH + 1 + 5
    assert time_at_column(chart, LABEL_WIDTH + 1 + 2, LABEL_WIDTH + 11) == pytest.approx(START + 150)


@given(
    st.lists(st.none() | st.floats(0, 1e9), min_size=1, max_size=40),
    st.booleans(),
    st.integers(LABEL_WIDTH + 2, 120),
    st.integers(2, 20),
)
def test_any_values_fill_the_room_exactly(values, is_area, width, height):
    lines = chart_lines(chart_of([v and round(v, 3) for v in values], is_area), width, height)
    assert [length(line) for line in lines] == [width] * height
