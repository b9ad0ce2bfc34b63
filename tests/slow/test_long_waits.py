"""Time limits at their real length."""

from tests.real.test_plans import SERVE, wrapper_profile


def test_a_start_command_may_take_over_a_minute(box):
    detached = f'env -u SERVEDECK_RUN setsid sh -c \'sleep 2; exec {SERVE} "$@"\' sh "$@" &'
    wrapper_profile(box, f"#!/bin/sh\nsleep 61\n{detached}\n", stop_command=["true"])
    assert box.up()["state"] == "ready"
