"""What a form is: the fields that it asks for, and the decision that it makes of them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import ClassVar, Literal

from gpuledger.api import Ledger
from gpuledger.api.confirmations import Confirmations
from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding
from gpuledger.model.results.receipts import Effect, Movement
from gpuledger.web.pages.formatting import month_name
from gpuledger.web.views import Views

# The ids of this many boxes fit into the largest body that the service takes.
MOST_BOXES = 200


class Values:
    """What was typed or chosen in a form, without the spaces around it."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self.pairs = [(name, value.strip()) for name, value in pairs if value.strip()]

    def __getitem__(self, name: str) -> str:
        """Returns a field's text, which is empty if it was left out."""
        return next(iter(self.all(name)), "")

    def all(self, name: str) -> list[str]:
        return list(dict.fromkeys(value for own, value in self.pairs if own == name))


@dataclass(frozen=True)
class Field:
    name: str
    label: str = ""
    kind: Literal["text", "date", "choice", "tick", "boxes", "hidden"] = "text"
    help: str = ""
    is_required: bool = False
    choices: Mapping[str, str] = field(default_factory=dict)
    """Each value with its text. For a text field, they are only suggestions."""
    default: str = ""
    is_ticked: bool = False
    """Whether all the boxes are ticked when the form is opened with none chosen."""


@dataclass(frozen=True)
class Draft:
    """A form as it is shown. With no fields there is nothing to decide, and `about` says why."""

    title: str
    about: str
    fields: Sequence[Field] = ()
    findings: Sequence[Finding] = ()


class FieldError(InputError):
    """A mistake in one field."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


class Form(ABC):
    """One kind of decision. `web.forms.routes` leads every form through its preview, confirmation and receipt."""

    name: ClassVar[str]
    button: ClassVar[str]
    """The text of the button that confirms."""
    back: ClassVar[tuple[str, str]] = ("/admin", "Month end")
    """The address and the name of the page that the form belongs to."""

    def authorize(self, views: Views, values: Values) -> Confirmations:
        return views.confirmations()

    @abstractmethod
    def draft(self, views: Views, values: Values) -> Draft: ...

    @abstractmethod
    def decide(self, ledger: Ledger, values: Values) -> Effect:
        """Makes the decision, and says what it did. It must change nothing but the ledger, which a preview undoes."""


class OutsideForm(Form):
    """A decision that changes something outside the ledger. Its `decide` only says what `carry_out` will do."""

    @abstractmethod
    def carry_out(self, ledger: Ledger, values: Values) -> Effect:
        """Does it, in a way that is safe to repeat."""


def reason_field(help: str = "It goes into the log, with your name.") -> Field:
    return Field("reason", "Reason", help=help, is_required=True)


def as_choices(names: Iterable[str]) -> dict[str, str]:
    return {name: name for name in names}


def statement_totals(ledger: Ledger, places: Iterable[tuple[str, str]]) -> dict[tuple[str, str], Decimal]:
    """Returns the totals of some statements, each given as a month and a team."""
    wanted = sorted(set(places))
    statements = {month: ledger.statement(month) for month in {month for month, _ in wanted}}
    billed = {(month, one.team): one.total for month, statement in statements.items() for one in statement.teams}
    return {(month, team): billed.get((month, team), statements[month].total * 0) for month, team in wanted}


def movements_of_credits(ledger: Ledger, credits: Iterable[tuple[str, str, Decimal]]) -> list[Movement]:
    """Returns how credits that have just been added move their statements. Each is a month, a team and an amount."""
    added: dict[tuple[str, str], Decimal] = {}
    for month, team, amount in credits:
        added[month, team] = added.get((month, team), Decimal()) + amount
    return [
        Movement(f"{team}, {month_name(month)}", total - added[month, team], total)
        for (month, team), total in statement_totals(ledger, added).items()
    ]


def in_words_of_the_pages(message: str) -> str:
    """Rewords one of the library's messages, without its commands to run, and with fields in place of flags."""
    sentences = (one for one in re.split(r"(?<=[.?])\s+", message) if "`gpuledger " not in one)
    return re.sub(r"(?<![\w'\"-])--([a-z][a-z-]*)", lambda flag: flag[1].replace("-", " "), " ".join(sentences))
