"""What the owner of a subject is told."""

from msgspec.structs import replace

from gpuledger.actions import notices
from gpuledger.model.cases import Case, Change, Subject
from gpuledger.model.settings.schema import Settings

SUBJECT = Subject(kind="Job", cluster="default", namespace="lab", name="train")
CASE = Case(id="c1", policy="p", when="idle", subject=SUBJECT, since_ms=0, seen_ms=0, reason="It is due.", steps=())
CHANGE = Change(lever="suspend", action="suspend it", undo="resume it", target="uid")


def test_a_stop_says_what_is_lost_and_how_to_go_on():
    warning = notices.write_warning(CASE, CHANGE, 0, "", Settings()).finding
    assert "at 1970-01-01 00:00 UTC" in warning.message and "not saved will be lost" in warning.message
    assert notices.write_action_notice(CASE, CHANGE).finding.remedy.startswith("If you still need it, resume it")


def test_a_hold_with_no_grace_offers_no_time_and_says_when_it_ends():
    case = replace(CASE, when="over_budget")
    warning = notices.write_warning(case, CHANGE, None, "", Settings()).finding
    assert warning.message == "It is due. The policy 'p' is about to suspend it. What is running goes on."
    assert not warning.remedy
    assert "renews or is raised" in notices.write_action_notice(case, CHANGE).finding.remedy


def test_a_subject_with_no_lever_is_told_why():
    assert notices.write_plea(CASE, "Its volumes would go.").finding.remedy.startswith("Its volumes would go.")
