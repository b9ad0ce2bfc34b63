"""Takes a server's fingerprint, and compares it with an earlier run's."""

from collections.abc import Callable
from dataclasses import dataclass

from servedeck.backends.engines.model_config import text_config
from servedeck.backends.measure import drift
from servedeck.backends.measure.answer_prompts import AnswerPrompts
from servedeck.backends.measure.progress import BenchProgress, marked_as_benchmark
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.nodes.node import Node
from servedeck.backends.nodes.server import Server
from servedeck.backends.operations.deployments import deployment_of
from servedeck.backends.operations.orders import require_shell
from servedeck.backends.protocol.answers import AnswersComparison, Fingerprint
from servedeck.backends.protocol.operations.loading import LoadProgress
from servedeck.backends.protocol.operations.measuring import ReadFingerprint, TakeFingerprint
from servedeck.backends.protocol.operations.runs import ReadRun
from servedeck.backends.runs.lookup import list_runs, server_of
from servedeck.backends.serving.using import require_no_harmful_sleep, server_to_use
from servedeck.profiles.errors import InputError

MODEL_SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")
"""Models that differ in one of these keys are not compared. A quantisation or a fine-tune keeps them all."""


async def _model_shape(node: Node, server: Server) -> dict[str, object]:
    if not server.run:
        return {}
    config = (await node.ask(ReadRun(server.run, node.salt))).facts.model_config
    text_model = text_config(config)
    return {name: text_model[name] for name in MODEL_SHAPE if name in text_model}


async def take_fingerprint(
    node: Node, server: Server, prompts: AnswerPrompts, progress: Callable[[BenchProgress], None]
) -> Fingerprint:
    def on_progress(update: LoadProgress) -> None:
        progress(BenchProgress("recording its answers", update.done, prompts.requests))

    on_progress(LoadProgress())
    api = server.engine.api
    request = TakeFingerprint(
        target=node.target_of(server),
        prompts_id=prompts.id,
        prompts=prompts.prompts,
        model=await _model_shape(node, server),
        salt_field=api.salt_field,
        uncached_fields=api.uncached_fields,
        harmful_sleep=tuple(api.harmful_sleep),
    )
    return await node.ask(request, on_progress)


async def stored_fingerprint(node: Node, run: int | None, prompts: AnswerPrompts) -> Fingerprint | None:
    return await node.ask(ReadFingerprint(run, prompts.id)) if run else None


@dataclass(frozen=True)
class AnswersCheck:
    """A running server's answers, compared with an earlier run's."""

    run: int | None
    against: int | None
    """The earlier run. None if no run had answers to compare with, so that these were only recorded."""
    is_baseline: bool
    comparison: AnswersComparison
    note: str = ""

    @property
    def heading(self) -> str:
        earlier, now = self.names
        return f"{self.note} {now.capitalize()} against {earlier}.".strip() if self.against else self.note

    @property
    def names(self) -> tuple[str, str]:
        return _names(self.against, self.is_baseline, self.run)


def _names(against: int | None, is_baseline: bool, run: int | None) -> tuple[str, str]:
    earlier = f"baseline run {against}" if is_baseline else f"run {against}"
    return earlier, f"run {run} now" if run == against else f"run {run}"


async def _run_to_compare_with(node: Node, server: Server, prompts: AnswerPrompts) -> tuple[int | None, bool, str]:
    """The baseline, or else this server's newest earlier run that has answers.

    Returns the run, whether it is the baseline, and a note if the baseline could not be used.
    """
    own = server_of(server)
    past = await list_runs(node, of=own)
    note = ""
    if past.baseline:
        baseline = await node.ask(ReadRun(past.baseline, node.salt))
        record = baseline.record
        is_own = record is not None and (own.includes(record, record.port) or record.port == server.port)
        if is_own and prompts.id in baseline.fingerprints:
            return past.baseline, True, ""
        if is_own and past.baseline != server.run:
            note = f"Baseline run {past.baseline} has no recorded answers."
    earlier = (run for run in past.runs if run.number != server.run and prompts.id in run.stored.fingerprints)
    return next((run.number for run in earlier), None), False, note


async def check_answers(
    fleet: Fleet,
    server: Server,
    prompts: AnswerPrompts,
    progress: Callable[[BenchProgress], None],
    against: int | None = None,
) -> AnswersCheck:
    """Records a running server's answers with its run, and compares them. Nothing is restarted."""
    lead = await server_to_use(fleet, server)
    require_no_harmful_sleep(lead)
    node = require_shell(fleet.node(lead.node))
    is_baseline = False
    note = ""
    if against is None:
        against, is_baseline, note = await _run_to_compare_with(node, lead, prompts)
    earlier = await stored_fingerprint(node, against, prompts)
    if against and earlier is None:
        raise InputError(
            f"Run {against} on {node.name} has no recorded answers to these prompts.",
            "They are recorded by a trial, or by `servedeck answers` while the run serves.",
        )
    async with marked_as_benchmark(fleet, await deployment_of(fleet, [lead])):
        now = await take_fingerprint(node, lead, prompts, progress)
    if earlier is None:
        sentence = f"The answers of run {lead.run} are recorded. No earlier run has any to compare them with."
        return AnswersCheck(lead.run, None, False, AnswersComparison("unknown", sentence), note)
    comparison = drift.compare(earlier, now, _names(against, is_baseline, lead.run))
    return AnswersCheck(lead.run, against, is_baseline, comparison, note)
