"""Keys, panes and dialogs on simulated nodes."""

import asyncio

from textual import events

from servedeck.tui.dialogs.base import Dialog
from servedeck.tui.panes.flag_advice import FlagAdvice
from tests.support.waiting import until


async def test_a_launch_rings_once_and_then_shows_its_rate(console):
    async with console("giant", (160, 47), stories=True) as operator:
        rung = []
        operator.app.bell = lambda: rung.append(True)
        await operator.see("SIMULATED", "READY", "tok/s a request", "tok/s now", "TP0", "TP7")
        await operator.see("DEMO Its last launch ran out of memory", "Press 4")
        assert rung == [True]


async def test_typing_never_confirms_a_plan_and_a_stop_is_seen_through(console, monkeypatch):
    async with console("dense-vllm") as operator:
        await operator.see("READY", "vLLM")
        monkeypatch.setattr("servedeck.tui.dialogs.text.GUARD_S", 3600)
        await operator.press("X")
        await operator.see("Stop dense-vllm on box5?")
        await operator.press("y")
        operator.app.screen.armed_at = 0
        await operator.press("enter", *"they")
        assert operator.in_dialog and operator.app.session.server.state == "ready"
        operator.app.screen.armed_at = 0
        await operator.press("y")
        await operator.see("It is not running: stopped by", "processes gone, port free", "0.0/95.0")


async def test_a_fix_goes_on_top_of_the_edits_of_a_launch_that_was_rolled_back(console):
    async with console("dense-vllm") as operator:
        await operator.see("READY")
        announced = []
        operator.app.alerts._announce = lambda server: announced.append((server.run, server.state))
        await operator.press("2", "a", *"gpu-memory-utilization=0.2", "enter", "a", *"env.MINE=1", "enter", "R")
        await operator.see("rolls back to dense-vllm", absent="as long as servedeck stays open")
        await operator.confirm("despite errors", "F")
        await operator.see("run 3 READY", "Run 2 failed", "no room for KV cache", "2 staged edits")
        await until(lambda: (3, "ready") in announced)
        assert [news for news in announced if news != (1, "ready")] == [(2, "failed"), (3, "ready")]
        await until(lambda: operator.app.session.archive.last_good)  # it is read in the background, and d needs it
        await operator.press("d")
        await operator.see("box5/1 against box5/2")
        await operator.press("escape", "enter")
        await operator.see("Staged. R restarts with gpu-memory-utilization=", " and 1 more edit.")
        await operator.press("R")
        await operator.see("gpu-memory-utilization unset → 0.", absent="ERROR")
        await operator.confirm("env.MINE unset → 1")
        await operator.see("run 4 READY", absent="no room for KV cache")


async def test_the_editor_completes_validates_toggles_unsets_and_undoes(console):
    async with console("yesterday") as operator:
        await operator.see("FAILED")
        await operator.press("2")
        await operator.see("model-path", absent="reading the engine")
        await operator.press("a", *"kvdt", "tab", *"fp9")
        await operator.see("kv-cache-dtype must be one of auto, fp8_e4m3")
        await operator.press("enter")
        assert operator.in_dialog
        await operator.press("backspace", *"8_e4m3", "enter", "a", *"tp=4", "enter")
        await operator.see("tp-size 4 8 STAGED", "kv-cache-dtype fp8_e4m3 auto STAGED", "2 staged edits")
        await operator.press("j", "j", "j", "space", "k", "k", "x")
        await operator.see("enable-metrics false true STAGED", "mem-fraction-static - 0.55 STAGED")
        await operator.press("U", "U", "w")
        await operator.see("Wrote", absent="staged edit")
        flags = operator.app.session.fleet.profiles.load("yesterday").profile.flags
        assert (flags["tp-size"], flags["mem-fraction-static"], flags["enable-metrics"]) == (4, 0.55, True)


async def test_an_open_editor_shows_a_prediction_that_arrives_after_the_last_key(console, monkeypatch):
    may_read = asyncio.Event()
    read_node = FlagAdvice.read_node

    async def read_slowly(advice):
        await may_read.wait()
        await read_node(advice)

    monkeypatch.setattr(FlagAdvice, "read_node", read_slowly)
    async with console("giant") as operator:
        await operator.see("run 3 READY")
        await operator.press("2", "j", "j", "e", *"0.95")
        await operator.see("mem-fraction-static", "enter accept", absent="Usable fractions")
        may_read.set()
        await operator.see("Usable fractions")


async def test_keys_wait_for_a_dialog_that_is_slow_to_open(console, monkeypatch):
    def open_late(dialog):
        asyncio.get_running_loop().call_later(1.2, on_mount, dialog)

    on_mount = Dialog.on_mount
    monkeypatch.setattr(Dialog, "on_mount", open_late)
    async with console("yesterday") as operator:
        await operator.see("FAILED")
        await operator.press("2", "a", *"env.A=1", "enter")
        await operator.see("env.A 1 - STAGED")


async def test_a_newcomer_makes_a_profile_from_an_example_or_a_paste(console):
    async with console("yesterday") as operator:
        await operator.see("FAILED")
        await operator.press("o", *"eagle3", "enter", "w", "enter")
        await operator.see("Wrote", "speculative-algorithm EAGLE3")
        operator.app.post_message(events.Paste("$ A=b vllm serve /m \\\n  -tp 2"))
        await operator.see("tensor-parallel-size 2", "env.A b", "not saved")
        assert "eagle3" in operator.app.session.fleet.profiles.names()


async def test_runs_are_opened_marked_noted_and_their_logs_searched(console):
    async with console("yesterday") as operator:
        await operator.press("4")
        await operator.see("no room for KV cache", "mem-fraction-static 0.88 → 0.55")
        await operator.press("j", "m", "n", *"good", "enter")
        await operator.see("[baseline] “good”")
        await operator.press("enter")
        await operator.see("Run 1", "KV pool", "l log")
        await operator.press("l", "/", *"load weight end", "enter")
        await operator.see("Log of run 1", "×8 Load weight end")
        await operator.press("v")
        await operator.see("TP1 Load weight end")
        await operator.press("c")
        await operator.see("Saved")
        (report,) = (operator.app.session.fleet.config_dir.parent / "reports").iterdir()
        assert "SIMULATED" in report.read_text() and "Load weight end" in report.read_text()


async def test_the_probe_stops_the_server_compares_settings_and_stages_the_winner(console):
    async with console("giant", size=(160, 47)) as operator:
        await operator.see("READY")
        await operator.see("tok/s now")
        await operator.press("b")
        await operator.confirm("Benchmark a server that is in use?")
        await operator.see("sample:")
        await operator.press("6", "v", "enter")
        await operator.confirm("The GPUs are busy", "s")
        await operator.confirm("hangs some machines")
        await operator.see(
            "Bound by communication: 122 allreduces", "one request", "winner", "x8 of x16", "run 4 READY"
        )
        await operator.press("enter", "2")
        await operator.see("env.NCCL_P2P_LEVEL SYS - STAGED")


async def test_the_pairwise_probe_names_the_gpu_in_the_narrow_slot(console):
    async with console("giant", size=(160, 47)) as operator:
        await operator.see("READY")
        await operator.press("6", "P")
        await operator.confirm("The GPUs are busy", "o")
        await operator.see("beside a server", "GPU 5 is slow with 7 partners")


async def test_after_a_quick_comparison_one_key_goes_back_and_one_plans_the_full_one(console):
    async with console("vision") as operator:
        await operator.see("READY")
        await operator.see("1 running")
        await operator.press("5", "e", *"2", "enter")
        await operator.confirm("in use")
        await operator.see("sample:")
        await operator.press("2", "a", *"disable-cuda-graph=true", "enter", "B")
        await operator.confirm("1 launch")
        await operator.see("Provisional: B shows -", "F confirm")
        await operator.press("F")
        await operator.see("8 launches, about", "ABBAABBA", "disable-cuda-graph unset → true", "A is left running")
        await operator.press("escape", "A")
        await operator.confirm("disable-cuda-graph true → unset")
        await operator.see("run 4 READY")


async def test_escape_cancels_a_job_only_on_its_own_pane(memory_console):
    async with memory_console() as operator:

        async def endless():
            with operator.app.working("comparing", cancellable=True):
                await asyncio.Event().wait()

        await operator.see("No server here")
        operator.app.start(endless())
        await operator.see("comparing local", "esc cancel")
        await operator.press("3", "escape")
        await operator.see("comparing local", absent="esc cancel")
        await operator.press("1", "escape")
        await operator.see("Cancelled comparing")
