"""The SQL tests that queries are built from."""

import pytest

from gpuledger.ledger.query import duckdb as engine
from gpuledger.ledger.query.scans import one_of


@pytest.mark.parametrize("others", [0, 50])
@pytest.mark.parametrize(("wanted", "expected"), [([], []), (["a"], ["a"]), (["", "it's"], ["", "it's", None])])
def test_a_list_of_any_length_takes_an_empty_text_for_null_too(wanted, expected, others):
    test = one_of("name", [*wanted, *(f"other-{number}" for number in range(others))])
    statement = f"SELECT name FROM (VALUES (''), ('a'), ('it''s'), (NULL)) AS names (name) WHERE {test} ORDER BY name"
    with engine.cursor() as connection:
        assert [name for (name,) in connection.execute(statement).fetchall()] == expected
