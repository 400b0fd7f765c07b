"""The accounting rules for hours, as pure functions from evidence to hourly usage.

docs/concepts/accounting.md states each rule with an example. Start reading at `meter.meter`, which calls most of the
rest. The main code of each rule is:

- rule 1, a reading lasts until the next: `readings.steps.Steps.from_series`, and `readings.slow_scrapes`
- rule 2, a card has one timeline: `readings.timelines.Timelines`
- rule 3, false readings are unmeasured: `readings.false_readings.TrustedReadings` (`sources` drops impossible values)
- rule 4, which cards are in the fleet: `nodes.fleet.build_fleet` and `nodes.membership.apply_listing`
- rule 5, hours are those of the time zone: `meter.meter`
- rule 6, the result depends on the data alone: `runs.current_records.merge_records`, `changes` and `setting_changes`
- rule 7, the scheduler's record wins: `labels.observations` and `holdings.build_history`
- rule 8, how long a pod or a run holds: `pods.records.records_of` and `runs.run_records.held_intervals`
- rule 9, with no record the labels name the holder: `labels.holder_named` and `exporter_pods.ExporterPods`
- rule 10, a holding that no label places takes the busiest cards: `placement.placer.place`
- rule 11, a shared card counts once: `nodes.node_state.NodeState.unit_size`, and for fractions `placement.part_sizes`
- rule 12, power is the card's: `readings.measures.sum_hourly_rows`
- rule 20, each token counts once: `tokens`

The rules for money, from rule 13 on, are in `billing` and `books`.
"""

# Raise this with any change that would meter the same evidence differently: the index and usage are then rebuilt.
RULES_VERSION = 3
