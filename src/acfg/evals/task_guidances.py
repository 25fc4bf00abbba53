"""Which guidances each task runs under."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from acfg.evals.tasks.options import Options
from acfg.method.builtin import Static
from acfg.method.guidance import Guidance
from acfg.settings import check_grid_size


class StaticWithoutScale(NamedTuple):
    """Static guidance without a scale from the user, so that each task takes the preset's scale."""

    guidance: Static


GuidanceList = Sequence[Guidance | StaticWithoutScale | None]


@dataclass
class TaskGuidances:
    shared: GuidanceList
    per_task: Mapping[str, GuidanceList] = field(default_factory=dict)  # by a task's or a suite's name

    def by_entry(self, options: Options) -> dict[str, list[Guidance | None]]:
        per_task = {options.absolute_name(name): listed for name, listed in self.per_task.items()}
        guidances = {}
        for entry, names in options.entries().items():
            listed = next((per_task[name] for name in reversed(names) if name in per_task), self.shared)
            check_grid_size(len(listed))
            guidances[entry] = [_apply_preset_scale(each, options.recipe(entry).static_scale) for each in listed]
        return guidances


def _apply_preset_scale(listed: Guidance | StaticWithoutScale | None, scale: float | None) -> Guidance | None:
    if not isinstance(listed, StaticWithoutScale):
        return listed
    return listed.guidance if scale is None else replace(listed.guidance, scale=scale)
