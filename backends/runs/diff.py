"""What differs between two launches."""

import fnmatch
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from servedeck.backends.engines.base import Engine
from servedeck.backends.engines.registry import ENGINES, read_log
from servedeck.backends.nodes.fleet import Fleet
from servedeck.backends.protocol.masking import ENGINE_MASK, MASK
from servedeck.backends.protocol.report import Report, phase_seconds
from servedeck.backends.runs.history import Run, open_run
from servedeck.profiles.errors import InputError
from servedeck.profiles.values import same_value, snake

Json = dict[str, Any]
SECTIONS = ("flags", "env", "code", "model", "hardware")
HIDDEN = (MASK, ENGINE_MASK)


@dataclass(frozen=True)
class Side:
    label: str
    engine: Engine
    report: Report
    sections: dict[str, Json | None]
    """None is unknown."""
    requested: Json | None = None
    phase_s: Json = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Difference:
    section: str
    name: str
    a: Any
    b: Any
    remark: str = ""


@dataclass(frozen=True)
class Diff:
    a: Side
    b: Side
    differences: tuple[Difference, ...]
    same: tuple[str, ...]
    unknown: tuple[str, ...]
    folded: tuple[str, ...]

    def document(self) -> Json:
        sides = {
            key: {"label": s.label, "phase_s": s.phase_s, "memory_gib": asdict(s.report.memory)}
            for key, s in (("a", self.a), ("b", self.b))
        }
        lists = {"same": list(self.same), "unknown": list(self.unknown), "folded": list(self.folded)}
        return {"differences": [asdict(difference) for difference in self.differences], **lists, **sides}


def _flat(value: Any, prefix: str = "") -> Json:
    if not isinstance(value, dict):
        return {prefix: value}
    return {
        name: item for key, part in value.items() for name, item in _flat(part, f"{prefix}.{key}".lstrip(".")).items()
    }


def _code(facts: Json | None) -> Json | None:
    if not facts:
        return None
    edited = facts.get("edited")
    files = {"local edits": None} if edited is None else {f"edited {name}": digest for name, digest in edited.items()}
    paths = {"interpreter": facts.get("python") or facts.get("program"), "revision": facts.get("revision")}
    return {**facts["versions"], **paths, **files}


def _model(models: Json | None) -> Json | None:
    known = {role: model for role, model in (models or {}).items() if model["config"] or model["weight_bytes"]}
    parts = {
        "" if role == "model" else role: {**(m["config"] or {}), "weight_bytes": m["weight_bytes"]}
        for role, m in known.items()
    }
    return _flat(parts) if "model" in known else None


def _hardware(facts: Json | None, one_node: bool) -> Json | None:
    if not facts:
        return None
    gpus = {
        f"gpu{g['index']}": f"{g['name']}, {g['total_mib']} MiB" + f", {g['uuid']}" * one_node for g in facts["gpus"]
    }
    return {**{key: facts[key] for key in ("driver", "kernel", "cpus")}, **gpus}


def side_of_run(run: Run, one_node: bool = True) -> Side:
    assert run.engine and run.report
    sections = {
        "flags": run.report.flags or None,
        "env": run.process.get("env"),
        "code": _code(run.facts.get("code")),
        "model": _model(run.facts.get("models")),
        "hardware": _hardware(run.facts.get("hardware"), one_node),
    }
    requested, prints = (
        run.engine.flags.settings(run.requested),
        {snake(k): v for k, v in run.stored["secrets"].items()},
    )
    return Side(f"{run.node}/{run.number}", run.engine, run.report, sections, requested, run.summary["phase_s"], prints)


def side_of_log(path: Path) -> Side:
    try:
        with path.open("rb") as file:
            report = read_log(file, str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    phases = phase_seconds(report.phases, report.last_time)
    return Side(path.name, ENGINES[report.engine], report, {"flags": report.flags or None}, phase_s=phases)


def _flags(side: Side, other: Side) -> Json | None:
    """Effective with effective. A launch that died before it printed them can be compared only as requested."""
    if not (side.sections["flags"] and other.sections["flags"]):
        return side.requested if other.requested is not None else None
    typed = side.requested if side.requested and other.requested is not None else {}
    known = {*side.report.flags, *other.report.flags}
    return {
        **{name: value for name, value in typed.items() if name not in known or not side.report.flags.keys() >= known},
        **side.report.flags,
    }


def _is_partial(side: Side) -> bool:
    """Whether a setting that a side lacks may merely not have been logged."""
    return not side.engine.log.dumps_flags and side.requested is None


def _remark(section: str, name: str, a: Side, b: Side) -> str:
    roles = {side.engine.topology.role_of({**(side.requested or {}), **side.report.flags}) for side in (a, b)}
    if (
        len(roles) > 1
        and section == "flags"
        and a.engine.topology.role_flags
        and a.engine.topology.role_flags.fullmatch(name)
    ):
        return "expected"
    if roles == {"prefill", "decode"} and a.engine.topology.must_agree:
        agree = (
            section == "model"
            or name == "revision"
            or name.startswith("edited ")
            or a.engine.topology.must_agree.fullmatch(name)
        )
        return "MUST AGREE" if agree else ""
    if section == "flags" and a.requested is not None and b.requested is not None:
        chosen = [side.label for side in (a, b) if name not in (side.requested or {})]
        return "" if not chosen else "chosen by the engine" + (f" in {chosen[0]}" if len(chosen) == 1 else "")
    return ""


def _are_equal(section: str, name: str, left: Any, right: Any, a: Side, b: Side) -> bool | None:
    """Hidden values compare by their fingerprints, and are not known to agree or differ without those."""
    both_hidden = left in HIDDEN and right in HIDDEN
    one_hidden = section == "env" and MASK in (left, right) and None not in (left, right)
    if not (both_hidden or one_hidden):
        return same_value(left, right) if section == "flags" else bool(left == right)
    prints = [side.secrets.get(f"env.{name}" if section == "env" else name) for side in (a, b)]
    if all(prints):
        return prints[0] == prints[1]
    unset = section == "flags" and all(side.requested is not None and name not in side.requested for side in (a, b))
    return True if unset else None


def compare(a: Side, b: Side, ignored_variables: list[str]) -> Diff:
    differences, folded = [], []
    same: list[str] = []
    unknown: list[str] = []
    for section in SECTIONS:
        one, two = (
            (_flags(a, b), _flags(b, a)) if section == "flags" else (a.sections.get(section), b.sections.get(section))
        )
        if one is None or two is None:
            unknown.append(section)
            continue
        found, doubtful = [], section == "code" and "local edits" in {**one, **two}
        for name in {**one, **two}:
            left, right = one.get(name), two.get(name)
            if section == "flags" and any(name not in flags and _is_partial(s) for flags, s in ((one, a), (two, b))):
                doubtful = True
                continue
            equal = _are_equal(section, name, left, right, a, b)
            ignored = section == "env" and any(fnmatch.fnmatchcase(name, pattern) for pattern in ignored_variables)
            if equal is None:
                doubtful = True
            elif not equal and (ignored or name in a.engine.flags.volatile):
                folded.append(name)
            elif not equal and left in HIDDEN and right in HIDDEN:
                found.append(Difference(section, name, MASK, MASK, "the hidden values differ"))
            elif not equal:
                found.append(Difference(section, name, left, right, _remark(section, name, a, b)))
        differences += sorted(
            found, key=lambda d: (d.remark != "MUST AGREE", d.remark.startswith(("expected", "chosen")))
        )
        if not found:
            (unknown if doubtful else same).append(section)
    return Diff(a, b, tuple(differences), tuple(same), tuple(unknown), tuple(folded))


def diff_runs(fleet: Fleet, a: Run, b: Run) -> Diff:
    ignored = fleet.config.ignore_env if fleet.config else []
    return compare(side_of_run(a, a.node == b.node), side_of_run(b, a.node == b.node), ignored)


async def _locate(fleet: Fleet, text: str, here: str) -> Run | Path:
    numbered, is_file = re.fullmatch(r"(?:(.+)/)?(\d+)", text), Path(text).is_file()
    if text.startswith(("./", "../", "/", "~")):
        return Path(text).expanduser()
    if is_file and (numbered or text == "local" or (fleet.config and text in fleet.config.nodes)):
        other = f"{here}/{text}" if text.isdigit() else f"ssh://{text}"
        raise InputError(f"{text} is both a file and a run or node.", f"Write ./{text} or {other}.")
    if numbered:
        return await open_run(await fleet.connect(numbered[1] or here), int(numbered[2]))
    if is_file or ("/" in text and "://" not in text) or re.search(r"\.(log|txt|gz|out)$", text):
        return Path(text)
    place = re.fullmatch(r"([^:]+):(\d+)", text)
    node = await fleet.connect(place[1] if place else text)
    if place:
        await node.recall(None, int(place[2]))
    servers = [s for s in node.state.servers if s.run and (not place or s.port == int(place[2]))]
    servers = [server for server in servers if server.alive] or servers[:1]
    if len(servers) != 1:
        choices = ", ".join(f"{node.name}:{server.port}" for server in servers)
        raise InputError(
            f"{text} has {len(servers) or 'no'} servers with a run record.", choices and f"Choose one: {choices}."
        )
    return await open_run(node, servers[0].run or 0)


async def diff_named(fleet: Fleet, first: str, second: str, here: str = "local") -> Diff:
    """Each is a run (`box1/41`, or `41` on `here`), a node, a node's server (`box1:30000`) or a log file."""
    a, b = await _locate(fleet, first, here), await _locate(fleet, second, here)
    if isinstance(a, Run) and isinstance(b, Run):
        return diff_runs(fleet, a, b)
    one, two = (side_of_run(side) if isinstance(side, Run) else side_of_log(side) for side in (a, b))
    return compare(one, two, [])
