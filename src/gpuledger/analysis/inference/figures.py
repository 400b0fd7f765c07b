"""Works out the figures of one row of `gpuledger inference` from its pieces."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from gpuledger.analysis.inference.pieces import Piece, Spent, add_spent
from gpuledger.analysis.inference.tokens import Tokens, add_tokens
from gpuledger.billing.rules.apportion import as_money, as_rate, round_to_money
from gpuledger.core.money import minor_digits
from gpuledger.model.measures import as_hours
from gpuledger.model.results.inference import InferenceFigures
from gpuledger.model.settings.schema import Settings

_MILLION = 10**6
_JOULES_IN_A_KWH = 3.6e6
_PRICE_DECIMALS = 6


class ApiPrice(NamedTuple):
    """What an outside API charges for a million tokens."""

    input: Decimal
    output: Decimal
    cached: Decimal | None = None

    def charge(self, tokens: Tokens) -> Fraction:
        cached = 0 if self.cached is None else min(tokens.cached, tokens.input)
        amount = (tokens.input - cached) * self.input + cached * (self.cached or 0) + tokens.output * self.output
        return Fraction(amount) / _MILLION


class RowMaker:
    """Makes rows under one site's settings. An `api_price` stands for every model, in place of the settings' prices."""

    def __init__(self, settings: Settings, api_price: ApiPrice | None) -> None:
        self._digits, self._min_coverage = minor_digits(settings.currency), settings.billing.min_coverage
        self._api_price = api_price
        self._api_prices: Mapping[str, ApiPrice] = {
            one.name: ApiPrice(one.api_input_price, one.api_output_price, one.api_cached_price)
            for one in settings.inference.model
            if one.api_input_price is not None and one.api_output_price is not None
        }

    @staticmethod
    def join(pieces: Sequence[Piece]) -> list[Piece]:
        """Joins a row's pieces, but keeps apart those that differ in their price or in having a cost."""
        alike: dict[object, list[Piece]] = {}
        for piece in pieces:
            kind = id(piece.offering), piece.spent.cost is None, not piece.spent.held_us, piece.unknown
            alike.setdefault(kind, []).append(piece)
        return [
            own[0]._replace(tokens=add_tokens(one.tokens for one in own), spent=add_spent([one.spent for one in own]))
            if len(own) > 1
            else own[0]
            for own in alike.values()
        ]

    def make(self, pieces: Sequence[Piece], units: int) -> InferenceFigures:
        """Returns the figures of some joined pieces, whose rounded cost is `units`."""
        tokens, spent = add_tokens(one.tokens for one in pieces), add_spent([one.spent for one in pieces])
        # Tokens that have no cost on the bill would make the others look cheap.
        priced = [one for one in pieces if one.spent.cost is not None]
        priced_tokens = add_tokens(one.tokens for one in priced)
        serving = [one for one in priced if one.tokens.total]
        input_cost = _cost_of_input(serving, spent.cost)
        is_known = bool(tokens.total or spent.counted_us)
        unknown = {name for one in pieces for name in one.unknown}
        has_requests = "requests" not in unknown and (tokens.requests or (is_known and not tokens.total))
        api_cost = self._charge_at_api(pieces)
        api_cost_of_priced = self._charge_at_api(priced)
        load = spent.cost / api_cost_of_priced if spent.cost is not None and api_cost_of_priced else None
        return InferenceFigures(
            input_tokens=tokens.input if is_known else None,
            cached_tokens=tokens.cached if is_known and "cached" not in unknown else None,
            output_tokens=tokens.output if is_known else None,
            requests=tokens.requests if has_requests else None,
            held_gpu_hours=as_hours(spent.held_us),
            cost=None if spent.cost is None else as_money(units, self._digits),
            cost_per_million_tokens=self._per_million(spent.cost, priced_tokens.total),
            cost_per_million_input_tokens=self._per_million(input_cost, priced_tokens.input),
            cost_per_million_output_tokens=self._per_million((spent.cost or 0) - input_cost, priced_tokens.output),
            split=("measured" if all(one.offering.is_measured for one in serving) else "estimated")
            if serving
            else None,
            energy_kwh=round(spent.energy_joules / _JOULES_IN_A_KWH, 6) if spent.power_measured_us else None,
            kwh_per_million_tokens=self._energy_per_million(pieces, spent),
            counter_coverage=round(spent.counted_us / spent.held_us, 6) if spent.held_us else None,
            api_cost=None if api_cost is None or not is_known else round_to_money(api_cost, self._digits),
            break_even_load=None if load is None else round(float(load), 6),
            break_even_tokens=None if load is None else round(load * priced_tokens.total),
        )

    def _per_million(self, cost: Fraction | None, count: int) -> Decimal | None:
        if cost is None or not count:
            return None
        price = cost * _MILLION / (count * 10**self._digits)
        return as_rate(round(price, _PRICE_DECIMALS) or price, self._digits)

    def _energy_per_million(self, pieces: Sequence[Piece], spent: Spent) -> float | None:
        count = sum(one.tokens.total for one in pieces if one.spent.held_us)
        if not count or not spent.power_measured_us or spent.power_measured_us < self._min_coverage * spent.held_us:
            return None
        return round(spent.energy_joules / _JOULES_IN_A_KWH * _MILLION / count, 9)

    def _charge_at_api(self, pieces: Sequence[Piece]) -> Fraction | None:
        """Returns the API's charge in minor units, or None if a model has no such price."""
        amount = Fraction()
        for piece in pieces:
            if (price := self._api_price or self._api_prices.get(piece.offering.model)) is None:
                return None
            amount += price.charge(piece.tokens)
        return amount * 10**self._digits if pieces else None


def _cost_of_input(serving: Sequence[Piece], cost: Fraction | None) -> Fraction:
    """Returns the part of a row's cost that its input bears. Models that served nothing are borne in proportion."""
    whole, of_input = Fraction(), Fraction()
    for piece in serving:
        whole += piece.spent.cost or 0
        of_input += (piece.spent.cost or 0) * piece.tokens.input / piece.tokens.weigh(piece.offering.output_weight)
    return of_input * cost / whole if whole and cost else Fraction()
