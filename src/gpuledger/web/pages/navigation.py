"""Says which pages a reader is offered. They are grouped into a few sections, each named after its first page."""

from typing import NamedTuple

from gpuledger.api.queries.catalog import Features
from gpuledger.web.auth.access import Caller

# Each of these addresses is a detail of another page, which the navigation marks in its place.
_PARENTS = {"/explain": "/statements", "/case": "/actions", "/certification": "/hardware"}


class Page(NamedTuple):
    path: str
    name: str


class Navigation(NamedTuple):
    sections: list[list[Page]]
    current: str
    """The path of the page to mark."""

    @property
    def current_section(self) -> list[Page]:
        return next((pages for pages in self.sections if any(page.path == self.current for page in pages)), [])


def navigation_for(caller: Caller, features: Features | None, path: str) -> Navigation:
    """Returns the pages that both the site and the caller's role have. An error page knows no `features`."""
    if caller.role == "user":
        return Navigation([[Page("/me", "My work")]], path)
    features = features or Features()
    sees_fleet, is_admin = caller.sees_fleet, caller.role == "admin"
    sections = (
        [("/", "Fleet", sees_fleet), ("/team", "Team", bool(caller.teams))],
        [("/me", "My work", bool(caller.user))],
        [
            ("/usage", "Usage", True),
            ("/departments", "Departments", features.departments and (sees_fleet or bool(caller.departments))),
            ("/inference", "Inference", features.inference),
        ],
        [("/capacity", "Capacity", sees_fleet)],
        [("/waste", "Waste", True), ("/actions", "Actions", features.policies)],
        [
            ("/statements", "Statements", True),
            ("/changes", "Why it changed", True),
            ("/reconciliation", "Reconciliation", True),
            ("/log", "Log", sees_fleet and not is_admin),
        ],
        [("/data-health", "Data health", True)],
        [("/admin", "Month end", is_admin), ("/log", "Log", is_admin), ("/tokens", "Tokens", caller.may_change)],
    )
    offered = ([Page(own, name) for own, name, is_offered in section if is_offered] for section in sections)
    return Navigation([pages for pages in offered if pages], _PARENTS.get(path, path))
