"""Types for options that take a number."""

import math
from typing import Any

import click

LONGEST_WAIT_S = 1_000_000
"""Eleven days. A timeout in milliseconds must fit 31 bits."""


class FiniteRange(click.FloatRange):
    """click's own range lets `nan` through, and `inf` where it has no upper end."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number
