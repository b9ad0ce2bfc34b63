"""The one protocol behind which an engine lives."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from servedeck.backends.engines.catalog import Catalog, from_argparse
from servedeck.backends.engines.findings import Prediction, Problem, Reason
from servedeck.backends.engines.reading.registry import reader_for
from servedeck.backends.engines.syntax import Syntax
from servedeck.backends.protocol.masking import ENGINE_MASK
from servedeck.backends.protocol.report import Fix, Report, Traffic
from servedeck.backends.protocol.states import Phase
from servedeck.profiles.errors import InputError
from servedeck.profiles.values import Flags, same_value, scalar, snake

if TYPE_CHECKING:
    from servedeck.backends.engines.reading.reader import LogReader

Json = dict[str, Any]

PYTHON = r"(?:[^\x00]*/)?python[\d.]*t?\x00(?:-[a-ln-zA-Z]+\x00)*"
"""The start of a Python command line in /proc, where NUL ends each word."""
COMPLETION = {"path": "/v1/completions", "body": {"prompt": "Hello", "max_tokens": 1}, "expect": '"choices"'}
EMBEDDING = {"path": "/v1/embeddings", "body": {"input": "Hello"}, "expect": '"embedding"'}
MODEL_LIST = {"path": "/v1/models", "expect": '"data"'}
SLEEPING = r'"is_sleeping": ?true'


@dataclass(frozen=True)
class Shape:
    """How a launch spreads over GPUs, and what its steps look like."""

    tensor_parallel: int = 1
    gpus: int | None = 1
    """On all nodes together; None where the engine takes what it finds."""
    attention_parallel: int = 1
    context: int | None = None
    draft_tokens: int = 1
    batch: int = 64
    prefill_chunk: int = 8192
    memory_share: float | None = None
    """The share of each GPU that it will claim."""


@dataclass(frozen=True)
class Counters:
    """One poll of a server: its gauges, and the counters whose growth gives rates."""

    gauges: Traffic
    tokens: dict[Any, float] | None = None
    """Tokens decoded so far, by whatever the engine counts them by."""
    drafts: float | None = None
    accepted: float | None = None
    finished: float | None = None


@dataclass(frozen=True)
class Condition:
    """A state in which a server is ready, but must not be asked for a token or for its counters."""

    asleep: bool = False
    models: tuple[tuple[str, str], ...] = ()
    """A router's models, each with its status."""

    @property
    def note(self) -> str:
        if self.asleep:
            return "asleep, and left so"
        return "a router: " + ", ".join(f"{name} is {status}" for name, status in self.models)


def series(data: Json, name: str, **labels: str) -> list[float]:
    """One value of a metric for each data-parallel rank. Other ranks repeat it, where they report at all."""
    values: dict[Any, float] = {}
    for found, value in data.get(name, []):
        if all(found.get(label) == wanted for label, wanted in labels.items()):
            key = tuple(sorted(item for item in found.items() if item[0] not in ("tp_rank", "pp_rank")))
            values[key] = max(value, values.get(key, value))
    return list(values.values())


def total(values: list[float]) -> int | None:
    return int(sum(values)) if values else None


class Engine(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    command: ClassVar[tuple[str, ...]]
    entry: ClassVar[re.Pattern[str]]
    """Matches the words before the flags, joined by NUL as in /proc."""
    port: ClassVar[int]
    host: ClassVar[str] = "127.0.0.1"
    package: ClassVar[str] = ""
    signature: ClassVar[re.Pattern[str]]
    """Text that only this engine's log has."""
    launch_markers: ClassVar[tuple[str, ...]]
    landmarks: ClassVar[dict[Phase, tuple[str, ...]]]
    """The phases that it has, in order, each with the text that begins it."""
    traffic_markers: ClassVar[tuple[str, ...]]
    worker: ClassVar[str] = ""
    """Matches the first 15 characters of the processes that it cannot serve without."""
    port_variable: ClassVar[str] = ""
    host_variable: ClassVar[str] = ""
    key_variable: ClassVar[str] = ""
    key_separator: ClassVar[str] = ""
    """Parts several API keys in one value. Repeating the flag then adds keys."""
    prefix_flag: ClassVar[str] = ""
    """Moves all of its routes under a path."""
    config_flag: ClassVar[str] = ""
    """Names a YAML file of further flags."""
    telltale_flags: ClassVar[re.Pattern[str] | None] = None
    """Settings that show whose such a file is."""
    dumps_flags: ClassVar[bool] = True
    """Whether its log names every setting that was given."""
    model_flags: ClassVar[dict[str, tuple[str, ...]]]
    syntax: ClassVar[Syntax]
    catalog_script: ClassVar[str] = ""
    catalog_env: ClassVar[dict[str, str]] = {}
    renames: ClassVar[dict[str, str]] = {}
    """Old flag to new; either may be the one that the installed version has."""
    key_flags: ClassVar[tuple[str, ...]]
    """The settings that matter most; first the one that sizes its memory."""
    defaults: ClassVar[Json] = {}
    """Defaults of the flags that matter most, for when there is no catalog to ask."""
    volatile: ClassVar[frozenset[str]] = frozenset()
    """Settings that change by themselves from one launch to the next."""
    role_flags: ClassVar[re.Pattern[str] | None] = None
    """Settings that differ between prefill and decode by design."""
    must_agree: ClassVar[re.Pattern[str] | None] = None
    drains_on_term: ClassVar[bool] = False
    info_routes: ClassVar[tuple[str, ...]] = ()
    owner: ClassVar[str]
    """`owned_by` in its /v1/models."""
    rate_lifetime_s: ClassVar[float]
    """How long a rate from the log stays true when no further line follows."""
    request_fields: ClassVar[Json] = {}
    harmful_sleep: ClassVar[list[Json]] = []
    """Routes that show a sleep which a request does not end, and in which one can crash the server."""

    @property
    def reader(self) -> "type[LogReader]":
        from servedeck.backends.engines.no_log import NoLogReader

        return reader_for(self.name) or NoLogReader

    def agent_data(self) -> Json:
        """All that the agent knows of this engine."""
        names = ("port", "package", "launch_markers", "landmarks", "traffic_markers", "worker")
        more = ("port_variable", "key_variable", "key_separator", "prefix_flag", "model_flags")
        return {"process": self.entry.pattern, **{name: getattr(self, name) for name in (*names, *more)}}

    def split(self, argv: list[str]) -> tuple[list[str], list[str]]:
        """A command line as the command and the words after it. Any words before the engine's are its wrapper."""
        for start in range(len(argv)):
            if entry := self.entry.match("\0".join(argv[start:]) + "\0"):
                end = start + entry[0].count("\0")
                return argv[:end], argv[end:]
        end = next((i for i, word in enumerate(argv) if word.startswith("--")), len(argv))
        return argv[:end], argv[end:]

    def requested(self, argv: list[str], catalog: Catalog | None = None) -> Flags:
        return self.syntax.parse(self.split(argv)[1], catalog)[0]

    def field(self, name: str, catalog: Catalog | None = None) -> str:
        """A flag's name among the effective settings."""
        return snake(self.syntax.canonical(name, catalog))

    def settings(self, flags: Flags, catalog: Catalog | None = None) -> Json:
        return {self.field(name, catalog): value for name, value in flags.items()}

    def models(self, settings: Json) -> dict[str, str]:
        named = {role: [settings.get(snake(flag)) for flag in flags] for role, flags in self.model_flags.items()}
        return {role: str(next(filter(None, values))) for role, values in named.items() if any(values)}

    def read_catalog(self, output: str) -> Catalog:
        return from_argparse(output)

    def successor(self, name: str, catalog: Catalog | None) -> str | None:
        options = [self.renames.get(name), *(old for old, new in self.renames.items() if new == name)]
        known = (
            o for o in options if o and (catalog is None or all(catalog.spelled(w.split("=")[0]) for w in o.split()))
        )
        return next(known, None)

    def rank_of(self, title: str) -> str:
        """A worker's rank tags, from its process title."""
        return " ".join(re.findall(r"(?<=_)[A-Z]+\d+", title))

    def ready_check(self, settings: Json) -> Json:
        return {"resting": self.harmful_sleep, "requests": [COMPLETION, EMBEDDING], "otherwise": "/health"}

    def watch_check(self, settings: Json) -> Json:
        """The same for a server that may have run for long, and that asking must not wake or keep awake."""
        return self.ready_check(settings)

    def read_condition(self, path: str, data: Any) -> Condition:
        """What a route with a `pattern` has shown."""
        return Condition(asleep=True)

    def role_of(self, settings: Json) -> str:
        """`prefill`, `decode`, `router`, `follower`, or nothing for a server that takes requests alone."""
        return ""

    def across_nodes(self, rank: int, count: int, address: str, port: int) -> Flags:
        raise InputError(f"{self.title} cannot span nodes from a profile.", "Name one node.")

    def flags_for_role(self, role: str, peers: dict[str, list[tuple[str, Json]]]) -> Flags:
        """`peers` has the URL and the settings of each server of the other roles."""
        raise InputError(f"{self.title} has no prefill and decode roles here.", "Remove [roles].")

    def router_command(self, command: list[str]) -> list[str]:
        return command

    def read_info(self, route: str, document: Any) -> Json:
        """Effective settings from one of `info_routes`."""
        return {}

    def collective_env(self) -> dict[str, str]:
        """Variables that the engine sets for NCCL where the operator has not."""
        return {}

    def check(self, settings: Json, env: dict[str, str], models: Json) -> list[Problem]:
        return []

    def suggestions(self, settings: Json) -> list[str]:
        """Flags that would give a better view. They are suggested, never added."""
        return []

    def reproduce(self, report: Report, catalog: Catalog | None) -> Flags:
        """The flags that would start a logged launch again."""
        flags = {}
        for field, value in report.flags.items():
            flag = catalog.find(field.replace("_", "-")) if catalog else None
            default = flag.default if flag else self.defaults.get(field, False if value is True else value)
            if catalog and (not flag or flag.deprecated or flag.removed or flag.objection(value)):
                continue
            is_default = same_value(value, default) or same_value(value, self.defaults.get(field))
            if is_default or not (value or default) or value in (None, ENGINE_MASK) or field in self.volatile:
                continue
            if not catalog and value is True and not field.startswith(("enable_", "disable_", "trust_", "enforce_")):
                continue
            if not self.is_derived(field, report):
                flags[self.syntax.canonical(field, catalog)] = value
        return flags

    def is_derived(self, field: str, report: Report) -> bool:
        """Whether the engine would arrive at a logged value again by itself."""
        reason = self.reason(field, report, None)
        return bool(reason and reason.logged)

    def advise(self, report: Report, good: Report | None = None) -> Report:
        """Put a failure into words and add its fixes. `good` is the last launch that came up."""
        if report.failure is None:
            return report
        from servedeck.backends.engines.reading import causes

        details, fixes = self.remedies(report, good)
        general = [Fix(edits, why) for edits, why in causes.ADVICE.get(report.failure.cause, [])]
        summary = report.failure.summary or causes.SUMMARIES[report.failure.cause]
        fixes = [fix for fix in [*fixes, *general] if not self._changes_nothing(fix, report)]
        unique = {fix.edits or fix.why: fix for fix in reversed(fixes)}
        ordered = tuple(fix for fix in fixes if unique[fix.edits or fix.why] is fix)
        return replace(report, failure=replace(report.failure, summary=summary, details=tuple(details)), fixes=ordered)

    def _changes_nothing(self, fix: Fix, report: Report) -> bool:
        edits = [edit.partition("=") for edit in fix.edits]
        return bool(edits) and all(same_value(scalar(v), report.flags.get(self.field(n))) for n, _, v in edits)

    @abstractmethod
    def remedies(self, report: Report, good: Report | None) -> tuple[list[str], list[Fix]]:
        """The figures behind a failure, and the fixes that are this engine's own."""

    @abstractmethod
    def predict(self, report: Report, changed: Json) -> Prediction:
        """An earlier launch with some settings changed; None unsets one."""

    @abstractmethod
    def reason(self, field: str, report: Report, model: Json | None) -> Reason | None: ...

    @abstractmethod
    def shape(self, settings: Json) -> Shape: ...

    @abstractmethod
    def routes(self, settings: Json, has_log: bool) -> list[Json]:
        """What the agent may poll, best first."""

    @abstractmethod
    def read_poll(self, path: str, data: Any) -> Counters: ...
