"""The engine, with a stand-in for the kind of policy. A subject is warned at minute 20, and is due at minute 40."""

import random
from contextlib import suppress

import pytest

import gpuledger
from gpuledger.actions.protocols import Spared
from gpuledger.schedule.context import Stopped
from tests.actions.stand_ins import POLICY, Listed, Site
from tests.scenario import DAY, HOUR, MINUTE, Books, Recording, stop_clock, unix

HOLD = '[[policy]]\nname = "hold"\nwhen = "over_budget"\nmatch = { team = "lab" }\nenforce = true\n'


def warned(books, *names, settings="", **options):
    site = Site(books.configure(POLICY + settings), Listed(*names or ["a"], **options))
    site.round(0)
    assert set(site.round(20 * MINUTE).values()) == {"warn"}
    return site


def test_it_warns_waits_acts_and_tells_once(books):
    site = Site(books.configure(POLICY), Listed("a"))
    steps = [site.round(minute * MINUTE).get("Job/a") for minute in (0, 19, 20, 39, 40, 60)]
    assert steps == ["wait", "wait", "warn", "wait", "act", None]
    assert site.lever.applied == ["a"] and site.inbox.codes == ["action_warning", "action_taken"]
    (case,) = site.cases
    assert [step.step for step in case.steps] == ["notice", "warn", "intend", "act"]
    assert (case.applied, case.undo) == (True, "start it")


def test_a_policy_that_is_not_enforced_touches_nothing(books):
    site = Site(books.configure(POLICY.replace("true", "false")), Listed("a"))
    for hour in range(3):
        site.round(hour * HOUR)
        assert [(one.applied, one.enforced) for one in site.result.actions] == [(False, False)]
    assert site.lever.looked == site.inbox.notices == site.cases == []


def test_ending_enforcement_ends_the_countdown(books):
    site = warned(books)
    books.configure(POLICY.replace("true", "false"))
    site.round(HOUR)
    assert site.lever.applied == [] and site.cases[0].stage == "cancelled"


def test_a_shorter_policy_does_not_break_the_warnings_promise(books):
    site = warned(books)
    books.configure(POLICY.replace("40m", "21m"))
    assert site.round(39 * MINUTE) == {"Job/a": "wait"}


def test_the_countdown_starts_when_the_warning_is_delivered(books):
    site = Site(books.configure(POLICY), Listed("a"))
    site.inbox.is_down = True
    assert [site.round(at)["Job/a"] for at in (0, HOUR, 2 * HOUR)] == ["wait", "fail", "fail"]
    assert site.findings == ["not_delivered"]
    site.inbox.is_down = False
    assert [site.round(3 * HOUR + at * MINUTE)["Job/a"] for at in (0, 19, 20)] == ["warn", "wait", "act"]


def test_with_nobody_to_warn_nothing_is_done(books):
    site = Site(books.configure(POLICY), Listed("a"))
    site.inbox.has_address = False
    assert [site.round(at)["Job/a"] for at in (0, HOUR, 2 * HOUR)] == ["wait", "held_back", "held_back"]
    assert site.findings == ["nobody_to_warn"]


def test_what_no_lever_can_stop_is_only_warned(books):
    site = Site(books.configure(POLICY), Listed("a"))
    site.lever.spared["a"] = Spared("An operator owns it.", may_warn=True)
    assert [site.round(at)["Job/a"] for at in (0, HOUR)] == ["wait", "warn"]
    site.lever.spared.clear()
    assert site.round(2 * HOUR) == {"Job/a": "wait"} and "will" not in site.inbox.notices[0].finding.message


@pytest.mark.parametrize("twin", ["over", "exempt", "reused name", "old warning"])
def test_a_countdown_ends(books, twin):
    site = warned(books)
    if twin == "over":
        site.kind.due.clear()
    elif twin == "exempt":
        site.lever.spared["a"] = Spared("It is exempt.")
    elif twin == "reused name":
        site.lever.uids["a"] = "2"
    site.round(2 * DAY if twin == "old warning" else HOUR)
    assert site.lever.applied == [] and site.cases[0].stage == "cancelled"


def test_the_uid_is_checked_again_after_the_newest_readings(books):
    site = warned(books)
    site.kind.needs_newest_readings, site.read_newest = True, lambda: site.lever.uids.update(a="2")
    assert site.round(HOUR) == {"Job/a": "cancel"}


def test_snoozing_by_command_has_a_limit(books):
    site = warned(books)
    case_id = site.cases[0].id
    assert books.ledger.snooze(case_id, "45m").due_at.timestamp() == unix(85 * MINUTE)
    assert books.ledger.snooze(case_id).due_at.timestamp() == unix(100 * MINUTE)
    with pytest.raises(gpuledger.InputError, match="no further"):
        books.ledger.snooze(case_id)
    assert [site.round(at * MINUTE)["Job/a"] for at in (99, 100)] == ["wait", "act"]
    with pytest.raises(gpuledger.InputError, match="No countdown"):
        books.ledger.snooze(case_id)


def test_snoozing_by_annotation_has_the_same_limit(books):
    site = warned(books)
    site.lever.snoozed["a"] = int(unix(300 * DAY) * 1000)
    assert [site.round(at * MINUTE)["Job/a"] for at in (40, 99, 100)] == ["snooze", "wait", "act"]


def test_a_snooze_just_before_the_action_wins(books):
    site = warned(books)
    look, case_id = site.lever.look, site.cases[0].id

    def snooze_at_the_last_look(subject):
        if len(site.lever.looked) == 2:
            books.ledger.snooze(case_id, "10m")
        return look(subject)

    site.lever.look = snooze_at_the_last_look
    assert site.round(40 * MINUTE) == {"Job/a": "wait"} and site.lever.applied == []


@pytest.mark.parametrize("call", ["look", "apply"])
def test_a_failing_lever_is_recorded_told_once_and_tried_three_times(books, call):
    site = warned(books)
    site.lever.failing.add(call)
    assert [site.round(hour * HOUR)["Job/a"] for hour in range(1, 6)] == ["fail"] * 3 + ["held_back"] * 2
    assert [(one.finding.code, one.team) for one in site.inbox.notices[1:]] == [("lever_failed", None)]
    assert [step.detail for step in site.cases[0].steps if step.step == "fail"] == [f"To {call} is forbidden."] * 3
    assert site.findings == ["lever_failed"]


def test_an_action_whose_answer_was_lost_is_not_repeated_and_can_be_undone(books, use_lever):
    site = warned(books)
    site.lever.failing.add("answer")
    assert [site.round(hour * HOUR)["Job/a"] for hour in (1, 2)] == ["fail", "act"]
    use_lever(site.lever)
    for _ in range(2):
        assert books.ledger.undo_action(site.cases[0].id).stage == "undone"
    assert site.round(3 * HOUR) == {} and site.lever.applied == site.lever.undone == ["a"]


def test_a_hold_is_placed_at_once_and_lifted_when_it_is_over(books):
    site = Site(books.configure(HOLD), Listed("a", lifts=True))
    assert site.round(0) == {"Job/a": "act"} and site.round(HOUR) == {}
    site.kind.due.clear()
    site.lever.failing.add("undo")
    assert [site.round(hour * HOUR)["Job/a"] for hour in range(2, 7)] == ["fail"] * 3 + ["held_back"] * 2
    assert site.findings == ["lever_failed"] and "still in force" in site.result.findings[0].remedy
    site.lever.failing.clear()
    assert site.round(2 * DAY) == {"Job/a": "lift"} and site.lever.off == {} and site.findings == []
    assert site.inbox.codes == ["action_warning", "action_taken", "lever_failed", "action_undone"]


def test_a_hold_whose_policy_is_not_enforced_any_more_is_pointed_out(books):
    site = Site(books.configure(HOLD), Listed("a", lifts=True))
    site.round(0)
    books.configure(HOLD.replace("true", "false"))
    site.kind.due.clear()
    site.round(HOUR)
    assert site.findings == ["hold_left"] and site.lever.undone == []


def test_the_breaker_stops_a_whole_batch_until_it_is_reset(books):
    site = warned(books, *"abc", settings="[actions]\nmax_actions = 2")
    for at in (HOUR, 3 * HOUR):
        assert set(site.round(at).values()) == {"held_back"} and site.findings == ["breaker_tripped"]
    assert site.inbox.codes.count("breaker_tripped") == 1 and site.lever.applied == []
    assert f"After a reset, the policy would {site.cases[0].action}." in site.result.actions[0].detail
    assert books.ledger.reset_breaker(reason="They are idle") and not books.ledger.reset_breaker(reason="Again")
    assert set(site.round(4 * HOUR).values()) == {"act"}


@pytest.mark.parametrize(("minute", "step"), [(99, "held_back"), (101, "act")])
def test_the_breaker_counts_across_rounds_and_policies(books, minute, step):
    limit = "[actions]\nmax_actions = 2"
    warned(books, *"ab", settings=limit).round(40 * MINUTE)
    other = Site(books.configure(HOLD + limit), Listed("c", lifts=True))
    other.round(minute * MINUTE)
    assert other.cases[-1].applied == (step == "act") and bool(other.result.breaker_tripped_at) == (step != "act")


@pytest.mark.parametrize(("names", "gpus", "acts"), [("ab", 1, True), ("abc", 1, False), ("a", 8, True)])
def test_the_breaker_guards_a_quarter_of_eight_gpus(books, names, gpus, acts):
    recording = Recording()
    for card in range(8):
        recording.gpu(card, 0, 20 * MINUTE, step=60)
    site = warned(books.ingest(recording), *names, gpus=gpus)
    site.round(HOUR)
    assert site.lever.applied == (list(names) if acts else [])


def test_records_survive_a_restore_and_a_rename_but_countdowns_do_not(books, tmp_path):
    site = warned(books.ingest(Recording().gpu(0, 0, MINUTE)), *"ab")
    books.ledger.snooze(next(case.id for case in site.cases if case.subject == "Job/b"))
    site.round(40 * MINUTE)
    books.ledger.rename_cluster("default", "prod")
    books.ledger.backup(tmp_path / "backup")
    restored = Site(Books(tmp_path / "restored", POLICY), site.kind)
    restored.books.ledger.restore(tmp_path / "backup")
    stages = {case.subject: (case.cluster, case.stage) for case in restored.cases}
    assert stages == {"Job/a": ("prod", "applied"), "Job/b": ("prod", "cancelled")}
    restored.round(3 * HOUR)
    assert restored.lever.applied == []


class Killed(BaseException):
    pass


def interrupt(site, chance, what):
    """Calls `what` by chance before and after each commit, message and call of the lever."""
    busy = []

    def at_step():
        if not busy and chance():
            busy.append(True)
            try:
                what()
            finally:
                busy.clear()

    site.at_step = site.lever.at_step = site.inbox.at_step = at_step


def live_through_a_hold(site, now):
    """The condition holds for 70 minutes, and then ends. Returns the times of the first warning and action."""
    times = {}
    for now[0] in range(0, 100 * MINUTE, 10 * MINUTE):
        if now[0] > 70 * MINUTE:
            site.kind.due.clear()
        with suppress(Killed):
            site.round(now[0])
        for event, happened in (("warn", "action_warning" in site.inbox.codes), ("act", site.lever.applied)):
            if happened:
                times.setdefault(event, now[0])
    return times


def test_a_kill_between_any_two_steps_repeats_no_action_and_loses_no_undo(tmp_path):
    for last_step in range(100):
        site = Site(Books(tmp_path / str(last_step), POLICY), Listed("a", lifts=True))
        steps = iter(range(1000))

        def kill():
            raise Killed

        interrupt(site, lambda steps=steps, last_step=last_step: next(steps) == last_step, kill)
        times = live_through_a_hold(site, [0])
        site.round(2 * HOUR)
        assert site.lever.applied == site.lever.undone == ["a"], last_step
        assert times["act"] >= times["warn"] + 20 * MINUTE
        assert [case.stage for case in site.cases] == ["undone"]
        assert {"action_taken", "action_undone"} <= {*site.inbox.codes}
        if next(steps) <= last_step:
            break
    assert 25 < last_step < 99


NAMES = [f"job-{number:02}" for number in range(25)]


def test_many_warnings_take_few_transactions(books):
    site, edges = Site(books.configure(POLICY), Listed(*NAMES)), []
    site.round(0)
    site.at_step = lambda: edges.append(True)
    assert list(site.round(20 * MINUTE).values()) == ["warn"] * 25
    # Each of three batches has two transactions, and each transaction has a start and an end.
    assert len(edges) == 3 * 2 * 2
    assert [case.stage for case in site.cases] == ["warned"] * 25


@pytest.mark.parametrize(("error", "seconds_each", "repeated"), [(Killed, 0, 4), (Killed, 2, 0), (Stopped, 0, 0)])
def test_an_end_among_warnings_loses_none_and_repeats_at_most_a_batch(books, error, seconds_each, repeated):
    site = Site(books.configure(POLICY), Listed(*NAMES))
    site.round(0)
    deliver = site.inbox.deliver

    def end():
        raise error

    def deliver_fourteen(notice):
        if len(site.inbox.notices) == 14:
            if error is Killed:
                # A process that is killed commits nothing on its way out.
                site.at_step = end
            end()
        stop_clock(unix(20 * MINUTE + seconds_each * (len(site.inbox.notices) + 1)))
        return deliver(notice)

    site.inbox.deliver = deliver_fourteen
    with pytest.raises(error):
        site.round(20 * MINUTE)
    assert sum(case.stage == "warned" for case in site.cases) == 14 - repeated
    site.inbox.deliver, site.at_step = deliver, lambda: None
    site.round(25 * MINUTE)
    assert (len(site.inbox.notices), {case.stage for case in site.cases}) == (25 + repeated, {"warned"})


@pytest.mark.parametrize("seed", range(4))
def test_a_second_replica_between_any_two_steps_repeats_no_action(books, seed):
    site, now, draw = Site(books.configure(POLICY), Listed(*"abc", lifts=True)), [0], random.Random(seed)
    interrupt(site, lambda: draw.random() < 0.25, lambda: site.round(now[0]))
    live_through_a_hold(site, now)
    assert sorted(site.lever.applied) == sorted(site.lever.undone) == list("abc")
    assert [case.stage for case in site.cases] == ["undone"] * 3
