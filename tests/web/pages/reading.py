"""Reads what a page's tables and links say."""

import re
from html import unescape

from tests.web.test_pages import text_of


def table_in(html, name):
    """Returns the markup of one table, with its pager."""
    return re.search(rf'<div class="table" id="{name}-table">.*?<div class="pager">.*?</div>', html, re.S)[0]


def rows_in(html, name):
    body = re.search(r"<tbody>(.*)</tbody>", table_in(html, name), re.S)[1]
    return [[text_of(cell) for cell in re.findall(r"<t[hd] .*?</t[hd]>", row, re.S)] for row in body.split("<tr>")[1:]]


def link_in(html, text):
    """Returns the address of the first link with exactly this text, or None."""
    found = re.search(rf'<a [^>]*href="([^"]*)"[^>]*>{re.escape(text)}</a>', html)
    return found and unescape(found[1])
