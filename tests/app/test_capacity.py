"""The Bench pane's keys for workloads, limits, capacity and tuning, on a simulated node."""

import asyncio

from servedeck.backends.engines.tuning import Candidate, Tuning
from servedeck.backends.measure.capacity_search import SearchOptions
from servedeck.backends.measure.loader import Loader
from servedeck.backends.measure.progress import BenchProgress
from servedeck.backends.measure.trial_server import TrialServer
from servedeck.tui.actions import benchmarks
from tests.support.waiting import until


def short_search(limits, workload):
    return SearchOptions(limits, most_streams=8, requests=8)


async def launch_no_trial(server, side, launch=TrialServer.launch):
    """Only the profile is launched. The first trial waits for ever."""
    if side:
        server.say("waiting")
        await asyncio.Event().wait()
    return await launch(server, side)


async def plan_tuning(operator):
    await operator.press("T")
    await operator.see("Time for tuning")
    await operator.press("enter")


async def test_a_workload_and_limits_lead_to_a_capacity_other_limits_and_a_tuning_plan(console, monkeypatch):
    monkeypatch.setattr(benchmarks, "search_within", short_search)
    monkeypatch.setattr("servedeck.backends.measure.other_traffic.WATCH_S", 0)
    async with console("upgrade", size=(160, 47)) as operator:
        await operator.see("run 2 READY")
        await operator.press("5", "i", *"Lengths", "enter")
        await operator.see("Lengths, in tokens")
        await operator.press(*"in=300 out=1k")
        await operator.see("in digits alone")
        await operator.press("backspace", "6", "enter")
        await operator.see("The next measurement sends filler of 300 tokens, 16 tokens out")
        await operator.press("m")
        await operator.see("Limits")
        await operator.press(*"ttft=20s", "enter")
        await operator.see("It serves 8 streams", "With random arrivals", "Throughput against latency")
        first = operator.app.session.bench.latest.levels[0]
        assert first.prompt_tokens == 300 * first.requests
        await operator.see("95% within ttft=20s", "total tok/s at capacity")
        await operator.press("L", *"e2e=1ms", "enter")
        await operator.see("must meet e2e=1ms", "0% 0.00", absent="It serves")
        await operator.press("F")
        await operator.see("Compare on", "at capacity within e2e=1ms")
        await operator.press("escape", "T")
        await operator.see("the most tok/s within e2e=1ms")
        await operator.press(*"3h", "enter")
        await operator.see("Tune on", "At most", "at capacity within e2e=1ms", "Nothing is written to the profile")
        await operator.press("escape")
        await until(lambda: not operator.app.session.server.report.throughput.running)
        await operator.press("O", *"40 for 300ms")
        await operator.see("12 requests at random times")
        await operator.press("enter")
        await operator.see("40/s", "0/12")


async def test_a_tuning_moves_beside_the_live_server_and_resumes_there(console, monkeypatch):
    monkeypatch.setattr(TrialServer, "launch", launch_no_trial)
    monkeypatch.setattr("servedeck.tui.alerts.NEWS_S", 3600)
    async with console("dense-vllm", size=(160, 47)) as operator:
        await operator.see("run 1 READY")
        await operator.press("5", "i", *"Lengths", "enter")
        await operator.see("Lengths, in tokens")
        await operator.press(*"in=100 out=8", "enter")
        await plan_tuning(operator)
        await operator.see("Tune on", "comes back")
        await operator.press("b")
        await operator.see("as dense-vllm+trial", "GPU 4, 5, 6, 7", "The live one is never touched")
        await operator.confirm("Tune on")
        await operator.see("trial 1 of 1", "waiting", "dense-vllm+trial READY")
        await operator.press("escape")
        await operator.confirm("The trial under way is lost")
        await until(lambda: operator.app.jobs.current is None)
        await operator.see("Not finished", "▸ (the profile)", absent="+trial READY")
        await operator.press("A")
        await operator.see("It is running as its profile is saved")
        await plan_tuning(operator)
        await operator.see("It is resuming", "The live one is never touched")


async def test_a_tuning_plan_skips_what_the_checks_or_the_estimate_of_memory_rule_out(console):
    async with console("vision", size=(160, 47)) as operator:
        await operator.see("run 2 READY")
        await operator.press("5", "L")
        await operator.see("Limits")
        await operator.press(*"ttft=1s", "enter")
        await plan_tuning(operator)
        await operator.see(
            "dp-size 1 (default) → 2: It does not fit", "8192 (default) → 16384: It is not likely to fit"
        )
        await operator.press("b")
        await operator.see("need 2 spare GPUs")
        await operator.press("escape")
        await operator.see("Tune on", "comes back", "changes the answers cannot win")
        await operator.press("a")
        await operator.see("Tune on", "may win even if it changes the answers")


async def test_a_key_lets_a_tuning_try_what_changes_the_answers_and_it_resumes_with_that(console, monkeypatch):
    smaller_cache = Candidate("kv", ("kv-cache-dtype=fp8_e4m3",), "a larger KV cache", changes_answers=True)
    monkeypatch.setattr(Tuning, "candidates", lambda tuning, situation: [smaller_cache])
    monkeypatch.setattr(TrialServer, "launch", launch_no_trial)
    async with console("upgrade") as operator:
        await operator.see("run 2 READY")
        await operator.press("5", "i", *"Lengths", "enter")
        await operator.see("Lengths, in tokens")
        await operator.press(*"in=100 out=8", "enter")
        await plan_tuning(operator)
        await operator.see("Nothing to try", "it changes the answers", "a allow changed answers")
        await operator.press("a")
        await operator.see("Tune on", "fp8_e4m3", "may win even if it changes the answers", "a forbid changed answers")
        await operator.press("a")
        await operator.see("The plan stays as it was")
        await operator.press("escape")
        await operator.confirm("may win even if it changes the answers")
        await operator.see("trial 1 of 1")
        await operator.press("escape")
        await operator.confirm("The trial under way is lost")
        await until(lambda: operator.app.jobs.current is None)
        await operator.see("Not finished")
        await plan_tuning(operator)
        await operator.see("It is resuming", "may win even if it changes the answers")


async def test_a_bad_file_is_asked_for_again_and_a_cancelled_search_keeps_its_levels(console, monkeypatch, tmp_path):
    measure = Loader.measure

    async def measure_one_level(loader, sending):
        if loader.levels:
            loader.progress(BenchProgress("waiting", 0, 0, loader.levels))
            await asyncio.Event().wait()
        return await measure(loader, sending)

    monkeypatch.setattr(Loader, "measure", measure_one_level)
    monkeypatch.setattr("servedeck.backends.measure.other_traffic.WATCH_S", 0)
    monkeypatch.setattr("servedeck.tui.jobs.MESSAGE_OVER_JOB_S", 60)
    monkeypatch.setenv("HOME", str(tmp_path))
    async with console("upgrade", size=(160, 47)) as operator:
        await operator.see("run 2 READY")
        await operator.press("5", "i", *"file of", "enter")
        await operator.see("File of prompts")
        await operator.press(*"~/p.jsonl", "enter")
        await operator.see("File of prompts", "~/p.jsonl", absent="A path on this machine")
        (tmp_path / "p.jsonl").write_text('{"prompt": "Hi", "max_tokens": 9}')
        await operator.press("enter")
        await operator.see("sends p.jsonl, 9 tokens out")
        await operator.press("m")
        await operator.see("Limits")
        await operator.press(*"ttft=20s", "enter")
        await operator.see("Under way", "0/12")
        await operator.press("O")
        await operator.see("Still finding the capacity", absent="Requests a second")
        await operator.press("escape")
        await operator.see("Cancelled finding the capacity of upgrade", "Not finished, and not stored", "0/12")


async def test_a_server_that_runs_other_flags_than_the_saved_ones_can_be_restarted_as_saved(console):
    async with console("upgrade", size=(160, 47)) as operator:
        await operator.see("run 2 READY")
        await operator.press("2", "a", *"max-running-requests=7", "enter", "w")
        await operator.see("not running yet")
        await operator.press("5", "A")
        await operator.see("Restart", "max-running-requests 2048 (default) → 7")


async def test_a_profile_that_has_never_come_up_is_told_to_launch_first(console):
    async with console("yesterday", size=(160, 47)) as operator:
        await operator.see("FAILED")
        await operator.press("5")
        await plan_tuning(operator)
        await operator.see("has never come up here", "Launch it first")
