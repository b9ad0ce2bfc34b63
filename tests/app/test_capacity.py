"""The Bench pane's keys for workloads, limits, capacity and tuning, on a simulated node."""

from servedeck.backends.measure.capacity_search import SearchOptions
from servedeck.tui.actions import benchmarks
from tests.support.waiting import until


def short_search(limits, workload):
    return SearchOptions(limits, most_streams=8, requests=8)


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
        await operator.see("are to meet e2e=1ms", "0% 0.00", absent="It serves")
        await operator.press("T")
        await operator.see("the most tok/s within e2e=1ms")
        await operator.press(*"3h", "enter")
        await operator.see("Tune on", "At most", "at capacity within e2e=1ms", "Nothing is written to the profile")
        await operator.press("escape")
        await until(lambda: not operator.app.session.server.report.throughput.running)
        await operator.press("O", *"40 for 300ms")
        await operator.see("12 requests at random times")
        await operator.press("enter")
        await operator.see("40/s", "0/12")


async def test_a_tuning_plan_can_move_beside_the_live_server(console):
    async with console("dense-vllm", size=(160, 47)) as operator:
        await operator.see("run 1 READY")
        await operator.press("5", "T")
        await operator.see("Time for tuning")
        await operator.press("enter")
        await operator.see("Tune on", "comes back")
        await operator.press("b")
        await operator.see("as dense-vllm+trial", "GPU 4, 5, 6, 7", "The live one is never touched")


async def test_a_tuning_plan_skips_what_the_checks_or_the_estimate_of_memory_rule_out(console):
    async with console("vision", size=(160, 47)) as operator:
        await operator.see("run 2 READY")
        await operator.press("5", "L")
        await operator.see("Limits")
        await operator.press(*"ttft=1s", "enter", "T")
        await operator.see("Time for tuning")
        await operator.press("enter")
        await operator.see("dp-size unset → 2: It does not fit", "unset → 16384: It is not likely to fit")
