"""Operations for benchmarks and probes, and for their stored results."""

from __future__ import annotations
