"""Every key acts or says why not, and the mouse does what people expect."""

import ast
import asyncio
import re
from dataclasses import replace

import pytest
from textual import events
from textual.widgets import Input

from servedeck.backends.nodes.node import Node
from servedeck.tui import keymap
from servedeck.tui.main_screen import MainScreen
from servedeck.tui.panes import pane_class
from servedeck.tui.render import gpu_panel
from tests.support import still_cluster
from tests.support.memory.node import PORT
from tests.support.restarting import up
from tests.support.rigs import REPOSITORY
from tests.support.waiting import until


@pytest.fixture
async def serving(cluster, memory_console):
    await up(cluster.fleet)
    return memory_console


def test_every_key_has_its_method_and_is_in_the_manual():
    manual = (REPOSITORY / "docs" / "keys.md").read_text()
    owners = [("Everywhere", MainScreen, keymap.EVERYWHERE)]
    owners += [(name, pane_class(name), keys) for name, keys in keymap.OF_PANE.items()]
    for name, owner, keys in owners:
        for key in keys:
            assert callable(getattr(owner, f"action_{key.action}"))
            assert f"| {name} | `{key.name}` | {key.help} |" in manual
    for pane, names in keymap.FOOTER.items():
        assert set(names.split()) <= {key.name for key in keymap.keys_on(pane)}


def test_no_private_member_of_textual_is_used_or_replaced_but_the_crash_handler(memory_console):
    import textual

    theirs = set()
    for path in [
        *(REPOSITORY / textual.__path__[0]).glob("*.py"),
        *(REPOSITORY / textual.__path__[0]).glob("[dw]*/*.py"),
    ]:
        if path.stem in (
            "app",
            "screen",
            "widget",
            "dom",
            "message_pump",
            "scroll_view",
            "command",
            "_input",
            "driver",
            "linux_driver",
        ):
            theirs |= set(re.findall(r"(?:self\.|def |^    )(_[a-z]\w*)", path.read_text(), re.MULTILINE))
    used = set()
    for path in (REPOSITORY / "tui").rglob("*.py"):
        tree = ast.parse(path.read_text())
        subclasses = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node.bases]
        for node in (inner for subclass in subclasses for inner in ast.walk(subclass)):
            used.add(getattr(node, "attr", None) if isinstance(node, ast.Attribute) else getattr(node, "name", None))
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("textual"):
                assert not re.search(r"[. ]_", f"{node.module} {' '.join(name.name for name in node.names)}"), path
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                assert ast.unparse(node.value) in ("self", "os"), f"{path}: {ast.unparse(node)}"
    assert "_driver" in theirs and used & theirs == {"_handle_exception"}


async def test_a_burst_of_keys_reaches_each_screen_in_turn(serving):
    async with serving() as operator:
        await operator.see("READY")
        await operator.press(
            "2", "a", *"max-running-requests=64", "enter", "e", *"128", "enter", ":", *"save", "enter", "R"
        )
        await operator.see("Restart llm", "max-running-requests unset → 128")
        assert operator.app.session.fleet.profiles.load("llm").profile.flags["max-running-requests"] == 128


@pytest.mark.parametrize("keys", [["C"], ["4", "enter"]])
async def test_keys_wait_for_a_dialog_that_needs_a_slow_nodes_answer(serving, monkeypatch, keys):
    ask_at_once = Node.ask

    async def ask_slowly(*arguments):
        await asyncio.sleep(0.1)
        return await ask_at_once(*arguments)

    async with serving() as operator:
        await operator.see("READY")
        await until(lambda: operator.app.session.archive.is_loaded)
        monkeypatch.setattr(Node, "ask", ask_slowly)
        await operator.press(*keys, "2")
        assert operator.in_dialog and operator.app.main.pane_name != "Profile"


async def test_an_input_in_a_pane_gets_its_keys(serving):
    async with serving() as operator:
        await operator.see("READY")
        field = Input()
        await operator.app.main.pane.mount(field)
        operator.app.main.set_focus(field)
        await operator.press(*"q2RX")
        assert (field.value, operator.in_dialog, operator.app.main.pane_name) == ("q2RX", False, "Live")


async def test_a_key_that_cannot_act_says_why(serving):
    async with serving() as operator:
        await operator.see("READY")
        for keys, why in [
            (["G"], "has not failed"),
            (["enter"], "There is no fix to stage"),
            (["ctrl+z"], "cannot be suspended"),
            (["K"], "It works on Bench."),
            (["]"], "is the only node"),
            (["s"], "There is no other server"),
            (["B"], "Stage an edit first"),
            (["w"], "Nothing is staged"),
            (["u"], "no earlier good run"),
            (["5", "K"], "Nothing has been measured here yet"),
            (["Q"], "Q then queues it"),
            (["3", "n"], "Press / to search first"),
        ]:
            await operator.press(*keys)
            await operator.see(why)


async def test_escape_clears_the_profile_filter(serving):
    async with serving() as operator:
        await operator.see("READY")
        await operator.press("2", "/", *"port", "enter")
        await operator.see("filter: port", absent="model-path")
        await operator.press("escape")
        await operator.see("model-path", absent="filter: port")


async def test_cancelling_its_dialog_keeps_a_filter_and_a_search(serving, cluster):
    cluster.local.runs[1].log += "a line to look for\n"
    async with serving() as operator:
        await operator.see("READY")
        await operator.press("2", "/", *"port", "enter", "/", *"tp", "escape")
        await operator.see("filter: port", absent="Filter the flags")
        await operator.press("3", "/", *"look", "enter", "/", *"other", "escape")
        await operator.see("· /look", absent="Search the log")


async def test_quitting_asks_only_while_edits_would_be_lost_and_in_a_dialog_too(serving):
    async with serving() as operator:
        await operator.see("READY")
        left = []
        operator.app.exit = lambda: left.append(True)
        await operator.press("2", "a", *"env.A=1", "enter", "a", *"half", "ctrl+q")
        await operator.see("The staged edits of llm would be lost")
        await operator.press("escape")
        await operator.see("Add a flag", "half")
        await operator.press("escape", "q")
        assert not left
        await operator.press("q")
        assert len(left) == 1
        await operator.press("0", "q", "e", "w")
        await operator.see("Wrote", "Profile llm")
        await operator.press("q")
        assert len(left) == 2


async def test_help_opens_on_the_keys_of_the_pane(serving):
    async with serving(size=(80, 23)) as operator:
        await operator.press("3", "?")
        assert operator.words().startswith("Keys Log pane / Search the log")


async def test_tab_completes_a_path_on_the_node(serving, cluster):
    cluster.local.paths = ["/models/large-a/", "/models/large-b/", "/models/small/"]
    async with serving() as operator:
        await operator.see("READY")
        await operator.press("2", "e", *"/models/l", "tab")
        await operator.see("/models/large- ", "large-a/ large-b/")
        await operator.press("b", "tab", "enter")
        await operator.see("model-path /models/large-b/ /models/small STAGED")


async def test_a_pasted_wrapper_asks_for_its_engine(serving):
    async with serving() as operator:
        await operator.see("READY")
        operator.app.post_message(events.Paste("./serve.sh --model /m --port 8001"))
        await operator.see("Which engine")
        await operator.press(*"vllm", "enter")
        await operator.see("Import warnings")
        await operator.press("escape")
        await operator.see("vLLM · not saved", "port 8001")


async def test_a_benchmark_asks_first_where_there_is_traffic(serving, cluster):
    async with serving() as operator:
        await operator.see("READY")
        await operator.app.session.node.connected()
        cluster.local.runs[1].serve(requests=3, tok_s=90)
        cluster.local.advance(2)
        await operator.see("3 running")
        await operator.press("b")
        await operator.see("Benchmark a server that is in use?", "has 3 requests")
        await operator.press("escape")
        assert operator.app.jobs.current is None


async def test_an_error_while_drawing_shows_in_its_panel_and_the_rest_goes_on(serving, cluster, monkeypatch):
    monkeypatch.setattr(gpu_panel, "gpu_rows", lambda view, width: 1 / 0)
    async with serving() as operator:
        await operator.see("READY", "GPUs This cannot be drawn", "ZeroDivisionError", "Traffic")
        cluster.local.advance(3)
        await operator.press("2")
        await operator.see("model-path")
        assert len(operator.app.drawing_errors) == 1
        operator.app.drawing_errors.clear()


async def test_freezing_keeps_the_screen_and_a_slow_refresh_still_answers_keys(serving, cluster):
    async with serving(refresh_s=3600) as operator:
        await operator.app.session.node.connected()
        for key, text in (
            ("2", "model-path"),
            ("3", "fired up"),
            ("4", "Runs of llm"),
            ("7", "15 min"),
            ("1", "READY"),
        ):
            await operator.press(key)
            await operator.see(text, absent="Loading")
        await operator.freeze()
        await operator.let_fail(cluster.local.runs[1])
        await operator.see("READY")
        await operator.press("f")
        await operator.see("FAILED", absent="FROZEN")


async def test_clicks_reach_tabs_rows_the_footer_and_a_dialogs_keys(serving):
    async with serving() as operator:
        await operator.see("READY")
        await operator.click("Profile")
        await operator.click("port ", times=2)
        await operator.see(f"port {PORT}", "enter accept")
        await operator.click("cancel")
        await operator.click("unset")
        await operator.see(f"port - {PORT} STAGED")
        await operator.click("help")
        await operator.see("Profile pane")


async def test_a_click_chooses_a_fix(cluster, memory_console):
    await still_cluster.set_up(cluster)
    async with memory_console("b") as operator:
        await operator.see("Fixes")
        second = operator.app.session.server.report.fixes[1]
        await operator.click(second.why[:25])
        await operator.click("stage fix")
        await operator.see("Staged. R starts", f"with {', '.join(second.edits)}.")


def _mouse(kind, x, y):
    return kind(None, x, y, 0, 0, 1, False, False, False)


async def test_dragged_text_is_copied_and_the_wheel_and_the_scrollbar_pause_the_log(serving, cluster):
    cluster.local.runs[1].log += "".join(f"line number {number} [bold]\n" for number in range(200))
    async with serving(size=(80, 23)) as operator:
        app = operator.app
        await operator.press("3")
        x, y = await operator.place_of("number 198")
        for kind, place in (
            (events.MouseDown, (x, y)),
            (events.MouseMove, (x + 9, y + 1)),
            (events.MouseUp, (x + 9, y + 1)),
        ):
            app.post_message(_mouse(kind, *place))
        await until(lambda: app.clipboard)
        assert re.fullmatch(r"number 198 \[bold\]\n +\d+ +line number 199", app.clipboard)
        app.post_message(_mouse(events.MouseScrollUp, x, y))
        await operator.see("paused", absent="number 199")
        cluster.local.runs[1].log += "a later line\n"
        cluster.local.changed()
        await operator.press("end")
        await operator.see("following", "a later line")
        await operator.pilot.click(offset=(78, 4))
        await operator.see("paused", absent="a later line")


async def test_a_resize_keeps_the_highlight_the_scroll_and_a_half_typed_edit(serving, cluster):
    cluster.local.runs[1].log += "".join(f"line number {number}.\n" for number in range(200))
    async with serving(size=(160, 47)) as operator:
        await operator.see("READY")
        await operator.press("3", "/", *"number 100.", "enter", "/", *"half")
        for size in ((80, 23), (40, 10), (160, 47), (80, 23)):
            await operator.pilot.resize_terminal(*size)
        await operator.see("half")
        await operator.press("escape")
        await operator.see("number 100.")


async def test_history_has_a_cursor_spans_and_events(cluster, memory_console):
    await still_cluster.set_up(cluster)
    async with memory_console(size=(160, 47)) as operator:
        await operator.see("READY")
        await operator.press("7")
        await operator.see("Wed Feb 25 06:00 to 06:30", "Run 2")
        await operator.press("left")
        await operator.see("Wed Feb 25 05:30 to 06:00")
        await operator.press("N", "N")
        await operator.see("Tue Feb 24 22:00 to 22:30")
        await operator.press("+", "+")
        await operator.see("Feb 24 21:34 to Feb 24 22:34", "22:03 to 22:04")
        await operator.press(*"-----")
        await operator.see("30 days is the longest span.")
        await operator.press("end", *"+++++")
        await operator.see("06:23:10 to 06:23:20")
        await operator.pilot.click(offset=(10, 8))
        await operator.see("06:08:30 to 06:08:40")
        await operator.click("6 hours")
        await operator.see("06:05 to 06:10")


async def test_a_small_screen_shows_the_gravest_event_of_a_step_and_steps_through_the_others(cluster, memory_console):
    await still_cluster.set_up(cluster)
    crash = cluster.local.events[-1]
    cluster.local.events += [
        replace(crash, time=crash.time + seconds, kind=kind, message=message)
        for seconds, kind, message in ((1, "failed", "It crashed."), (2, "launched", "ops launched it again."))
    ]
    async with memory_console(size=(80, 23)) as operator:
        await operator.see("READY")
        await operator.press("7")
        await operator.see("Run 2")
        await operator.press("N")
        await operator.see("ops launched it again.", "event 3 of 3 here")
        await operator.press("N")
        await operator.see("It crashed.", "event 2 of 3 here")
        await operator.press("n")
        await operator.see("ops launched it again.")
        await operator.press("end", "-", "-", "left")
        await operator.see("Tue Feb 24 12:00 to 00:00", "It crashed.")


async def test_dragging_the_scrollbar_moves_through_the_log(serving, cluster):
    cluster.local.runs[1].log += "".join(f"line number {number}.\n" for number in range(200))
    async with serving(size=(80, 23)) as operator:
        await operator.press("3")
        _, last_row = await operator.place_of("number 199.")
        await until(lambda: "grab" in operator.app.screen.get_style_at(78, last_row).meta.values())  # the thumb
        operator.app.post_message(_mouse(events.MouseMove, 78, last_row))
        operator.app.post_message(_mouse(events.MouseDown, 78, last_row))
        await until(lambda: operator.app.mouse_captured, explain=operator.screen)
        operator.app.post_message(_mouse(events.MouseMove, 78, last_row - 8))
        await operator.see("paused", "number 100.")
        operator.app.post_message(_mouse(events.MouseMove, 78, last_row + 1))
        await operator.see("following", "number 199.")
        operator.app.post_message(_mouse(events.MouseUp, 78, last_row + 1))
        await until(lambda: not operator.app.mouse_captured)
