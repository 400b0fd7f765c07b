"""A column of times gives what its cells give one by one, without parsing each of them."""

import random
from datetime import datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

import pytest

from gpuledger.sources.tables.cells import BadCell
from gpuledger.sources.tables.dates import moment_in
from gpuledger.sources.tables.time_columns import NO_MOMENT, read_moments

# The clocks change in Berlin, and by half an hour on Lord Howe Island. The last two are the ends of the allowed time.
NEAR = [
    "2026-03-29 01:00",
    "2026-10-25 01:00",
    "2026-04-05 00:30",
    "2026-10-04 01:00",
    "2014-12-31 23:00",
    "2049-12-31 22:00",
]
FORMS = [
    *(
        "%Y-%m-%dT%H:%M:%S",
        "%Y-%m-%d %H:%M",
        "%Y-%m-%dT%H:%M:%S.%f",
        "%Y-%m-%d %H:%M:%S.%f+05:30",
        "%Y-%m-%dT%H:%M:%SZ",
    ),
    *("%d/%m/%Y %I:%M:%S %p", "%d.%m.%Y %H:%M Uhr", "%a %b %d %H:%M:%S CET %Y", "%d %B %Y %H.%M-03:30", "%Y-%m-%d"),
    *("%Y-%m-%d 24:%M", "%Y-%m-%d %H:%M:60", "%d/%m/%Y %H:%M:%S,%f", "%H:%M", "%Y-02-30 %H:%M", "", "n/a"),
]


def random_cell(rng):
    moment = datetime.fromisoformat(rng.choice(NEAR)) + timedelta(microseconds=500 * rng.randrange(3 * 7_200_000))
    if rng.random() < 0.1:
        return str(int((moment - datetime(1970, 1, 1)).total_seconds() * rng.choice([1, 1000, 100])))  # noqa: DTZ001
    text = moment.strftime(rng.choice(FORMS))
    at = rng.randrange(len(text) + 1)
    return text if rng.random() < 0.9 else text[:at] + rng.choice(["", *"069:. \u0663"]) + text[at + 1 :]


@pytest.mark.parametrize("zone", ["UTC", "Europe/Berlin", "Australia/Lord_Howe", "Asia/Kolkata"])
def test_a_column_has_the_times_and_the_errors_of_its_cells(zone):
    rng, read = random.Random(zone), partial(moment_in, ZoneInfo(zone), "dmy")
    cells, moments, causes = [random_cell(rng) for _ in range(5000)], [], {}
    for index, cell in enumerate(cells):
        try:
            moments.append(list(read(cell) or NO_MOMENT))
        except BadCell as error:
            moments.append(list(NO_MOMENT))
            causes[index] = str(error)
    found, found_causes = read_moments(cells, read, is_text=True)
    assert found.tolist() == moments and found_causes == causes


@pytest.mark.parametrize("form", ["%Y-%m-%dT%H:%M:%S+01:00", "%d/%m/%Y %I:%M %p", "%Y-%m-%d %H:%M:%S.250"])
def test_only_the_ends_of_each_hour_are_parsed(form):
    start, parsed = datetime.fromisoformat("2026-11-02 08:00"), []
    cells = [(start + timedelta(seconds=seconds)).strftime(form) for seconds in range(0, 3 * 3600, 7)]
    read_moments(cells, lambda cell: parsed.append(cell) or moment_in(ZoneInfo("UTC"), "dmy", cell), is_text=True)
    assert len(parsed) == 6
