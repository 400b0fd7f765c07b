import pytest

from gpuledger import InputError
from gpuledger.books.corrections.credits import line_amount


@pytest.mark.parametrize(
    ("currency", "meant", "typed"),
    [
        ("EUR", "1250.50", ("1250,5", "1.250,50 €", "€1,250.50", "EUR 1 250,50", "1'250.50", "1\u202f250,50\u00a0€")),
        ("EUR", "1250000.00", ("1.250.000", "1,250,000", "1 250 000")),
        ("JPY", "1250", ("¥1,250", "1250 JPY")),
        ("KWD", "1.250", ("1.250", "1.250 KWD", "1,25")),
    ],
)
def test_an_amount_is_read_as_people_type_it(currency, meant, typed):
    assert {str(line_amount(one, True, currency)) for one in typed} == {meant}


@pytest.mark.parametrize(
    ("currency", "typed"),
    [
        ("EUR", "5.000"),
        ("EUR", "€5,000"),
        ("JPY", "5.000"),
        ("KWD", "5,000"),
        ("EUR", "$5"),
        ("EUR", "5 0"),
        ("EUR", "--5"),
    ],
)
def test_an_amount_that_could_mean_two_things_is_refused(currency, typed):
    with pytest.raises(InputError, match="is not an amount"):
        line_amount(typed, False, currency)
