"""Job tables with a column of clusters."""

import pytest

from gpuledger.core.errors import InputError, SourceError
from tests.scenario import job_table

# Both clusters have a job 1, and the two start together.
TWO_CLUSTERS = ("1,a,2,0,3,east", "1,b,4,0,2,west", "2,a,1,1,2,East")


def table(*rows):
    return job_table(*rows, more="Cluster name")


def test_each_row_goes_to_its_cluster_however_often_it_is_ingested(books):
    books.ingest(table(*TWO_CLUSTERS), table(*TWO_CLUSTERS))
    assert books.held("cluster") == {"east": 7, "west": 8}


def test_a_correction_leaves_the_other_clusters_job_alone(books):
    books.ingest(table(*TWO_CLUSTERS)).ingest(table("1,a,2,1,2,east"), replace=True)
    assert books.held("cluster") == {"east": 3, "west": 8}


def test_a_row_with_no_cluster_is_bad_only_if_others_have_one(books):
    with pytest.raises(SourceError, match="line 3: cluster is empty"):
        books.ingest(table("1,a,2,0,3,east", "2,a,1,0,1,"))
    assert books.ingest(table("2,a,1,0,1,")).held("cluster") == {"default": 1}


def test_a_given_cluster_takes_the_columns_place(books):
    result = books.ledger.ingest(books.save(table("1,a,2,0,3,east", "2,b,4,0,2,west")), cluster="lab")
    assert "table_clusters_joined" in [finding.code for finding in result.findings]
    assert books.held("cluster") == {"lab": 14}


@pytest.mark.parametrize("row", ["1,a,2,0,3,east", "1,a,2,1,4,east"], ids=["the same", "corrected in time"])
def test_rows_that_were_stored_under_no_name_are_not_billed_again(books, row):
    books.ingest(job_table("1,a,2,0,3"))
    with pytest.raises(InputError, match="pass --cluster default"):
        books.ingest(table(row), replace=True)
    assert books.ingest(table(row), cluster="default", replace=True).held("cluster") == {"default": 6}
    books.ledger.rename_cluster("default", "east")
    assert books.ingest(table(row)).held("cluster") == {"east": 6}


def test_the_column_is_used_once_the_earlier_table_is_retracted(books):
    books.ingest(job_table("1,a,2,0,3")).ledger.retract(1)
    assert books.ingest(table(*TWO_CLUSTERS)).held("cluster") == {"east": 7, "west": 8}


def test_the_same_rows_under_another_table_name_are_a_break(books):
    books.ingest(job_table("1,a,2,0,3")).ingest(table("1,a,2,0,3,east"), table="other")
    breaks = books.ledger.reconcile().breaks
    assert [(one.cluster, one.gpu_hours) for one in breaks if one.code == "counted_twice"] == [("east", 6)]


def test_a_job_moves_to_another_cluster_only_if_it_is_removed_from_its_own(books):
    books.ingest(table("1,a,2,0,3,east"))
    with pytest.raises(InputError, match="in the cluster 'east'"):
        books.ingest(table("1,a,2,0,3,west"), replace=True)
    books.ingest(table("1,a,0,0,3,east", "1,a,2,0,3,west"), replace=True).ingest(table("1,a,2,0,3,west"))
    assert books.held("cluster") == {"west": 6}


def test_a_job_that_has_moved_is_not_said_to_count_twice(books):
    books.ingest(table("1,a,2,0,3,east"))
    result = books.ledger.ingest(books.save(table("1,a,0,0,3,east", "1,a,2,0,3,west")), replace=True)
    assert result.findings == []


@pytest.mark.parametrize("name", ["east", "prod"], ids=["as it was", "renamed"])
def test_a_second_export_may_spell_a_cluster_in_another_letter_case(books, name):
    books.ingest(table("1,a,2,0,3,east"))
    if name != "east":
        books.ledger.rename_cluster("east", name)
    books.ingest(table("1,a,2,1,3,EAST", "2,a,1,0,1,EAST"), replace=True)
    assert books.held("cluster") == {name: 5}
