import pytest

from gpuledger.api.sessions import Sessions


@pytest.mark.parametrize("storage", ["books", "shared"])
def test_sessions_end_by_number_by_age_and_on_request(request, storage):
    ledger = request.getfixturevalue(storage).ledger
    one, other = Sessions(ledger, 3600, 2), Sessions(ledger, 0, 2)
    begun = [one.begin("a"), one.begin("b"), one.begin("a"), one.begin("a"), other.begin("c")]
    assert [other.holder(session) for session in begun] == [None, "b", "a", "a", None]
    other.end(begun[1])
    assert [one.holder(session) for session in (begun[1], "", "csrf")] == [None] * 3
    assert one.csrf_token(["x"]) == other.csrf_token(["x"]) != one.csrf_token(["y"])
