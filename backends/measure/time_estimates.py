"""Estimates how long measuring one launch takes, from the server's past benchmarks."""

import statistics

from servedeck.backends.measure.experiment import Experiment
from servedeck.backends.measure.launches import PastLaunch
from servedeck.backends.measure.workload import REQUESTS_PER_STREAM
from servedeck.backends.runs.speeds import Load

FIRST_TOKEN_S = 0.3
TOKEN_S = 0.02
FINGERPRINT_S = 15
"""These three are guesses, for a server that has never been measured."""
SEARCH_LEVELS = 6
WARM_UP_FACTOR = 1.25


def guessed_level_s(past: list[PastLaunch], experiment: Experiment) -> float:
    """The time of a level or a search under a new load, from the pace of any past benchmark."""
    paces_ms = [level.tpot_ms for launch in past for one in launch.benchmarks for level in one.levels if level.tpot_ms]
    token_s = statistics.median(paces_ms) / 1000 if paces_ms else TOKEN_S
    level_s = REQUESTS_PER_STREAM * (FIRST_TOKEN_S + experiment.workload.longest_answer * token_s)
    return level_s * SEARCH_LEVELS if experiment.search else level_s


def timed_level_s(past: list[PastLaunch], load: Load) -> float | None:
    """The median time that this load has taken. A search counts without its open loops, which a trial skips."""
    timed = []
    for result in (result for launch in past for result in launch.benchmarks if load.is_measured_by(result)):
        if result.capacity:
            timed.append((result.seconds or 0) - sum(level.seconds for level in result.levels if level.rate))
        elif level := load.level_of(result):
            timed.append(level.seconds * WARM_UP_FACTOR)
    return statistics.median(timed) if timed else None


def fingerprint_s(past: list[PastLaunch]) -> float:
    timed = (result.answers_s for launch in past for result in launch.benchmarks if result.answers_s)
    return next(timed, FINGERPRINT_S)
