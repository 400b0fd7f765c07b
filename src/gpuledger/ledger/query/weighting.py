"""Billed and estimated time (rules 14 and 15), as SQL.

Rollups and queries share these expressions, which round each row, so all groupings agree. No workload is billed more in
an hour than it held. If one card's weighted time is over its held time, the excess spills into the room that the
workload's other cards have, so no grouping shows more billed than held.
"""

from gpuledger.model.usage import Weighting

WORKLOAD = "cluster_id, namespace, workload, uid"


def weighted_us(weighting: Weighting, filled_us: str) -> str:
    """Returns SQL for a row's signal time, with its gap filled and divided by the calibration, before any cap."""
    return f"round(({weighting.column} + {filled_us}) / {weighting.calibration!r}::DOUBLE)::BIGINT"


def spill(weighted: str) -> str:
    """Returns SQL, aggregated over a workload's hour, for the fraction of its cards' room that the excess fills."""
    over, room = f"greatest({weighted} - time_us, 0)", f"greatest(time_us - {weighted}, 0)"
    return f"least(1, sum({over}) / greatest(sum({room}), 1))"


def billed_and_estimated_us(weighting: Weighting, weighted: str, filled_us: str, spilled: str) -> tuple[str, str]:
    """Returns SQL for a row's billed time, and for the part of it that rests on a mean or on others' readings."""
    value, floor = weighting.column, f"{weighting.floor!r}::DOUBLE"
    used = f"((1 - {floor}) * (least({weighted}, time_us) + greatest(time_us - {weighted}, 0) * {spilled}))"
    borrowed = "((pooled_us + split_us) / greatest(time_us, 1))"
    guessed = f"(({filled_us} + {value} * {borrowed}) / greatest({value} + {filled_us}, 1))"
    return f"round({floor} * time_us + {used})::BIGINT", f"round({used} * {guessed})::BIGINT"


def over_cap(rows: str, weighting: Weighting) -> str:
    """Returns SQL for the held rows whose weighted time is more than their held time."""
    return f"(SELECT * FROM {_filled(rows, weighting)} WHERE status = 'held' AND weighted_us > time_us)"


def billed(rows: str, weighting: Weighting, has_spills: bool) -> str:
    """Returns SQL that adds `billed_us` and `estimated_us` to rows, which must be whole hours of their workloads."""
    filled = _filled(rows, weighting)
    amounts = billed_and_estimated_us(weighting, "weighted_us", "filled_us", "coalesce(spill, 0)")
    billed_us, estimated_us = (f"if(status = 'held', {amount}, 0)" for amount in amounts)
    # The rows are written out twice: DuckDB keeps all of a CTE that is used twice in memory, whatever it is told.
    spills = f"""LEFT JOIN (
        SELECT {WORKLOAD}, hour_ms, {spill("weighted_us")} AS spill FROM {filled} WHERE status = 'held'
        GROUP BY {WORKLOAD}, hour_ms HAVING spill > 0
    ) USING ({WORKLOAD}, hour_ms)"""
    joined = f"{filled} {spills}" if has_spills else f"(SELECT *, NULL::DOUBLE AS spill FROM {filled})"
    return f"(SELECT *, {billed_us} AS billed_us, {estimated_us} AS estimated_us FROM {joined})"


def _filled(rows: str, weighting: Weighting) -> str:
    """Returns SQL for the rows with their gaps filled from the tables `own_means` and `fleet_means`."""
    return f"""(
        SELECT *, (time_us - {weighting.measured_column}) * coalesce(own_mean, fleet_mean, 0) AS filled_us,
               {weighted_us(weighting, "filled_us")} AS weighted_us
        FROM {rows} LEFT JOIN own_means USING ({WORKLOAD})
        LEFT JOIN fleet_means ON gpu_model IS NOT DISTINCT FROM model
    )"""
