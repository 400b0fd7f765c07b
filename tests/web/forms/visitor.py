"""A signed-in browser without JavaScript, which submits the forms that it is shown."""

import html
import re
from contextlib import contextmanager
from html.parser import HTMLParser

from tests.web.test_access import sign_in


class Page(HTMLParser):
    """A response, with the address and the values of the form in its content."""

    def __init__(self, client, response):
        super().__init__()
        self.client, self.response, self.action, self.values, self._select = client, response, None, {}, None
        self.content = response.text.partition("<main")[2]
        self.feed(self.content)

    def handle_starttag(self, tag, attributes):
        own = dict(attributes)
        if tag == "form" and own.get("method") == "post":
            self.action = own["action"]
        elif tag == "input" and (own.get("type") != "checkbox" or "checked" in own):
            self.values.setdefault(own["name"], []).append(own["value"])
        elif tag in ("select", "datalist"):
            self._select = own.get("name")
        elif tag == "option" and self._select and ("selected" in own or self._select not in self.values):
            self.values[self._select] = [own["value"]]

    def submit(self, **changes):
        return Page(self.client, self.client.post(self.action, data=self.values | changes))

    def confirm(self):
        assert "key" in self.values, self.text
        return self.submit(step="confirm")

    @property
    def text(self):
        return as_text(self.content.partition(">")[2])

    @property
    def headline(self):
        return as_text(re.search(r"<h1>(.*?)</h1>", self.content, re.S)[1])

    @property
    def effect(self):
        """Each row of the effect in money: its name, and the amounts before, of the change, and after."""
        body = re.search(r'id="effect".*?<tbody>(.*?)</tbody>', self.content, re.S)[1]
        return [tuple(map(as_text, re.findall(r"<t[hd][^>]*>(.*?)</t[hd]>", row))) for row in body.split("<tr>")[1:]]

    @property
    def hints(self):
        """Each hint under its field's name, or under None if it is about the whole form."""
        found = re.findall(r'role="alert" id="(?:(\w+)-note|hint)">(.*?)</p>', self.content, re.S)
        return {name or None: as_text(hint) for name, hint in found}


def as_text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


@contextmanager
def visiting(site, who):
    """Yields a function that opens a page."""
    with site.client(follow_redirects=True) as client:
        assert sign_in(client, site.tokens[who], next="/data-health").status_code == 200
        yield lambda address, **query: Page(client, client.get(address, params=query or None))
