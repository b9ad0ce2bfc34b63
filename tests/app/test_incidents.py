"""Five incidents from running SGLang by hand, each answered on screen. The nodes are simulated."""

from tests.support.waiting import until


async def test_the_same_command_worked_yesterday(console):
    async with console("yesterday") as operator:
        await operator.see("no room for KV cache", "-20.6 GiB", "above 0.77", "As in the last good run")
        await operator.press("d")
        await operator.see("mem-fraction-static 0.88 0.55", "same: variables, code, model, hardware")
        await operator.press("u", "R")
        await operator.see("mem-fraction-static 0.55 → 0.88")
        await operator.confirm("Start yesterday")
        await operator.see("run 3 READY")


async def test_all_that_is_left_of_yesterday_is_a_log_file(console):
    async with console("yesterday") as operator:
        await operator.see("FAILED", "last good run")
        await operator.press("D")
        await operator.press("enter")
        await operator.see("A log file")
        operator.app.screen.field.value = operator.app.session.node.hello.state_dir + "/runs/1/log"
        await operator.press("enter")
        await operator.see("mem-fraction-static 0.88 0.55", "unknown: variables, code, model, hardware")
        await operator.press("u", "2")
        await operator.see("mem-fraction-static 0.88 0.55 STAGED")


async def test_out_of_memory_in_graph_capture(console):
    async with console("giant") as operator:
        await operator.see("run 3 READY")
        await operator.press("2", "j", "j", "e", *"0.95")
        await operator.see("graphs and workspaces need", "Usable fractions: 0.77 to")
        await operator.press("enter", "R")
        await operator.see("This launch is likely to fail")
        await operator.confirm("Restart giant")
        await operator.see("Run 4 failed", "Out of GPU memory in graph capture", "mem-fraction-static 0.95 → 0.8")
        await operator.see("run 5", "TP4", "As in the last good run")
        await operator.press("l")
        await until(lambda: operator.app.main.pane_name == "Log")  # the Live pane shows the error too
        await operator.see("torch.OutOfMemoryError")
        await operator.press("1", "enter")
        await operator.see("It is running with mem-fraction-static=0.88 already", absent="staged edit")
        await operator.press("j", "enter", "R")
        await operator.confirm("mem-fraction-static 0.88 → 0.8")
        await operator.see("run 6 READY")


async def test_a_draft_model_that_is_too_short_is_caught_before_anything_stops(console):
    async with console("eagle") as operator:
        await operator.see("READY")
        pid = operator.app.session.server.pid
        await operator.press("R")
        await operator.see("allows 131,072 positions, but the context is 262,144", "lack: SGLANG_ALLOW_OVERWRITE")
        await operator.confirm("ERROR", "y")
        assert operator.in_dialog
        await operator.confirm("press s to stage it", "s")
        await operator.see("y restart", absent="ERROR")
        await operator.press("escape")
        await operator.see("1 staged edit")
        assert (operator.app.session.server.pid, operator.app.session.server.state) == (pid, "ready")


async def test_are_cuda_graphs_on(console):
    async with console("vision") as operator:
        await operator.see("READY", "decode graphs on", "accept length 1.62", "speculative-num-steps 3 → 1")
        await operator.press("2")
        await operator.see("model-path", absent="reading the engine")
        await operator.press("end")
        await operator.see("disable-piecewise-cuda-graph - true engine")
        await operator.press("/", *"disable-piecewise", "enter")
        await operator.see(
            "Inferred: Piecewise graphs are off: the model is multimodal", "enforce-piecewise-cuda-graph=true"
        )
        await operator.press("/", "backspace", "enter", "a", *"speculative-num-steps=3", "enter", "B")
        await operator.confirm("B is left running")
        await operator.see("Provisional: B shows +", "accept 1.6", "accept 2.5", "K keep", "A run as saved")
        await operator.press("K")
        await operator.see("Wrote")
        assert operator.app.session.fleet.profiles.load("vision").profile.flags["speculative-num-steps"] == 3


async def test_corrupt_output_only_under_load(console):
    async with console("pair", size=(160, 47)) as operator:
        await operator.see("pair prefill run 1 READY", "prefill 7", "decode 7")
        await operator.press("D", "enter")
        await operator.see(
            "enable-hierarchical-cache false true", "SGLANG_FP8_ATTENTION - 1", "decode prefill expected"
        )
        assert "SGLANG_KV_LAYOUT" not in operator.screen()
        await operator.press("escape")
        await operator.app.session.node.until(lambda state: [s.state for s in state.servers] == ["ready"] * 2, 60)
        await operator.press("5", "enter", *"agents", "enter")
        await operator.see("suspect at 80 streams, against 0% at 1", "malformed tool call", absent="suspect at 60")


async def test_last_nights_slow_hour_leads_from_its_chart_to_its_log(console):
    async with console("giant", size=(160, 47)) as operator:
        await operator.see("run 3")
        await operator.press("7")
        await operator.see("launched run 3")
        await operator.press("-")  # the slow hour can be just over a day ago
        await operator.see("limit broken")
        for _ in range(12):  # steps of three hours
            if "degraded" not in operator.words():
                await operator.press("left")
        await operator.press("enter")
        await operator.see("Log of run 1", "03:00:00 TP0 Decode batch, #running-req: 64")


async def test_an_upgrade_that_is_faster_and_wrong(console):
    async with console("upgrade", size=(160, 47)) as operator:
        await operator.see("run 2 READY")
        await operator.press("V")
        await operator.see("Run 2 against baseline run 1", "The answers changed", "Largest differences")
        await operator.press("escape", "b")
        await operator.see("sglang 0.5.12+simulated", "provisional", "CHANGED", absent="☆")
        await operator.press("K")
        await operator.see("Accept that first")
        await operator.press("escape", "a")
        await operator.confirm("accept the change")
        await operator.see("accepted", absent="CHANGED")


async def test_a_model_that_never_ran_is_sized_launched_and_compared_with_its_estimate(console):
    async with console("upgrade", size=(160, 47)) as operator:
        await operator.see("READY")
        await operator.press("X")
        await operator.confirm("Stop upgrade")
        await operator.see("STOPPED")
        await until(lambda: not any(gpu.holders for gpu in operator.app.session.node.state.gpus))
        await operator.press("o")
        await operator.see("for a model that is on box6")
        await operator.press(*"for a model", "enter")
        await operator.see("54.0 GiB vision-27b")
        await operator.press(*"vision", "enter")
        await operator.see("An engine for vision-27b", "SGLang 0.5.11")
        await operator.press("enter")
        await operator.see("tp-size 2", "weights 27.0", "It fits.", "Estimate from the model's files and run")
        await operator.press("a", *"tp-size=1")
        await operator.see("The weights take 54.0 GiB")
        await operator.press("escape", "R")
        await operator.confirm("Start vision-27b")
        await operator.see("READY", "predicted actual", "weights GiB 27.00 27.00")
        server = operator.app.session.server
        low, high = server.record.predicted.kv_tokens
        assert low <= server.report.kv_tokens <= high
