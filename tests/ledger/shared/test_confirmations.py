from concurrent.futures import ThreadPoolExecutor

from gpuledger.api.confirmations import Confirmations
from gpuledger.model.results.receipts import Effect
from tests.scenario import DAY, Books, job_table, stop_clock, unix


def test_two_replicas_post_one_confirmation_once_and_a_preview_posts_nothing(new_shared_ledger, tmp_path):
    stop_clock(unix(DAY))
    books = Books(tmp_path / "books", '[[rate]]\nper_gpu_hour = "2"\n', new_shared_ledger())
    books.ingest(job_table("resnet,vision,1,-100,-90"))

    def make_token_and_close(ledger):
        ledger.create_token(finance=True)
        return Effect(headline="Close", terms=str(ledger.close("2026-10").statement.total))

    replicas = [Confirmations(books.ledger, "ann") for _ in range(2)]
    assert replicas[0].preview(make_token_and_close).terms == "20.00"
    assert (books.ledger.tokens(), books.ledger.statement("2026-10").status) == ([], "open")
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda one: one.confirm("close", "key", "20.00", make_token_and_close), replicas)
    assert first == second and [(one.user, one.action) for one in first.logged] == [("ann", "token"), ("ann", "close")]
    assert len(books.ledger.tokens()) == 1
