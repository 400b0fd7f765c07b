"""Says which pages a reader is offered. They are grouped into a few sections, so that the top bar stays short."""

from typing import NamedTuple

from gpuledger.api.queries.catalog import Features
from gpuledger.web.auth.access import Caller

# Each of these addresses is a detail of another page, which the navigation marks in its place.
_PARENTS = {"/explain": "/statements", "/case": "/actions", "/certification": "/hardware"}


class Page(NamedTuple):
    path: str
    name: str


class Section(NamedTuple):
    name: str
    pages: list[Page]


class Navigation(NamedTuple):
    sections: list[Section]
    current: str
    """The path of the page to mark."""

    @property
    def current_pages(self) -> list[Page]:
        """The pages of the section that the reader is in."""
        return next((pages for _, pages in self.sections if any(page.path == self.current for page in pages)), [])


def navigation_for(caller: Caller, features: Features | None, path: str) -> Navigation:
    """Returns the pages that both the site and the caller's role have. An error page knows no `features`."""
    if caller.role == "user":
        return Navigation([Section("My work", [Page("/me", "My work")])], path)
    features, sees_fleet, is_admin = features or Features(), caller.sees_fleet, caller.role == "admin"
    home = [("/", "Fleet", sees_fleet), ("/team", "Team", bool(caller.teams)), ("/me", "My work", bool(caller.user))]
    sections = {
        next((name for _, name, is_offered in home if is_offered), ""): home,
        "Usage": [
            ("/usage", "Usage", True),
            ("/departments", "Departments", features.departments and (sees_fleet or bool(caller.departments))),
            ("/inference", "Inference", features.inference),
        ],
        "Capacity": [("/capacity", "Capacity", sees_fleet)],
        "Waste": [("/waste", "Waste", True), ("/actions", "Actions", features.policies)],
        "Statements": [
            ("/statements", "Statements", True),
            ("/changes", "Why it changed", True),
            ("/reconciliation", "Reconciliation", True),
            ("/log", "Log", sees_fleet and not is_admin),
        ],
        "Health": [("/data-health", "Data health", True), ("/hardware", "Hardware", sees_fleet)],
        "Admin": [
            ("/admin", "Month end", is_admin),
            ("/log", "Log", is_admin),
            ("/tokens", "Tokens", caller.may_change),
        ],
    }
    offered = (
        Section(title, [Page(own, name) for own, name, is_offered in pages if is_offered])
        for title, pages in sections.items()
    )
    return Navigation([section for section in offered if section.pages], _PARENTS.get(path, path))
