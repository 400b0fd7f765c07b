"""The manual is complete and current: its links lead somewhere, and its examples of settings are valid."""

import pkgutil
import re
from pathlib import Path

import pytest
from typer.main import get_command

import gpuledger
from gpuledger.cli import app
from scripts.generate_docs import GENERATED_PAGES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """Returns the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Returns the file and the anchor, which may be empty, of each link within the project."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


@pytest.mark.parametrize("page", GENERATED_PAGES, ids=lambda page: page.name)
def test_a_generated_page_is_current(page):
    assert page.read_text() == GENERATED_PAGES[page](), "Run `make docs`."


def test_every_command_subcommand_and_option():
    sections = dict(re.findall(r"^## (gpuledger.*?)\n(.*?)(?=^## |\Z)", MANUAL, re.MULTILINE | re.DOTALL))
    unvisited = [("gpuledger", get_command(app))]
    while unvisited:
        path, command = unvisited.pop()
        options = [option for one in command.params if not getattr(one, "hidden", False) for option in one.opts]
        assert [option for option in options if option.startswith("--") and option not in sections[path]] == []
        for name, subcommand in getattr(command, "commands", {}).items():
            assert f"{path} {name}" in MANUAL
            if not subcommand.hidden:
                unvisited.append((f"{path} {name}", subcommand))


def test_every_finding():
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    codes = set(re.findall(r'Finding\(\s*"(\w+)"', source))
    assert len(codes) > 20
    assert [code for code in codes if f"`{code}`" not in MANUAL] == []


def test_every_cause_of_a_break():
    source = "".join(path.read_text() for path in ROOT.glob("src/gpuledger/books/reconciliation/**/*.py"))
    causes = set(re.findall(r'Cause\(\s*"\w+",\s*"(\w+)"', source))
    assert len(causes) > 20
    page = (ROOT / "docs/guide/reconciliation.md").read_text()
    assert [cause for cause in causes if f"`{cause}`" not in page] == []


def test_every_public_name():
    page = (ROOT / "docs/reference/python.md").read_text()
    names = [*gpuledger.__all__, *(name for name in dir(gpuledger.Ledger) if not name.startswith("_"))]
    assert [name for name in names if not re.search(rf"`\.?{name}\b", page)] == []
    assert all(getattr(gpuledger, name) for name in gpuledger.__all__)


EXAMPLES = [
    pytest.param(page, example, id=f"{page.stem}-{example.split()[0]}")
    for page in PAGES
    for example in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize(("page", "example"), EXAMPLES)
def test_examples_of_settings(books, page, example):
    for name in re.findall(r'^csv = "(.*?)"', example, re.MULTILINE):
        books.config.with_name(name).write_text(re.search(r"```csv\n(.*?)```", page.read_text(), re.DOTALL)[1])
    assert books.configure(example).ledger.ingests() == []


def test_links_and_their_anchors():
    broken = [
        (page.name, target.name, anchor)
        for page in [*PAGES, ROOT / "CHANGELOG.md"]
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {target for target, _ in links_of(index)}
    assert [page.name for page in ROOT.glob("docs/**/*.md") if page != index and page not in listed] == []


def test_the_code_that_the_manual_names_exists():
    paths = set(re.findall(r"`((?:[a-z_]+/)+[a-z_0-9]+\.py|(?:[a-z_]+/){2,})`", MANUAL))
    assert len(paths) > 50
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "src/gpuledger" / path).exists()] == []


def test_the_pages_that_the_code_names_exist():
    sources = [path for folder in ("src", "tests", "benchmarks") for path in (ROOT / folder).glob("**/*.py")]
    pages = {page for path in sources for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())}
    assert len(pages) > 10
    assert [page for page in pages if not (ROOT / page).exists()] == []


def test_no_submodule_hides_a_public_name():
    """Importing a submodule sets an attribute of its package, which would then stand in for the lazily loaded name."""
    submodules = {module.name for module in pkgutil.iter_modules(gpuledger.__path__)}
    assert submodules.isdisjoint(gpuledger.__all__)
