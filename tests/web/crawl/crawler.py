"""Walks the pages over HTTP as one reader, by their links and forms alone, and notes what is wrong.

Every link of every page that is opened is checked for the scope. Links that differ only in the scope, or in the
direction or the column of one table's order, lead to the same code, and only the first of those is opened.
"""

import re
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx

from tests.web.crawl.markup import Markup
from tests.web.test_access_walk import text_of

PERIOD = {"month", "last", "from", "to"}
# The parameters that say which one of its kind a page is about.
_SUBJECT = {"name", "namespace", "in", "line", "id", "ids", "workload", "q", "check", "by", "label"}


def scope_of(parameters):
    is_filter = re.compile(r"team|cluster|gpu_model|where\..*").fullmatch
    return {key: value for key, value in parameters.items() if value and (key in PERIOD or is_filter(key))}


class Address(NamedTuple):
    """A page has hundreds of links, and this takes a fraction of the time that an `httpx.URL` does."""

    path: str
    params: dict[str, str]

    @classmethod
    def of(cls, address, params=None):
        parts = urlsplit(address)
        return cls(parts.path, dict(parse_qsl(parts.query)) if params is None else params)

    def __str__(self):
        return f"{self.path}?{urlencode(self.params)}"


@dataclass
class Crawler:
    client: httpx.Client
    answers: dict[str, str]
    secrets: tuple[str, ...] = ()
    """The names and figures that this reader must never be shown."""
    controls_tried: set = field(default_factory=set)
    """Readers who see the same tables and forms may share this, so that only one of them tries each."""
    problems: list[str] = field(default_factory=list)
    pages: dict[str, str] = field(default_factory=dict)
    """For each path, the address of its fullest page."""
    opened: int = 0
    _sizes: dict[str, int] = field(default_factory=dict)

    def walk(self, start, every_subject):
        """Opens each page that the start leads to. Without `every_subject`, one node stands for all, and so on."""
        waiting, seen = deque([("get", httpx.URL(start), None, "the start", True)]), set()
        while waiting:
            method, address, values, source, goes_on = waiting.popleft()
            reply = self.client.request(method, address, data=values, follow_redirects=True)
            markup = self._check_reply(reply, f"{method} {address} from {source}")
            page = Address.of(str(reply.url))
            for way in markup.ways if markup else ():
                if way.address.startswith("#"):
                    self._expect(way.address[1:] in markup.ids, f"{reply.url} has no {way.address}")
                    continue
                if not way.address.startswith("/") or way.address.startswith("//"):
                    self.problems.append(f"{reply.url} leads away, to {way.address}")
                    continue
                target = Address.of(way.address, way.values if way.method == "get" else None)
                self._check_scope(page, way, target)
                if not goes_on or target.path == "/sign-out":
                    continue
                is_control, kind = _kind_of(page, way, target, every_subject)
                tried = self.controls_tried if is_control else seen
                if kind not in tried:
                    tried.add(kind)
                    posted = way.values if way.method == "post" else None
                    waiting.append(("post" if posted else "get", str(target), posted, reply.url, not is_control))

    def _expect(self, holds, problem):
        if not holds:
            self.problems.append(problem)

    def _check_reply(self, reply, request):
        """Returns the markup of a page, or None for a file or an error."""
        self.opened += 1
        text = text_of(reply)
        found = [one for one in self.secrets if one in text and one not in str(reply.url)]
        self._expect(not found, f"{request} shows {found}")
        is_page = "text/html" in reply.headers["content-type"] and "content-disposition" not in reply.headers
        # A form that is sent back with a hint is no error.
        is_hint = reply.request.method == "POST" and 'role="alert"' in text and reply.status_code < 500
        if reply.status_code != 200 and not is_hint:
            said = re.search(r'id="message">(.*?)</p>', text, re.S)
            self.problems.append(f"{request} gives {reply.status_code}: {said[1] if said else text[:200]}")
            return None
        if not is_page:
            return None
        markup, path = Markup(reply.text, self.answers), reply.url.path
        self._expect(len({*markup.ids}) == len(markup.ids), f"{request} has an id twice")
        self._expect(not (self.secrets and markup.commands), f"{request} tells a tenant to run {markup.commands}")
        self._expect("<b>r&d" not in reply.text and "<i>pod" not in reply.text, f"{request} has a name as markup")
        self._expect(not re.search(r">\s*None\s*<|=None\b", reply.text), f"{request} shows None")
        is_arranged = any(key.endswith((".sort", ".page")) for key in reply.url.params)
        if reply.request.method == "GET" and not is_arranged and len(text) > self._sizes.get(path, 0):
            self.pages[path], self._sizes[path] = str(reply.url), len(text)
        return markup

    def _check_scope(self, page, way, target):
        """The navigation keeps the scope as it is. Any other link may change a part, but only a control drops one."""
        if "footer" in way.within or target.path.startswith("/api/") or target.path == "/sign-out":
            return
        before, after = scope_of(page.params), scope_of(target.params)
        if ".top" in way.within:
            self._expect(before == after, f"{page} leads to {target}, in another scope")
            return
        lost = before.keys() - after.keys() - PERIOD
        if PERIOD & before.keys() and not PERIOD & after.keys():
            lost.add("period")
        if way.text == "Whole life" or "#matches" in way.within:
            lost.discard("period")
        if len(lost) > (".chips" in way.within):
            self.problems.append(f"{page} leads to {target}, without {lost}")


def _kind_of(page, way, target, every_subject):
    """Returns whether a way only rearranges or submits its page, and what it has in common with those of its kind."""
    own = {key: value for key, value in target.params.items() if key not in scope_of(target.params)}
    if way.method != "link":
        return True, (way.method, target.path, frozenset(way.values.keys() - scope_of(way.values).keys() - _SUBJECT))
    if "download" in own or target.path.startswith("/api/"):
        return True, (re.sub(r"\d", "", target.path), own.get("download"), own.get("kind"))
    if arranged := {key for key in own if key.endswith((".sort", ".page"))}:
        return True, (target.path, frozenset(arranged))
    before, after = scope_of(page.params), scope_of(target.params)
    changed = frozenset(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))
    if changed and target.path == page.path and way.within & {".controls", ".chips", ".empty"}:
        return True, (target.path, changed & {"last", "month"}, ".chips" in way.within)
    if target.path == "/usage" and changed - PERIOD:
        return True, (target.path, frozenset(after.keys() - before.keys() - PERIOD))
    subject = frozenset(item for item in own.items() if item[0] in _SUBJECT and (every_subject or item[0] == "by"))
    return False, (target.path, frozenset(own), subject)
