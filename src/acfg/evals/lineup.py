"""Which guidances each task runs under."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from acfg.evals.tasks.options import Options
from acfg.method.builtin import Static
from acfg.method.guidance import Guidance
from acfg.settings import check_grid_size


class Unscaled(NamedTuple):
    """Static guidance for which the user named no scale, so that a preset's scale for each task applies."""

    guidance: Static


Entrants = Sequence[Guidance | Unscaled | None]


@dataclass
class Lineup:
    shared: Entrants
    per_task: Mapping[str, Entrants] = field(default_factory=dict)  # by a task's or a suite's name

    def by_entry(self, options: Options) -> dict[str, list[Guidance | None]]:
        own = {options.whole_name(name): entrants for name, entrants in self.per_task.items()}
        found = {}
        for entry, names in options.entries().items():
            entrants = next((own[name] for name in reversed(names) if name in own), self.shared)
            check_grid_size(len(entrants))
            found[entry] = [_scaled(each, options.recipe(entry).static_scale) for each in entrants]
        return found


def _scaled(entrant: Guidance | Unscaled | None, scale: float | None) -> Guidance | None:
    if not isinstance(entrant, Unscaled):
        return entrant
    return entrant.guidance if scale is None else replace(entrant.guidance, scale=scale)
