"""Each way in which the witnesses can disagree has a module here. docs/guide/reconciliation.md lists their causes.

A check runs beside every report. So it first looks at something small, such as the catalog or `Scope.node_sums`, and
reads hourly rows or whole records only where that gives it a reason to.
"""

from collections.abc import Callable, Iterable

from gpuledger.books.reconciliation.checks import (
    busy_without_holder,
    doubtful_records,
    expired_labels,
    fractions,
    guessed_shares,
    left_out_cards,
    letter_case,
    lulls,
    omitted_annotations,
    outlived_label,
    overbooked,
    repeated_runs,
    reservation_pod,
    silent_node,
    silent_source,
    skipped_rows,
    slurm_shares,
    suspensions,
    two_clusters,
    unbilled_shares,
    unconfirmed_account,
    undescribed_nodes,
    unexported_metadata,
    unmeasured_usage,
    unsized_pods,
    untracked_gpus,
    unwatched_time,
)
from gpuledger.books.reconciliation.doubts import Doubt
from gpuledger.books.reconciliation.scope import Scope


def _check_tokens(scope: Scope) -> Iterable[Doubt]:
    """Checks the token counters if any cost is spread by them. Other sites' reports need not load that subject."""
    if not any(rule.spread == "tokens" for rule in scope.settings.team):
        return ()
    from gpuledger.books.reconciliation.checks import token_totals

    return token_totals.check(scope)


CHECKS: tuple[Callable[[Scope], Iterable[Doubt]], ...] = (
    busy_without_holder.check,
    reservation_pod.check,
    overbooked.check,
    outlived_label.check,
    silent_source.check,
    unwatched_time.check,
    silent_node.check,
    lulls.check,
    skipped_rows.check,
    left_out_cards.check,
    unmeasured_usage.check,
    two_clusters.check,
    expired_labels.check,
    unconfirmed_account.check,
    omitted_annotations.check,
    unexported_metadata.check,
    letter_case.check,
    doubtful_records.check,
    suspensions.check,
    untracked_gpus.check,
    slurm_shares.check,
    guessed_shares.check,
    undescribed_nodes.check,
    fractions.check,
    unsized_pods.check,
    unbilled_shares.check,
    repeated_runs.check,
    _check_tokens,
)
