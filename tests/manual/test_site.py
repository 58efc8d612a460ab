"""The site that `make docs` builds."""

import json
import re
import subprocess
import sys

import pytest
from manual.pages import PAGES, ROOT


def build(config, folder):
    command = ["mkdocs", "build", "--strict", "--config-file", config, "--site-dir", folder]
    return subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    result = build(ROOT / "mkdocs.yml", folder)
    assert result.returncode == 0, result.stderr
    return folder


def test_the_search_index_has_every_page(site):
    entries = json.loads((site / "search/search_index.json").read_text())["docs"]
    expected = {"index.html", *(f"{page.path.stem}.html" for page in PAGES[1:])}
    assert expected <= {entry["location"] for entry in entries}


def test_no_page_loads_anything_from_another_host(site):
    remote = r"""["']?(?:https?:)?//"""
    loads = re.compile(rf"<(?!a )\w+ [^>]*(?:src|href)={remote}|(?:url\(|@import ){remote}")
    files = [*site.rglob("*.html"), *site.rglob("*.css")]
    assert [file.name for file in files if loads.search(file.read_text())] == []


def test_a_link_to_an_example_shows_its_source(site):
    assert 'href="source/examples/search.py.html"' in (site / "guide-search.html").read_text()
    assert "read_passages" in (site / "source/examples/search.py.html").read_text()


def test_a_broken_link_or_anchor_fails_the_build(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/page.md").write_text("[a](page.md#nowhere) [b](../examples/missing.py)")
    hooks = ROOT / "scripts/site_hooks.py"
    (config := tmp_path / "mkdocs.yml").write_text(
        f"INHERIT: {ROOT / 'mkdocs.yml'}\nhooks: [{hooks}]\nnav: [index.md, page.md]\n"
    )
    result = build(config, tmp_path / "site")
    assert result.returncode != 0
    assert "#nowhere" in result.stderr
    assert "missing.py" in result.stderr


def test_the_readme_lists_the_pages_in_the_order_of_the_site():
    nav = (ROOT / "mkdocs.yml").read_text().split("\nnav:")[1]
    table = PAGES[0].text.split("## Manual")[1]
    assert ["index.md", *re.findall(r"docs/([\w-]+\.md)", table)] == re.findall(r"[\w-]+\.md", nav)
