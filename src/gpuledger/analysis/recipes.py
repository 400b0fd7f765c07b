"""The recipes whose partial results are stored beside large usage files (see `ledger.query.partials`)."""

from gpuledger.analysis.capacity.scan import IdleCriteria, held_hours_recipe, hourly_use_recipe
from gpuledger.analysis.waste.freezes import MOVING_HOURS, STILL_HOURS, FrozenMinutes
from gpuledger.analysis.waste.scan import JudgedUsage
from gpuledger.ledger.query.partials import Recipe
from gpuledger.model.settings.schema import Settings
from gpuledger.model.settings.sections.waste import minutes_in
from gpuledger.model.usage import KEY_COLUMNS

# With quotas and a team rule on the node or the card, `capacity` reads the hourly rows.
_HOLDER_COLUMNS = [name for name in KEY_COLUMNS if name not in ("node", "gpu", "status")]


def stored_recipes(settings: Settings) -> list[Recipe]:
    """Returns the recipes with every key that a query may group by, and for a fleet in which nothing is frozen."""
    idle_criteria = IdleCriteria(minutes_in(settings.waste.idle_for), FrozenMinutes())
    return [
        STILL_HOURS,
        MOVING_HOURS,
        JudgedUsage(settings, KEY_COLUMNS).recipe,
        hourly_use_recipe(settings.billing, idle_criteria, _HOLDER_COLUMNS),
        held_hours_recipe(),
    ]
