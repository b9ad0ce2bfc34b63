"""Joins a launch's checks with the estimate of its memory."""

import contextlib
from dataclasses import replace

from servedeck.backends.engines.checks import Problem
from servedeck.backends.engines.sizing.estimate import Estimate
from servedeck.backends.nodes.state import NodeState
from servedeck.backends.operations.checks import error, warning
from servedeck.backends.operations.gpu_checks import TOLERATED_MIB
from servedeck.backends.operations.launch_gpus import GpuRoom, launch_gpus
from servedeck.backends.operations.predictions import Predictor

RELEASE_S = 2.5
"""The longest that a GPU's reading still lists a process that has ended."""


async def wait_for_released_memory(predictor: Predictor) -> None:
    with contextlib.suppress(TimeoutError):
        await predictor.node.until(lambda state: not _may_be_released(predictor, state), RELEASE_S)


def _may_be_released(predictor: Predictor, state: NodeState) -> bool:
    """Whether to wait for a fresher GPU reading: after a server has ended, and before refusing for lack of memory."""
    rooms = launch_gpus(predictor.spec, state, predictor.install, predictor.replaced).used
    held_mib = max((_held_outside_servers(room, state) for room in rooms), default=0)
    if held_mib > TOLERATED_MIB and _has_a_server_just_ended(state):
        return True
    return held_mib > 0 and _lacks_memory(predictor)


def _held_outside_servers(room: GpuRoom, state: NodeState) -> int:
    running = {server.id for server in state.servers if server.alive}
    return room.held_mib - sum(holder.mib or 0 for holder in room.holders if holder.server in running)


def _has_a_server_just_ended(state: NodeState) -> bool:
    ends = [server.status.ended for server in (*state.servers, *state.replaced_servers)]
    return any(ended and state.now - ended <= RELEASE_S for ended in ends)


def _lacks_memory(predictor: Predictor) -> bool:
    errors = [problem.cause for problem in predictor.checks().all() if problem.severity == "error"]
    memory = predictor.estimate(predictor.inputs())
    return "gpu_occupied" in errors or (memory.is_certain_to_fail and not memory.is_refused)


def check_with_memory(predictor: Predictor) -> tuple[list[Problem], Estimate | None]:
    """The launch's problems, and the estimate of its memory. There is none for a model that a check refuses."""
    memory = predictor.estimate(predictor.inputs())
    problems = predictor.checks().all()
    if memory.is_refused:
        return problems, None
    if memory.parts:
        problems = [_with_sized_fix(problem, predictor) for problem in problems]
    is_reported = any(problem.cause == memory.verdict and problem.severity == "error" for problem in problems)
    problem = None if is_reported else _memory_problem(predictor, memory)
    return [*problems, problem] if problem else problems, memory


def _with_sized_fix(problem: Problem, predictor: Predictor) -> Problem:
    """Replaces the fix for an occupied GPU with one that is sized to the model, which the free share may not hold."""
    if problem.cause != "gpu_occupied" or not (problem.fix or problem.severity == "error"):
        return problem
    return replace(problem, fix=predictor.fix())


def _memory_problem(predictor: Predictor, memory: Estimate) -> Problem | None:
    if memory.verdict == "fits":
        return None
    if memory.verdict == "unknown":
        is_overdrawn = memory.kv_tokens and memory.parts and memory.parts.free < 0
        return warning(None, f"This launch may fail. {memory.why}", predictor.fix()) if is_overdrawn else None
    if memory.is_certain_to_fail:
        return error(memory.verdict, f"It does not fit. {memory.why}", predictor.fix())
    message = f"This launch is likely to fail. {memory.why} {memory.assumptions_text}"
    return warning(memory.verdict, message.strip(), predictor.fix())
