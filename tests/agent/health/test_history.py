"""When a fault began, and when it is over. Times are minutes after the first boot."""

import pytest

from gpuledger.agent.health.history import History, record_repair
from gpuledger.agent.health.verdicts import Fault, Outcome
from gpuledger.model.health import Action, Check, Status, repair_marked_in, with_repair_mark

BOOT_MS = 1_800_000_000_000
ECC = Fault("uncorrected_errors", Status.CRITICAL, Action.RESET_GPU, "ECC", part="0000:91:00")


def ms(minute):
    return BOOT_MS + minute * 60_000


def xid(first, last=None, status=Status.CRITICAL, **card):
    times = {"first_ms": ms(first), "last_ms": ms(last or first)}
    return Fault("xid_79", status, Action.REBOOT, "XID", is_event=True, **times, **(card or {"part": "0000:91:00"}))


@pytest.fixture
def standing(tmp_path):
    """Plays one run of a new process, and returns the status and the first and last minutes of each fault."""

    def run(minute, *faults, boot=0, unread=()):
        history = History(tmp_path)
        history.load(ms(boot))
        outcome = history.join(Check.XID, Outcome(list(faults), list(unread)), ms(minute), {"0000:91:00": "GPU-0"})
        history.save()
        return [
            (one.status, *((at - BOOT_MS) / 60_000 for at in (one.first_ms, one.last_ms))) for one in outcome.faults
        ]

    return run


def test_an_xid_outlives_its_line_in_the_log_but_not_a_boot(standing):
    assert standing(10, xid(5)) == standing(5000) == [("critical", 5, 5)]
    assert standing(5010, boot=5005) == []


def test_a_repair_ends_only_what_is_not_seen_again(standing, tmp_path):
    standing(10, xid(5), ECC)
    record_repair(tmp_path, ms(15))
    assert standing(20, xid(5), ECC) == [("critical", 20, 20)]
    assert standing(30, xid(5, 25)) == [("critical", 25, 25)]


def test_one_xid_from_the_log_and_from_nvml_is_one_fault(standing):
    assert standing(10, xid(5), xid(6, gpu_uuid="GPU-0")) == [("critical", 5, 6)]


def test_a_state_lasts_until_it_is_seen_to_be_gone(standing):
    standing(10, ECC)
    assert standing(11, ECC) == standing(12, unread=["GPU 0 does not answer."]) == [("critical", 10, 11)]
    assert standing(13) == []


def test_a_warning_that_lasts_becomes_critical(standing):
    slow = Fault("power_brake", Status.WARNING, Action.INSPECT, "Slow", critical_after_ms=10 * 60_000)
    assert [standing(minute, slow) for minute in (1, 10, 11)] == [
        [("warning", 1, 1)],
        [("warning", 1, 10)],
        [("critical", 1, 11)],
    ]
    assert (standing(12), standing(13, slow)) == ([], [("warning", 13, 13)])


def test_an_event_that_is_only_a_warning_lasts_a_day(standing):
    warning = xid(5, status=Status.WARNING)
    assert (standing(1445, warning), standing(1446, warning)) == ([("warning", 5, 5)], [])


def test_damaged_files_count_as_missing(standing, tmp_path):
    (tmp_path / "history.json").write_text('{"faults": {"xid": [{"cau')
    (tmp_path / "repaired").write_text("yesterday")
    assert standing(10, xid(5)) == standing(11) == [("critical", 5, 5)]


def test_without_a_folder_to_write_the_process_still_remembers(tmp_path):
    (tmp_path / "file").touch()
    history = History(tmp_path / "file/folder")
    for faults in ([xid(5)], []):
        history.load(BOOT_MS)
        assert len(history.join(Check.XID, Outcome(faults), ms(10), {}).faults) == 1
        history.save()
    assert "Cannot write" in history.write_error


def test_the_mark_of_a_repair_keeps_the_sites_comment():
    comment = with_repair_mark(with_repair_mark("ticket 12", 1000), BOOT_MS + 250)
    assert comment == "ticket 12 gpuledger-repaired=1800000000.250"
    assert (repair_marked_in(comment), repair_marked_in("ticket 12")) == (BOOT_MS + 250, None)
