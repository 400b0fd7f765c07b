"""The call of `Ledger` that says what tokens cost."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpuledger.api.arguments import Names, Price, Where, parse_where
from gpuledger.api.base import LedgerBase
from gpuledger.billing.pricing.keys import split_list
from gpuledger.core.errors import InputError, did_you_mean
from gpuledger.core.period import Period
from gpuledger.model.results.inference import CALLER_KEYS, INFERENCE_KEYS, POD_KEYS, InferenceReport
from gpuledger.model.settings.validation import HIGHEST_RATE, exact_number

if TYPE_CHECKING:
    from gpuledger.analysis.inference.figures import ApiPrice
    from gpuledger.api.queries.inference import InferenceQuery

ApiPrices = Price | Sequence[Price] | None


class Serving(LedgerBase):
    def inference(
        self, period: Period | None = None, *, by: Names = "model", where: Where = (), api_price: ApiPrices = None
    ) -> InferenceReport:
        """Returns the tokens that models served, and what they cost.

        `api_price` is an outside API's price for a million tokens: one price, or one for input and one for output.
        """
        return self._ask(make_inference_query(self._period_or_all(period), by, where, api_price))


def make_inference_query(period: Period, by: Names, where: Where, api_price: ApiPrices) -> "InferenceQuery":
    """Returns the query for these arguments, or raises InputError."""
    from gpuledger.analysis.inference.report import InferenceLayout
    from gpuledger.api.queries.inference import InferenceQuery

    conditions = parse_where(where, INFERENCE_KEYS)
    by = tuple(split_list(by)) or ("model",)
    layout = InferenceLayout(by, conditions.wanted, conditions.unwanted, _parse_api_price(api_price))
    for key in layout.keys:
        if key not in INFERENCE_KEYS:
            hint = did_you_mean(key, INFERENCE_KEYS)
            raise InputError(f"Tokens are not known by the key {key!r}.{hint} Use {', '.join(INFERENCE_KEYS)}.")
    of_pods, of_callers = ([key for key in layout.keys if key in own] for own in (POD_KEYS, CALLER_KEYS))
    if of_pods and of_callers:
        raise InputError(
            f"Tokens are not known by {of_callers[0]} and {of_pods[0]} together, since a gateway does not say which "
            "pod answered. Leave one of them out."
        )
    return InferenceQuery(period, layout)


def _parse_api_price(given: ApiPrices) -> "ApiPrice | None":
    from gpuledger.analysis.inference.figures import ApiPrice

    if given is None:
        return None
    # A comma would be ambiguous, since "0,60" is also how many people write one price.
    parts = given.split("/") if isinstance(given, str) else given if isinstance(given, Sequence) else [given]
    prices = [price for part in parts if (price := exact_number(part, HIGHEST_RATE)) is not None]
    if len(prices) != len(parts) or len(prices) not in (1, 2):
        raise InputError(
            f"{str(given)!r} is not an API's price. Give the price of a million tokens, such as 0.40, or one for input "
            "and one for output, such as 0.15/0.60."
        )
    return ApiPrice(prices[0], prices[-1])
