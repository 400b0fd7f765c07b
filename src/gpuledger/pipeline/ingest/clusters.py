"""Keeps one machine from being billed twice, once under a cluster's name and once under no name (rule 6)."""

from collections.abc import Iterator, Mapping
from functools import partial

import pyarrow.compute as pc

from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding, some_of
from gpuledger.core.hostlist import short_name
from gpuledger.core.times import within
from gpuledger.ledger.catalog.files import FileKind
from gpuledger.ledger.catalog.index import Index
from gpuledger.ledger.query.jobs import JobFiles
from gpuledger.ledger.store import Transaction
from gpuledger.metering.nodes.fleet import hosts_in
from gpuledger.metering.pods.records import LABEL_FACTS
from gpuledger.metering.runs.run_records import held_intervals, holding_during, uids, without_removed_rows
from gpuledger.model.evidence import DEFAULT_CLUSTER, Kind, Span, Subject
from gpuledger.pipeline.ingest.watched_clusters import refuse_second_name


def check_cluster(
    transaction: Transaction, cluster_id: int, facts: Mapping[Subject, list[Span]], of_runs: bool
) -> Iterator[Finding]:
    """Compares a cluster with every other. The caller must first have put the whole window into the index.

    If a named cluster and the unnamed one share a card, node, pod or job, this raises. If two named clusters share a
    card or a job, it yields a warning.
    """
    names = transaction.catalog.clusters()
    name = names.pop(cluster_id)
    for other_id, other in names.items():
        own_index, other_index = transaction.index(cluster_id), transaction.index(other_id)
        if DEFAULT_CLUSTER not in (name, other):
            refuse_second_name(name, own_index, other, other_index, facts)
            cards = _in_both(Kind.CARD, facts, other_index)
            if cards := cards or _jobs_in_both(transaction, cluster_id, other_id, only_billed=True):
                yield Finding(
                    "card_in_two_clusters",
                    "warning",
                    name,
                    f"{some_of(cards)} reported in both {name!r} and {other!r} at the same time, and counts in both.",
                    "If they are one cluster, retract one of the ingests (`gpuledger ingests`).",
                )
            continue
        common = _in_both(Kind.CARD, facts, other_index) or _nodes_in_both(own_index, other_index)
        common = common or _in_both(Kind.POD, facts, other_index) or _jobs_in_both(transaction, cluster_id, other_id)
        if not common:
            continue
        if name == DEFAULT_CLUSTER:
            raise InputError(
                f"This source names no cluster for {some_of(common)}, which also appears under the cluster {other!r}. "
                f"So that nothing is billed twice, pass --cluster {other}."
            )
        if of_runs:
            raise InputError(
                f"These records put {some_of(common)} in the cluster {name!r}, and the ledger has it under no cluster "
                f"name. So that nothing is billed twice, pass --cluster {DEFAULT_CLUSTER} to keep them together, or "
                f"first run `gpuledger rename-cluster {DEFAULT_CLUSTER} {name}`."
            )
        raise InputError(
            f"This source puts {some_of(common)} in the cluster {name!r}, and other data names no cluster for it. "
            f"So that nothing is billed twice, pass --cluster {name} with all of its sources. If that data is "
            f"in the ledger already, first run `gpuledger rename-cluster {DEFAULT_CLUSTER} {name}`, or retract it."
        )


def _in_both(kind: Kind, facts: Mapping[Subject, list[Span]], other: Index) -> list[str]:
    """Returns the subjects of a kind that are in both the new facts and the other cluster's index at the same time.

    A pod counts only if one cluster knows it from GPU labels alone and the other from Kubernetes' records alone.
    """
    common, in_other = [], other.facts_about(subject for subject in facts if subject.kind == kind)
    for subject, others in in_other.items():
        spans = facts[subject]
        if _overlap(spans, others) and (kind == Kind.CARD or not _sides(spans) & _sides(others)):
            common.append(subject.name)
    return common


def _sides(spans: list[Span]) -> set[bool]:
    """Returns how a pod is known: True stands for GPU labels, and False for Kubernetes' records."""
    return {span.fact in LABEL_FACTS for span in spans}


def _overlap(one: list[Span], other: list[Span]) -> bool:
    first_ms = max(min(span.first_ms for span in spans) for spans in (one, other))
    return first_ms <= min(max(span.last_ms for span in spans) for spans in (one, other))


def _nodes_in_both(one: Index, other: Index) -> list[str]:
    """Returns the cards that both clusters have or, if there are none, the nodes that both have.

    A node name is left out if each cluster has cards of its own under it, since two machines can have one name.
    """
    cards, other_cards = one.facts_of_kind(Kind.CARD), other.facts_of_kind(Kind.CARD)
    if same_cards := cards.keys() & other_cards.keys():
        return [subject.name for subject in same_cards]
    hosts, other_hosts = set(map(short_name, hosts_in(cards))), set(map(short_name, hosts_in(other_cards)))
    in_both = (hosts | _node_names(one)) & (other_hosts | _node_names(other))
    return list(in_both - (hosts & other_hosts))


def _node_names(index: Index) -> set[str]:
    return {short_name(subject.name) for subject in index.facts_of_kind(Kind.NODE)}


def _jobs_in_both(transaction: Transaction, one_id: int, other_id: int, *, only_billed: bool = False) -> list[str]:
    """Returns jobs that both clusters have a record of, or that one has a record of and the other only labels for."""
    one_files = transaction.catalog.files(FileKind.JOBS, cluster_id=one_id)
    other_files = transaction.catalog.files(FileKind.JOBS, cluster_id=other_id)
    for job_file in {entry.fingerprint for entry in one_files} & {entry.fingerprint for entry in other_files}:
        (one,) = JobFiles(transaction, one_id).called([job_file])
        (other,) = JobFiles(transaction, other_id).called([job_file])
        if only_billed:
            one, other = without_removed_rows(one), without_removed_rows(other)
        if common := one["job"].filter(pc.is_in(uids(one), uids(other))).to_pylist():
            return [f"job {job}" for job in common]
    for labelled_id, recorded_id, own_records in ((one_id, other_id, one_files), (other_id, one_id, other_files)):
        if own_records:
            continue
        if job := _first_labelled_job(transaction.index(labelled_id), JobFiles(transaction, recorded_id)):
            return [f"job {job}"]
    return []


def _first_labelled_job(labelled: Index, recorded: JobFiles) -> str | None:
    """Returns a job that one cluster's GPU labels name while the other cluster's record has it running."""
    if not labelled.has_any(Kind.JOB):
        return None
    for during in labelled.time_range():
        runs = recorded.select(partial(holding_during, interval=during), during)
        jobs: list[str] = runs["job"].to_pylist()
        starts_ms, ends_ms = (edge.tolist() for edge in held_intervals(runs))
        for job, raw_id, start_ms, end_ms in zip(jobs, runs["raw_id"].to_pylist(), starts_ms, ends_ms, strict=True):
            if within(labelled.time_ranges(Kind.JOB, {job, raw_id}), [(start_ms, end_ms)]):
                return job
    return None
