"""How the schedule of `tune` differs from that of `ab`."""

from servedeck.backends.measure.schedule import Schedule
from servedeck.backends.measure.tuner import Tuner


class TuneSchedule(Schedule):
    """Its tuner sizes the confirmation, and it always leaves the server as it found it: running or stopped."""

    @property
    def tuner(self) -> Tuner:
        assert self.experiment.tuner
        return self.experiment.tuner

    @property
    def confirming_launches(self) -> int:
        return self.tuner.launches_to_confirm(self.trial_s)

    @property
    def ends_stopped(self) -> bool:
        was_running = any(server.alive for server in self.overall.stops)
        return super().ends_stopped or not was_running

    @property
    def may_combine(self) -> bool:
        has_combined = self.tuner.has_combined_side(len(self.experiment.sides))
        return self.is_trying and self.tuner.can_combine and not has_combined

    @property
    def goes_back(self) -> bool:
        return not self.ends_stopped
