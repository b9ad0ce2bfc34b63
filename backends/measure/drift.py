"""Compares two fingerprints. Equal text would be too strict a test, since load alone changes greedy answers."""

import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from servedeck.backends.protocol.answers import Answer, AnswersComparison, Fingerprint, Fork, PromptAnswers
from servedeck.profiles.values import counted, show_value

LEAST_FLOOR_KL = 0.001
"""The smallest noise floor: what bfloat16 rounding gives. A deterministic server would otherwise measure 0."""
CHANGED_OVERALL = 5
"""The answers have changed if the mean KL over all prompts exceeds this multiple of the noise floor."""
CHANGED_IN_ONE = 40
"""The same for a single prompt. A fault of long prompts or of the cache would be lost in the mean."""
LEAST_SHARE = 1e-6
KEPT_FORKS = 3


@dataclass(frozen=True)
class _Pair:
    """Two answers to the same prompt."""

    prompt: str
    a: Answer
    b: Answer

    @property
    def fork(self) -> int | None:
        """The position of the first token that differs."""
        tokens = zip(self.a.tokens, self.b.tokens, strict=False)
        return next((place for place, (a, b) in enumerate(tokens) if a != b), None)

    @property
    def kl(self) -> float | None:
        """The mean KL up to and including the fork. After that, the two answers continue different texts."""
        end = None if self.fork is None else self.fork + 1
        places = zip(self.a.top_logprobs[:end], self.b.top_logprobs[:end], strict=False)
        values = [token_kl(a, b) for a, b in places if a and b]
        return statistics.fmean(values) if values else None


def token_kl(a: dict[str, float], b: dict[str, float]) -> float:
    """KL(a, b) from two lists of top log-probabilities. Tokens that a list omits are assumed to agree."""
    bins = [(math.exp(logprob), math.exp(b[token])) for token, logprob in a.items() if token in b]
    only_in_a = [math.exp(logprob) for token, logprob in a.items() if token not in b]
    if only_in_a:
        at_most = math.exp(min(b.values()))  # or B would have listed it
        bins.append((sum(only_in_a), sum(min(share, at_most) for share in only_in_a)))
    bins.append((1 - sum(p for p, _ in bins), 1 - sum(q for _, q in bins)))
    shares = [(max(p, LEAST_SHARE), max(q, LEAST_SHARE)) for p, q in bins]
    # The terms q - p add up to 0. They keep rounding in a tiny bin from counting.
    return sum(p * math.log(p / q) - p + q for p, q in shares)


def _mean_kl(pairs: Sequence[_Pair]) -> float | None:
    values = [kl for pair in pairs if (kl := pair.kl) is not None]
    return statistics.fmean(values) if values else None


def measured_floor(fingerprint: Fingerprint) -> float | None:
    """The noise floor: the KL between a server's own answers at one stream and under load."""
    return _mean_kl([_Pair(one.label, one.alone, one.under_load) for one in fingerprint.answers])


def _fork_of(pair: _Pair) -> Fork | None:
    place = pair.fork
    if place is None:
        return None
    top = pair.a.top_logprobs[place]
    width = None
    if top:
        width = round(max(top.values()) - top.get(pair.b.tokens[place], min(top.values())), 3)
    shared = "".join(pair.a.tokens[:place])
    return Fork(pair.prompt, shared, "".join(pair.a.tokens[place:]), "".join(pair.b.tokens[place:]), width)


def _fork_in_text(pair: _Pair) -> Fork | None:
    if pair.a.text == pair.b.text or pair.a.refusal or pair.b.refusal:
        return None
    shared = os.path.commonprefix([pair.a.text, pair.b.text])  # noqa: RUF071  these are not paths
    return Fork(pair.prompt, shared, pair.a.text[len(shared) :], pair.b.text[len(shared) :], None)


def _widest_forks(pairs: Sequence[_Pair]) -> tuple[Fork, ...]:
    """The most striking differences, at most one for each prompt."""
    forks = sorted(filter(None, map(_fork_of, pairs)), key=lambda fork: -(fork.width or 0))
    by_prompt: dict[str, Fork] = {}
    for fork in forks:
        by_prompt.setdefault(fork.prompt, fork)
    return tuple(by_prompt.values())[:KEPT_FORKS]


def _why_not_comparable(a: Answer, b: Answer, names: tuple[str, str]) -> str | None:
    name_a, name_b = names
    if a.refusal and b.refusal:
        return f"both refused ({b.refusal})"
    for name, answer in ((name_a, a), (name_b, b)):
        if answer.refusal:
            return f"{name} refused ({answer.refusal})"
    if a.prompt_tokens and b.prompt_tokens and a.prompt_tokens != b.prompt_tokens:
        return "the prompts have other tokens, so the tokenizer or the chat template differs"
    lacking = [name for name, answer in ((name_a, a), (name_b, b)) if not any(answer.top_logprobs)]
    return f"{' and '.join(lacking)} gave no log-probabilities" if lacking else None


def _other_model(a: Fingerprint, b: Fingerprint) -> str | None:
    for name, value in a.model.items():
        if b.model.get(name, value) != value:
            return f"it is another model ({name} is {show_value(value)} and {show_value(b.model[name])})"
    return None


def _not_compared(left_out: dict[str, list[PromptAnswers]], total: int) -> tuple[str, ...]:
    texts = []
    for reason, prompts in left_out.items():
        if len(prompts) == total:
            texts.append(reason)
        elif len(prompts) == 1 and prompts[0].kind not in ("short", "own"):
            texts.append(f"the {prompts[0].kind} prompt: {reason}")
        else:
            texts.append(f"{counted(len(prompts), 'prompt')}: {reason}")
    return tuple(texts)


def unknown(reason: str, examples: tuple[Fork, ...] = ()) -> AnswersComparison:
    sentence = f"The answers could not be compared: {reason.rstrip('.')}."
    return AnswersComparison("unknown", sentence, examples=examples, not_compared=(reason,))


def _misparsed(pair: _Pair, names: tuple[str, str]) -> str | None:
    """Describes tool calls that differ although the tokens agree. Log-probabilities cannot show a broken parser."""
    if pair.a.tokens != pair.b.tokens or pair.a.tool_calls == pair.b.tool_calls:
        return None
    calls = [", ".join(answer.tool_calls) or "no tool" for answer in (pair.a, pair.b)]
    return f"from the same tokens, {names[0]} calls {calls[0]} and {names[1]} calls {calls[1]}"


def _against_floor(kl: float, floor: float) -> str:
    times = kl / floor
    decimals = 0 if times >= 10 else 1
    return f"KL {kl:.4f}, {times:,.{decimals}f} times the noise floor of {floor:.4f}"


def _judge(alone: list[_Pair], under_load: list[_Pair], floor: float, names: tuple[str, str]) -> AnswersComparison:
    kl_alone = _mean_kl(alone) or 0
    kl = max(kl_alone, _mean_kl(under_load) or 0)
    pairs = [*alone, *under_load]
    furthest = max(pairs, key=lambda pair: pair.kl or 0)
    misparsed = next(filter(None, (_misparsed(pair, names) for pair in alone)), None)
    examples = _widest_forks(pairs)
    if kl > CHANGED_OVERALL * floor:
        when = "" if kl_alone > CHANGED_OVERALL * floor else " under load"
        sentence = f"The answers changed{when}: {_against_floor(kl, floor)}."
    elif (furthest.kl or 0) > CHANGED_IN_ONE * floor:
        sentence = f"The answer to “{furthest.prompt}” changed: {_against_floor(furthest.kl or 0, floor)}."
    elif misparsed:
        sentence = f"The answers changed: {misparsed}."
    else:
        return AnswersComparison("same", f"The answers are the same: {_against_floor(kl, floor)}.", kl, floor, examples)
    return AnswersComparison("changed", sentence, kl, floor, examples)


def compare(a: Fingerprint, b: Fingerprint, names: tuple[str, str] = ("A", "B")) -> AnswersComparison:
    """Compares B's answers with A's, against A's noise floor.

    B's own floor would grow with a fault that shows only under load, and so hide it.
    """
    if a.prompts_id != b.prompts_id or len(a.answers) != len(b.answers):
        return unknown("they were asked other prompts")
    prompts = list(zip(a.answers, b.answers, strict=True))
    text_forks = (_fork_in_text(_Pair(old.label, old.alone, new.alone)) for old, new in prompts)
    examples = tuple(filter(None, text_forks))[:KEPT_FORKS]
    if reason := _other_model(a, b):
        return unknown(reason, examples)
    alone = []
    under_load = []
    left_out: dict[str, list[PromptAnswers]] = {}
    for old, new in prompts:
        if reason := _why_not_comparable(old.alone, new.alone, names):
            left_out.setdefault(reason, []).append(old)
            continue
        alone.append(_Pair(old.label, old.alone, new.alone))
        if reason := _why_not_comparable(old.under_load, new.under_load, names):
            left_out.setdefault(f"under load, {reason}", []).append(old)
        else:
            under_load.append(_Pair(old.label, old.under_load, new.under_load))
    not_compared = _not_compared(left_out, len(prompts))
    if 2 * len(alone) < len(prompts) or _mean_kl(alone) is None:
        return unknown("; ".join(not_compared) or "too few log-probabilities were given", examples)
    floor = max(measured_floor(a) or 0, LEAST_FLOOR_KL)
    return replace(_judge(alone, under_load, floor, names), not_compared=not_compared)
