"""The settings for the departments above the teams."""

from gpuledger.model.departments import MARK
from gpuledger.model.settings.types import Dated, Name


class Department(Dated, frozen=True, kw_only=True):
    """A department, which teams and other departments roll up to.

    An entry has either `name` or `from_slurm`. Several entries may have one name, each with its own dates.
    """

    name: Name | None = None
    """The department's name, which is the only one of its kind in the whole tree."""
    teams: Name | tuple[Name, ...] = ()
    """Globs of the teams that are directly in the department."""
    parent: Name | None = None
    """The department above this one. With `from_slurm`, it is the one above Slurm's topmost accounts."""
    from_slurm: bool = False
    """Whether each Slurm account that has accounts under it is a department."""

    def __post_init__(self) -> None:
        if bool(self.name) == self.from_slurm:
            raise ValueError("an entry has either a name or from_slurm = true. Give one of them")
        if self.from_slurm and self.teams:
            raise ValueError("teams cannot go with from_slurm. List them in an entry with a name")
        if self.name and MARK in self.name:
            raise ValueError(f"the name cannot have {MARK!r} in it. Name the department above it with `parent`")
