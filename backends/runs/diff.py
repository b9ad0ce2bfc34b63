"""What differs between two launches."""

import fnmatch
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.protocol.masking import ENGINE_MASK, MASK
from servedeck.backends.runs.diff_sides import UNKNOWN_EDITS, Section, Side, Table, side_of_log, side_of_run
from servedeck.backends.runs.lookup import open_run
from servedeck.backends.runs.run import Run
from servedeck.backends.runs.speeds import Speeds, speeds_side_by_side
from servedeck.profiles.errors import InputError
from servedeck.profiles.files import expand_home
from servedeck.profiles.values import same_value

if TYPE_CHECKING:
    from servedeck.backends.protocol.results import BenchResult

HIDDEN = (MASK, ENGINE_MASK)
MUST_AGREE = "MUST AGREE"
EXPECTED = "expected"
CHOSEN_BY_ENGINE = "chosen by the engine"
Agreement = Literal["same", "different", "unknown"]


@dataclass(frozen=True)
class Difference:
    """One value that the two launches do not share."""

    section: Section
    name: str
    a: Any
    b: Any
    remark: str = ""


@dataclass(frozen=True)
class Diff:
    """Two launches compared, section by section."""

    a: Side
    b: Side
    differences: tuple[Difference, ...]
    same: tuple[Section, ...]
    unknown: tuple[Section, ...]
    folded: tuple[str, ...]
    """Names whose values differ between any two launches, or that the operator has chosen to ignore."""
    speeds: tuple[Speeds, ...] = ()

    def document(self) -> dict[str, Any]:
        return {
            "differences": [asdict(difference) for difference in self.differences],
            "same": list(self.same),
            "unknown": list(self.unknown),
            "folded": list(self.folded),
            "speeds": [{"workload": str(one.load), "a": one.a, "b": one.b} for one in self.speeds],
            "a": _side_document(self.a),
            "b": _side_document(self.b),
        }


def _side_document(side: Side) -> dict[str, Any]:
    return {"label": side.label, "phase_s": side.phase_s, "memory_gib": asdict(side.report.memory)}


def compare(a: Side, b: Side, ignored_variables: list[str]) -> Diff:
    differences: list[Difference] = []
    same: list[Section] = []
    unknown: list[Section] = []
    folded: list[str] = []
    for section in get_args(Section):
        left = _table(section, a, other=b)
        right = _table(section, b, other=a)
        if left is None or right is None:
            unknown.append(section)
            continue
        agreements = {name: _agreement(section, name, a, b, left, right) for name in {**left, **right}}
        differing = [name for name, agreement in agreements.items() if agreement == "different"]
        ignored = [name for name in differing if _is_ignored(section, name, a, ignored_variables)]
        folded += ignored
        shown = [
            _difference(section, name, a, b, left.get(name), right.get(name))
            for name in differing
            if name not in ignored
        ]
        if shown:
            differences += sorted(shown, key=_importance)
        elif "unknown" in agreements.values():
            unknown.append(section)
        else:
            same.append(section)
    return Diff(a, b, tuple(differences), tuple(same), tuple(unknown), tuple(folded))


def _table(section: Section, side: Side, other: Side) -> Table | None:
    return _flags(side, other) if section == "flags" else side.tables.get(section)


def _flags(side: Side, other: Side) -> Table | None:
    """A side's effective flags. If either launch died before it printed those, its requested flags."""
    effective = side.report.flags
    requested = side.requested if other.requested is not None else None
    if not (effective and other.report.flags):
        return requested
    if requested and effective.keys() >= other.report.flags.keys():  # a complete dump keeps its own order
        requested = {name: value for name, value in requested.items() if name not in effective}
    return {**(requested or {}), **effective}


def _agreement(section: Section, name: str, a: Side, b: Side, left: Table, right: Table) -> Agreement:
    if section == "code" and name == UNKNOWN_EDITS:
        return "unknown"
    if section == "flags" and ((a.may_lack_flags and name not in left) or (b.may_lack_flags and name not in right)):
        return "unknown"
    values = (left.get(name), right.get(name))
    both_hidden = all(value in HIDDEN for value in values)
    one_hidden = section == "env" and MASK in values and None not in values
    if both_hidden or one_hidden:
        return _hidden_agreement(section, name, a, b)
    equal = same_value(*values) if section == "flags" else values[0] == values[1]
    return "same" if equal else "different"


def _hidden_agreement(section: Section, name: str, a: Side, b: Side) -> Agreement:
    """Compares hidden values by their fingerprints. Without those, the result is unknown."""
    key = f"env.{name}" if section == "env" else name
    left = a.secret_prints.get(key)
    right = b.secret_prints.get(key)
    if left and right:
        return "same" if left == right else "different"
    if section == "flags" and a.left_to_engine(name) and b.left_to_engine(name):
        return "same"
    return "unknown"


def _is_ignored(section: Section, name: str, side: Side, ignored_variables: list[str]) -> bool:
    if name in side.engine.flags.volatile:
        return True
    return section == "env" and any(fnmatch.fnmatchcase(name, pattern) for pattern in ignored_variables)


def _difference(section: Section, name: str, a: Side, b: Side, left: Any, right: Any) -> Difference:
    if left in HIDDEN and right in HIDDEN:
        return Difference(section, name, MASK, MASK, "the hidden values differ")
    return Difference(section, name, left, right, _remark(section, name, a, b))


def _remark(section: Section, name: str, a: Side, b: Side) -> str:
    topology = a.engine.topology
    roles = {a.role, b.role}
    if len(roles) > 1 and section == "flags" and topology.role_flags and topology.role_flags.fullmatch(name):
        return EXPECTED
    if roles == {"prefill", "decode"} and topology.must_agree:
        is_code = name == "revision" or name.startswith("edited ")
        return MUST_AGREE if section == "model" or is_code or topology.must_agree.fullmatch(name) else ""
    if section != "flags" or a.requested is None or b.requested is None:
        return ""
    labels = [side.label for side in (a, b) if side.left_to_engine(name)]
    if len(labels) == 2:
        return CHOSEN_BY_ENGINE
    return f"{CHOSEN_BY_ENGINE} in {labels[0]}" if labels else ""


def _importance(difference: Difference) -> int:
    """The most important sorts first."""
    if difference.remark == MUST_AGREE:
        return 0
    return 2 if difference.remark.startswith((EXPECTED, CHOSEN_BY_ENGINE)) else 1


async def _benchmarks_of(fleet: Fleet, run: Run) -> "tuple[BenchResult, ...]":
    from servedeck.backends.protocol.operations.measuring import FindBenchmarks

    return await fleet.node(run.node).ask(FindBenchmarks(runs=(run.number,), newest_only=True))


async def diff_runs(fleet: Fleet, a: Run, b: Run) -> Diff:
    ignored = fleet.config.ignore_env if fleet.config else []
    one_node = a.node == b.node
    speeds = speeds_side_by_side(await _benchmarks_of(fleet, a), await _benchmarks_of(fleet, b))
    return replace(compare(side_of_run(a, one_node), side_of_run(b, one_node), ignored), speeds=speeds)


async def diff_named(fleet: Fleet, first: str, second: str, here: str = "local") -> Diff:
    """Each is a run (`box1/41`, or `41` on `here`), a node, a node's server (`box1:30000`) or a log file."""
    a = await _locate(fleet, first, here)
    b = await _locate(fleet, second, here)
    if isinstance(a, Run) and isinstance(b, Run):
        return await diff_runs(fleet, a, b)
    return compare(_side_of(a), _side_of(b), [])


def _side_of(launch: Run | Path) -> Side:
    return side_of_run(launch) if isinstance(launch, Run) else side_of_log(launch)


async def _locate(fleet: Fleet, text: str, here: str) -> Run | Path:
    numbered = re.fullmatch(r"(?:(.+)/)?(\d+)", text)
    is_file = Path(text).is_file()
    if text.startswith(("./", "../", "/", "~")):
        return expand_home(text)
    is_node = text == "local" or (fleet.config is not None and text in fleet.config.nodes)
    if is_file and (numbered or is_node):
        other = f"{here}/{text}" if text.isdigit() else f"ssh://{text}"
        raise InputError(f"{text} is both a file and a run or node.", f"Write ./{text} or {other}.")
    if numbered:
        return await open_run(await fleet.connect(numbered[1] or here), int(numbered[2]))
    if is_file or ("/" in text and "://" not in text) or re.search(r"\.(log|txt|gz|out)$", text):
        return Path(text)
    return await _run_of_server(fleet, text)


async def _run_of_server(fleet: Fleet, text: str) -> Run:
    """`text` is a node with one server, or NODE:PORT."""
    address = re.fullmatch(r"([^:]+):(\d+)", text)
    node = await fleet.connect(address[1] if address else text)
    port = int(address[2]) if address else None
    if port is not None:
        await node.recall(None, port)
    servers = [server for server in node.state.servers if server.run and port in (None, server.port)]
    servers = [server for server in servers if server.alive] or servers[:1]
    if not servers:
        raise InputError(f"{text} has no servers with a run record.")
    if len(servers) > 1:
        choices = ", ".join(f"{node.name}:{server.port}" for server in servers)
        raise InputError(f"{text} has {len(servers)} servers with a run record.", f"Choose one: {choices}.")
    return await open_run(node, servers[0].run or 0)
