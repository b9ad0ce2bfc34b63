"""Converts a profile's [slo] and on_alert to the form that a keeper is given."""

from servedeck.backends.protocol.alerts import Alerting, Limits
from servedeck.profiles.durations import parse_duration
from servedeck.profiles.store import ProfileFile


def alerting_of(file: ProfileFile) -> Alerting:
    slo = file.profile.slo
    limits = Limits(parse_duration(slo.ttft), parse_duration(slo.tpot), parse_duration(slo.e2e), slo.target, slo.errors)
    return Alerting(limits, file.profile.on_alert, file.name)
