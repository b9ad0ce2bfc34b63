"""The fingerprint and the benchmark of a demo's past run, as measuring its simulated server would have given them."""

from servedeck.backends.agent.load.fingerprinting import TOP_LOGPROBS, read_answer
from servedeck.backends.agent.store import fingerprints, parts
from servedeck.backends.agent.store.records import Records
from servedeck.backends.agent.store.results import Results
from servedeck.backends.demo.simulated_answers import complete
from servedeck.backends.demo.simulated_api import FASTEST_PACE, PROMPT_TOKENS, WORDS
from servedeck.backends.demo.simulated_launch import Launch
from servedeck.backends.measure.answer_prompts import built_in_prompts
from servedeck.backends.measure.answers import MODEL_SHAPE
from servedeck.backends.measure.bench_figures import reduce_level
from servedeck.backends.measure.storing import hardware_id
from servedeck.backends.measure.workload import Workload, make_workload
from servedeck.backends.nodes.node import Node
from servedeck.backends.protocol.answers import Answer, Fingerprint, PromptAnswers
from servedeck.backends.protocol.operations.loading import LoadResult, TimedRequest
from servedeck.backends.protocol.operations.measuring import AnswerPrompt
from servedeck.backends.protocol.results import BenchResult
from servedeck.backends.protocol.timings import distribution_of

MEASURED_AFTER_S = 90


def fingerprint_of(launch: Launch, model_config: dict[str, object]) -> Fingerprint:
    def ask(prompt: AnswerPrompt) -> Answer:
        body = {**prompt.body, "logprobs": True, "top_logprobs": TOP_LOGPROBS}
        return read_answer(complete(launch, body).as_json().encode())

    prompts = built_in_prompts()
    answers = tuple(PromptAnswers(prompt.label, prompt.kind, ask(prompt), ask(prompt)) for prompt in prompts.prompts)
    shape = {name: model_config[name] for name in MODEL_SHAPE if name in model_config}
    return Fingerprint(prompts.id, answers, shape)


def _one_stream(launch: Launch, workload: Workload, pace: float) -> LoadResult:
    step_s = launch.step_seconds(running=1) * max(pace, FASTEST_PACE)
    steps = round(workload.max_tokens / launch.accept_length)
    count = workload.requests_at(1)
    request = TimedRequest(
        chunks=steps,
        ttft_s=step_s,
        decode_s=step_s * (steps - 1),
        tokens=workload.max_tokens,
        first_tokens=int(launch.accept_length),
        prompt_tokens=PROMPT_TOKENS,
        e2e_s=step_s * steps,
    )
    return LoadResult(
        seconds=count * steps * step_s,
        stalled=0,
        requests=(request,) * count,
        gaps_ms=distribution_of([step_s * 1000] * count * (steps - 1)),
        client_cpu=0.01,
        sample=" ".join(WORDS),
    )


def write_measurements(node: Node, run: int, launch: Launch, pace: float) -> None:
    """Stores the run's fingerprint and benchmark. The node must be connected, since a result names its hardware."""
    records = Records(node.spec.state_dir)
    facts = records.read(run, parts.FACTS)
    ready_at = records.status(run).ready_at
    assert facts and facts.model_config and ready_at
    fingerprints.keep_first(records, run, fingerprint_of(launch, facts.model_config))
    workload = make_workload()
    result = BenchResult(
        levels=(reduce_level(1, _one_stream(launch, workload, pace)),),
        workload=workload.summary(),
        engine=launch.engine,
        notes=(),
        time=ready_at + MEASURED_AFTER_S,
        node=node.name,
        run=run,
        hardware=hardware_id(node),
        simulated=True,
    )
    Results(records).save(result)
