"""What the user says about their engine, through the variables in docs/gpu-check.md."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest

REQUIRED = ("SERVEDECK_GPU_COMMAND", "SERVEDECK_GPU_MODEL", "SERVEDECK_GPU_PYTHON", "SERVEDECK_GPU_REPORT")


@dataclass(frozen=True)
class Settings:
    """The engine to check, and the size of the work."""

    command: list[str]
    model: str
    python: str
    report_folder: Path
    gpu_index: int
    fraction: float
    streams: int
    tokens: int
    draft_edits: list[str]


def read_settings():
    """With none of the variables the checks are skipped. With only some, one was forgotten, and they fail."""
    missing = [name for name in REQUIRED if not os.environ.get(name)]
    if len(missing) == len(REQUIRED):
        pytest.skip("no engine was named; see docs/gpu-check.md for SERVEDECK_GPU_COMMAND")
    if missing:
        pytest.fail(f"Also set {', '.join(missing)}; see docs/gpu-check.md.", pytrace=False)
    return Settings(
        command=shlex.split(os.environ["SERVEDECK_GPU_COMMAND"]),
        model=os.environ["SERVEDECK_GPU_MODEL"],
        python=os.environ["SERVEDECK_GPU_PYTHON"],
        report_folder=Path(os.environ["SERVEDECK_GPU_REPORT"]).absolute(),
        gpu_index=int(os.environ.get("SERVEDECK_GPU_INDEX", "0")),
        fraction=float(os.environ.get("SERVEDECK_GPU_FRACTION", "0.5")),
        streams=int(os.environ.get("SERVEDECK_GPU_STREAMS", "32")),
        tokens=int(os.environ.get("SERVEDECK_GPU_TOKENS", "256")),
        draft_edits=shlex.split(os.environ.get("SERVEDECK_GPU_DRAFT", "")),
    )
