"""A server on paper with a number of slots and a queue, so that its true capacity can be worked out at any length."""

import heapq
import random

from servedeck.backends.measure import arrivals
from servedeck.backends.measure.attainment import with_attainment
from servedeck.backends.measure.bench_figures import steady_level
from servedeck.backends.measure.capacity import level_plan_for
from servedeck.backends.measure.capacity_search import CapacitySearch
from servedeck.backends.measure.workload import WorkloadOptions, make_workload
from servedeck.backends.protocol.operations.loading import LoadResult, TimedRequest
from servedeck.backends.protocol.timings import distribution_of

PREFILL_S = 0.05
MEAN_DECODE_S = 2
TOKENS = 100


class QueueModel:
    def __init__(self, slots, seed=1):
        self.slots = slots
        self.seed = seed

    def serve(self, starts_s, conversations, is_open_loop):
        chance = random.Random(self.seed)
        slots_free_at = [0.0] * self.slots
        sends = list(starts_s)
        requests = []
        for number in range(conversations):
            sent_at = heapq.heappop(sends)
            ttft_s = max(0, slots_free_at[0] - sent_at) + PREFILL_S
            decode_s = MEAN_DECODE_S * chance.uniform(0.7, 1.3)
            ended_at = sent_at + ttft_s + decode_s
            heapq.heapreplace(slots_free_at, ended_at)
            if not is_open_loop:
                heapq.heappush(sends, ended_at)
            times = {"start_s": sent_at, "ttft_s": ttft_s, "decode_s": decode_s, "e2e_s": ttft_s + decode_s}
            requests.append(TimedRequest(TOKENS, tokens=TOKENS, conversation=number, **times))
        return LoadResult(max(slots_free_at), 0, tuple(requests), distribution_of([]), 0, "")

    def search(self, options):
        search = CapacitySearch(options)
        workload = make_workload(WorkloadOptions(seed=self.seed))
        while step := search.next_step():
            plan = level_plan_for(step, workload, PREFILL_S + MEAN_DECODE_S)
            load = self.serve(plan.starts_s, plan.conversations, step.rate is not None)
            level = steady_level(plan.streams, load, plan.rate, plan.measured, plan.ramp_s)
            search.record(step, with_attainment(options.limits, level))
        return search

    def _is_within(self, limits, starts_s, count, is_open_loop):
        settled = self.serve(starts_s, count, is_open_loop).requests[count // 5 :]
        late = sum(request.ttft_s * 1000 > limits.ttft_ms for request in settled)
        return late <= len(settled) * (1 - limits.target_pct / 100)

    def true_streams(self, limits):
        low, high = self.slots, 2 * self.slots + 1
        while high - low > 1:
            middle = (low + high) // 2
            is_within = self._is_within(limits, arrivals.spread_over(2, middle, 7), 2000 + 10 * middle, False)
            low, high = (middle, high) if is_within else (low, middle)
        return low

    def true_rate(self, limits, count=10000):
        low, high = 0, self.slots / MEAN_DECODE_S
        for _ in range(9):
            middle = (low + high) / 2
            is_within = self._is_within(limits, arrivals.poisson(middle, count, 7), count, True)
            low, high = (middle, high) if is_within else (low, middle)
        return low
