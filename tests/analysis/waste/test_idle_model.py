"""A model is idle only where its counters were read and did not rise."""

import pytest

from tests.analysis.inference.serving import ALL, RATE, Site, owned_by
from tests.scenario import HOUR


def wasted(books, site):
    findings = books.configure(RATE).ingest(site).ledger.waste(ALL).findings
    return {(one.code, one.workload): one.gpu_hours for one in findings if one.code in ("idle_model", "held_idle")}


def test_a_model_and_its_worker_are_found_however_busy_the_gpus_look(books):
    site = Site().replica("llm/big-0", "big").worker("llm/big-0-1", **owned_by("StatefulSet/big-0"))
    site.replica("other/copy", "big", input=1)
    assert wasted(books, site) == {("idle_model", "big-0"): 2, ("idle_model", "big-0-1"): 2}


def test_no_hour_is_also_held_idle_and_unread_hours_are_only_that(books):
    site = Site().worker("llm/a", 0, 3 * HOUR, util=0).engine("llm/a", "m", 0, 2 * HOUR)
    assert wasted(books, site) == pytest.approx({("idle_model", "a"): 2, ("held_idle", "a"): 1}, abs=0.02)


def test_a_model_is_not_idle_while_a_replica_serves_or_goes_unread(books):
    site = Site().replica("llm/a", "m").replica("llm/b", "m", input=1)
    site.worker("llm/c", **owned_by("ReplicaSet/n")).engine("llm/c", "n").worker("llm/d", **owned_by("ReplicaSet/n"))
    site.replica("llm/both", "quiet").engine("llm/both", "busy", input=1)
    assert wasted(books, site) == {}
