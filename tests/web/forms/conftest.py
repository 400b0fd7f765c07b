import pytest

from tests.scenario import DAY, job_table, stop_clock, unix
from tests.web.conftest import Served, serving
from tests.web.forms.visitor import visiting


@pytest.fixture
def office(books):
    """It is 3 November. In October vision ran `resnet` for $20 and nlp ran `bert` for $10, and nothing is closed."""
    stop_clock(unix(DAY))
    books.configure('[[rate]]\nper_gpu_hour = "2"\n').ingest(
        job_table("resnet,vision,1,-100,-90", "bert,nlp,1,-100,-95")
    )
    tokens = {"admin": books.ledger.create_token(admin=True, name="ops")[1]}
    tokens["finance"], tokens["nlp"] = (
        books.ledger.create_token(finance=True)[1],
        books.ledger.create_token(team="nlp")[1],
    )
    with serving(books.ledger) as url:
        site = Served(books, tokens, url)
        with visiting(site, "admin") as site.open:
            yield site
