"""Reads the links and the forms out of a page, each with the elements that it stands in."""

from dataclasses import dataclass, field
from html.parser import HTMLParser

_VOID = {"input", "img", "link", "meta", "br", "hr"}


@dataclass
class Way:
    """A link, or a form with the values that a reader who fills in only what is required would send."""

    address: str
    within: set[str]
    """The tags, the classes as `.name` and the ids as `#name` of the elements around it."""
    method: str = "link"
    values: dict[str, str] = field(default_factory=dict)
    text: str = ""


class Markup(HTMLParser):
    def __init__(self, html, answers):
        """`answers` has what to type into a required field, by the field's name or else by its type."""
        super().__init__()
        self.ways, self.ids, self.commands = [], [], []
        self._answers, self._open, self._form, self._select, self._link = answers, [], None, None, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        own = dict(attributes)
        marks = {tag, *(f".{name}" for name in (own.get("class") or "").split()), f"#{own.get('id')}"}
        within = marks | self._open[-1][1] if self._open else marks
        if "id" in own:
            self.ids.append(own["id"])
        if tag not in _VOID:
            self._open.append((tag, within))
        if tag == "a":
            self.ways.append(link := Way(own["href"], within))
            self._link = link
        elif tag == "form":
            self.ways.append(form := Way(own["action"], within, own.get("method", "get")))
            self._form = form
        elif self._form:
            self._read_field(tag, own)

    def _read_field(self, tag, own):
        values, name = self._form.values, own.get("name")
        if tag in ("select", "datalist"):
            self._select = name
        elif tag == "option" and self._select and ("selected" in own or self._select not in values):
            values[self._select] = own["value"]
        elif tag in ("input", "textarea") and name and (own.get("type") != "checkbox" or "checked" in own):
            typed = self._answers.get(name) or self._answers.get(own.get("type"), "a crawl")
            values[name] = own.get("value") or (typed if "required" in own else "")

    def handle_endtag(self, tag):
        if tag in (opened for opened, _ in self._open):
            while self._open.pop()[0] != tag:
                pass
        self._form = None if tag == "form" else self._form
        self._link = None if tag == "a" else self._link

    def handle_data(self, text):
        if self._link:
            self._link.text += text
        if self._open and self._open[-1][0] == "code" and text.startswith(("gpuledger ", "--")):
            self.commands.append(text)
