"""Searches for the smallest layouts that fit, and for the edits that make room on the same GPUs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from servedeck.backends.engines.checks import Problem
from servedeck.backends.engines.sizing.costs import cost_range
from servedeck.backends.engines.sizing.estimate import Estimate, estimate, tightest
from servedeck.backends.engines.sizing.inputs import Device, EarlierRun, LaunchInputs
from servedeck.backends.engines.sizing.rule import MemoryRule
from servedeck.backends.engines.sizing.shape import UnknownShapeError
from servedeck.backends.protocol.engines import Settings
from servedeck.profiles.values import flag_name, same_value, value_text

SHORTER_CONTEXTS = (262144, 131072, 65536, 32768, 16384, 8192, 4096)
LAYOUTS_OFFERED = 2


@dataclass(frozen=True)
class Suggestion:
    """A launch that fits, or that holds the weights of a model whose cache is unknown."""

    changes: Settings
    """A value of None unsets a setting."""
    estimate: Estimate
    cost: str = ""
    """What it gives up in quality or speed."""

    @property
    def edits(self) -> tuple[str, ...]:
        return tuple(f"{flag_name(field)}={value_text(value)}" for field, value in self.changes.items())


class Search:
    """Tries changes to one launch."""

    def __init__(
        self,
        rule: MemoryRule,
        inputs: LaunchInputs,
        earlier: list[EarlierRun],
        refusal: Callable[[Settings], Problem | None],
        fixed: Collection[str] = (),
    ) -> None:
        """`refusal` says why a check would refuse some settings, and `fixed` names those that are not to be changed."""
        self._refusal = refusal
        self._fixed = fixed
        self._rule = rule
        self._inputs = inputs
        self._earlier = earlier

    def _changed(self, changes: Settings, devices: tuple[Device, ...]) -> LaunchInputs:
        settings = {field: value for field, value in {**self._inputs.settings, **changes}.items() if value is not None}
        return replace(self._inputs, settings=settings, devices=devices)

    def _tried(self, changes: Settings, devices: tuple[Device, ...]) -> Suggestion:
        given = self._inputs.settings
        changes = {field: value for field, value in changes.items() if field not in self._fixed}
        real = {field: value for field, value in changes.items() if not same_value(value, given.get(field))}
        return Suggestion(real, estimate(self._rule, self._changed(changes, devices), self._earlier))

    def _will_do(self, tried: Suggestion) -> bool:
        has_room = tried.estimate.fits_well or tried.estimate.holds_weights
        return has_room and self._refusal(self._changed(tried.changes, ()).settings) is None

    def _best_share(self, changes: Settings, devices: tuple[Device, ...]) -> Settings:
        inputs = self._changed(changes, devices)
        costs, _ = tightest(self._rule, inputs, cost_range(self._rule, inputs, self._earlier).high)
        return self._rule.best_share(inputs, costs)

    def made_to_fit(self, changes: Settings, devices: tuple[Device, ...]) -> Suggestion | None:
        """Applies `changes`. If the launch does not fit, also tries another share of the GPU and shorter contexts."""
        as_it_is = self._tried(changes, devices)
        if self._will_do(as_it_is):
            return as_it_is
        if as_it_is.estimate.parts is None:
            return None
        try:
            with_share = {**changes, **self._best_share(changes, devices)}
        except UnknownShapeError:
            return None
        attempts = [with_share]
        field = self._rule.context_field
        longest = as_it_is.estimate.context or 0
        limit = self._inputs.model.longest_context or longest
        for length in sorted({limit, *SHORTER_CONTEXTS}, reverse=True):
            if field and length < longest:
                attempts += [{**changes, field: length}, {**with_share, field: length}]
        tried = (self._tried(attempt, devices) for attempt in attempts)
        return next(filter(self._will_do, tried), None)

    def smallest_layouts(self, devices: list[Device]) -> list[Suggestion]:
        """The first layouts that fit, trying one of these devices, then two, and so on."""
        found: list[Suggestion] = []
        for count in range(1, len(devices) + 1):
            for settings in self._rule.settings_for_gpus(self._inputs, count):
                if suggestion := self.made_to_fit(settings, tuple(devices[:count])):
                    found.append(suggestion)
            if len(found) >= LAYOUTS_OFFERED:
                break
        return found

    def savings(self) -> list[Suggestion]:
        """The trade-offs in quality or speed that make the launch fit its own devices."""
        found = []
        for saving in self._rule.savings(self._inputs):
            if suggestion := self.made_to_fit(saving.settings, self._inputs.devices):
                found.append(replace(suggestion, cost=saving.why))
        return found
