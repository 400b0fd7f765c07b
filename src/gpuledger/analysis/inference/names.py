"""Says which served model a gateway's name for a model means, and which team a caller is."""

from collections.abc import Collection
from datetime import date
from fnmatch import fnmatchcase

from gpuledger.model.settings.sections.inference import Inference


def find_model(settings: Inference, served: Collection[str], name: str) -> str:
    """Returns the served model that a gateway's name means, or the name itself if the fleet serves no such model.

    An outside provider may offer the very model that the fleet serves. Its name then begins with the provider's, and
    so nothing is taken off a gateway's name to make it fit.
    """
    wanted = name.lower()
    for entry in settings.model:
        if name not in served and any(fnmatchcase(wanted, glob.lower()) for glob in entry.aliases):
            return entry.name
    same = [model for model in served if model.lower() == wanted]
    # An engine's name often has the publisher's or a folder's before it, which a gateway's leaves out.
    same = same or [model for model in served if model.lower().endswith(f"/{wanted}")]
    return same[0] if len(same) == 1 else name


def find_team(settings: Inference, caller: str, day: date) -> str:
    return next(
        (rule.team for rule in settings.caller if rule.in_force(day) and fnmatchcase(caller, rule.name)), caller
    )
