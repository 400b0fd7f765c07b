"""The four billing models (rule 14), each as a weighting of held time."""

from datetime import date

from msgspec.structs import asdict, replace

from gpuledger.model.metrics import Signal
from gpuledger.model.settings.schema import Billing, BillingModel
from gpuledger.model.usage import ACTIVE, Weighting

_SIGNALS = {"occupancy": Signal.OCCUPANCY, "sm_activity": Signal.SM_ACTIVITY, "activity": Signal.UTILIZATION}


def terms_on(billing: Billing, day: date, model: BillingModel | None) -> Billing:
    """Returns the terms in force on a day, with `model` in place of the settings' model if it is given."""
    for change in sorted(billing.change, key=lambda change: change.start):
        if change.start <= day:
            changed = {key: value for key, value in asdict(change).items() if key != "start" and value is not None}
            billing = replace(billing, **changed)
    return replace(billing, model=model or billing.model)


def signals_of(billing: Billing) -> list[str]:
    """Returns the names of the signals that are in force at any time."""
    return sorted({billing.signal, *(change.signal for change in billing.change if change.signal)})


def effective(terms: Billing) -> Weighting:
    """Returns the weighting that gives effective hours."""
    return Weighting(f"{terms.signal}_us", f"{terms.signal}_measured_us", terms.calibration, 0.0)


def weighting_of(terms: Billing) -> Weighting | None:
    """Returns the weighting that gives billed hours, or None if billed time is simply held time."""
    if terms.model == "held" or (terms.model == "blend" and terms.floor == 1):
        return None
    if terms.model == "active":
        return ACTIVE
    basis = effective(terms)
    floor = terms.floor if terms.model == "blend" else 0.0
    return Weighting(basis.column, basis.measured_column, basis.calibration, floor)


def effective_signal(terms: Billing) -> Signal:
    return _SIGNALS[terms.signal]


def billed_signal(terms: Billing) -> Signal:
    return Signal.UTILIZATION if terms.model == "active" else effective_signal(terms)
