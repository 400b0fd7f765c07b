"""Holds a Slurm account by setting its GrpTRES for GPUs to 0. New GPU jobs then wait, and running ones go on.

GrpTRESMins would look more like a budget, but at that limit Slurm kills the jobs that run.
"""

import re
from collections.abc import Mapping

from gpuledger.actions.levers.local_slurm import LocalSlurm
from gpuledger.actions.places import ACCOUNT, accounts_under
from gpuledger.actions.protocols import Actionable, LeverError, Spared
from gpuledger.core.findings import some_of
from gpuledger.model.cases import Case, Change, Subject

_GPU_TRES = re.compile(r"gres/(gpu|shard|mps)(:.*)?")
_NO_LIMIT = "-1"
# sacctmgr splits a list of names at commas, and takes quotes off.
_PLAIN_NAME = re.compile(r"[^,'\"\[\]\s]+")


class AccountLever:
    name = "slurm_limit"

    def __init__(self, slurm: LocalSlurm) -> None:
        self._slurm = slurm

    def handles(self, subject: Subject) -> bool:
        return subject.kind == ACCOUNT and self._slurm.may_be(subject.cluster)

    def look(self, subject: Subject) -> Actionable | Spared:
        slurm, title = self._slurm, subject.title
        if not slurm.is_named(subject.cluster) or not _PLAIN_NAME.fullmatch(subject.name):
            return Spared(f"{title} cannot be named to the Slurm of this host.", may_warn=True)
        if not (found := self._read(subject)):
            return Spared(f"{title} is gone.")
        if "limits" not in slurm.settings.get("AccountingStorageEnforce", ""):
            raise LeverError("Slurm would ignore a limit. Add limits to AccountingStorageEnforce in slurm.conf.")
        # The limit also binds the accounts below this one.
        tree = slurm.show("association", "Account,User,ParentName", f"Clusters={slurm.name}")
        below = accounts_under(subject.name, {account: parent for account, user, parent in tree if not user})
        if unjudged := {*below} - {member.name for member in subject.members}:
            return Spared(f"{title} has new accounts below it: {some_of(sorted(unjudged))}.")
        association, limits = found
        tracked = [
            name for name in slurm.settings.get("AccountingStorageTRES", "").split(",") if _GPU_TRES.fullmatch(name)
        ]
        # A limit on `gres/gpu` covers every type of GPU.
        needed = [name for name in tracked if ":" not in name or name.partition(":")[0] not in tracked]
        if not needed:
            raise LeverError("Slurm cannot limit GPUs. Add gres/gpu to AccountingStorageTRES in slurm.conf.")
        if not (before := {name: limits.get(name, _NO_LIMIT) for name in needed if limits.get(name) != "0"}):
            return Spared(f"Somebody else already holds {title}.")
        change = Change(
            lever=self.name,
            action="keep its new GPU jobs waiting, with a GrpTRES of 0",
            undo=f"set its GrpTRES back to {_describe(before)}",
            target=association,
            data={"before": before},
        )
        return Actionable(change)

    def apply(self, case: Case) -> Change:
        assert case.change
        before = case.change.data["before"]
        if not self.has_applied(case):
            if self._read_own_limits(case) != before:
                raise LeverError(f"The limits of {case.subject.title} have just been changed, and were left alone.")
            self._write(case.subject, dict.fromkeys(before, "0"))
            if not self.has_applied(case):
                raise LeverError(f"sacctmgr did not limit {case.subject.title}. Check this user's AdminLevel in Slurm.")
        return case.change

    def has_applied(self, case: Case) -> bool:
        return {*self._read_own_limits(case).values()} == {"0"}

    def undo(self, case: Case) -> str:
        assert case.change
        title, before, limits = case.subject.title, case.change.data["before"], self._read_own_limits(case)
        if not limits:
            return f"{title} is gone, so there was nothing to undo."
        if not (restored := {name: before[name] for name in before if limits[name] == "0"}):
            return f"{title} no longer has this limit, and was left as it is."
        self._write(case.subject, restored)
        if "0" in self._read_own_limits(case).values():
            raise LeverError(f"sacctmgr did not lift the limit of {title}. Check this user's AdminLevel in Slurm.")
        return f"The GrpTRES of {title} was set back to {_describe(restored)}."

    def _read(self, subject: Subject) -> tuple[str, dict[str, str]] | None:
        """Returns the id of the account's own association, and its GrpTRES."""
        self._slurm.require(subject.cluster)
        conditions = f"Clusters={self._slurm.name}", f"Accounts={subject.name}"
        for association, account, user, tres in self._slurm.show("association", "ID,Account,User,GrpTRES", *conditions):
            if account == subject.name and not user:
                return association, dict(re.findall(r"([^=,]+)=([^,]+)", tres))
        return None

    def _read_own_limits(self, case: Case) -> dict[str, str]:
        """Returns the limits that the case is about, or none if the account is gone."""
        assert case.change
        association, limits = self._read(case.subject) or ("", {})
        names = case.change.data["before"] if association == case.change.target else ()
        return {name: limits.get(name, _NO_LIMIT) for name in names}

    def _write(self, subject: Subject, limits: Mapping[str, str]) -> None:
        where = "where", f"Names={subject.name}", f"Clusters={self._slurm.name}"
        self._slurm.run("sacctmgr", "--immediate", "modify", "account", *where, "set", f"GrpTRES={_spell(limits)}")


def _describe(limits: Mapping[str, str]) -> str:
    return _spell(limits) + (f" ({_NO_LIMIT} is no limit)" if _NO_LIMIT in limits.values() else "")


def _spell(limits: Mapping[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in limits.items())
