"""The manual's examples run, and what it names exists. docs/developing.md gives the conventions."""

import re
import textwrap
from functools import cache
from importlib.metadata import metadata

import pytest
from manual import props
from manual.pages import PAGES, ROOT, Page
from manual.reader import Reader
from skips import need, need_wheels
from starlette.testclient import TestClient

import inferry
from inferry.cli import app, tfserving_flags

FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
each_page = pytest.mark.parametrize("page", PAGES, ids=str)


def follow(page, folder):
    text = "".join(block.text for block in page.steps)
    if "redis-server" in text:
        need("redis-server")
    if "convert ./inference" in text:
        need_wheels("paddle2onnx")
    if ".xlsx" in text:
        need_wheels("calamine")
    props.lay_out(text, folder)
    with Reader(folder) as reader:
        for block in page.steps:
            print(f"{page}:{block.line}")
            reader.follow(block)


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("page", [page for page in PAGES if page.steps], ids=str)
def test_its_examples_run(page, tmp_path):
    follow(page, tmp_path)


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        ("sh\nprintf a | python -c 'exit(3)' | cat", "exit"),
        ("python\nprint(1)  # => 2", "'2' is not in"),
        ("sh\ninferry serve --echo --spool .\ncurl 127.0.0.1:8000/nowhere", "no route"),
        ("sh\nmake", "needs an excuse"),
        ("python\n# Ray", "a network of its own"),
    ],
)
def test_a_wrong_example_fails(block, complaint, tmp_path):
    (file := tmp_path / "page.md").write_text(f"```{block}\n```\n")
    with pytest.raises(AssertionError, match=complaint):
        follow(Page(file), tmp_path)


@each_page
def test_its_links_lead_somewhere(page):
    assert page.text.count("```") == 2 * len(page.blocks)
    for link in (each for each in page.links if "://" not in each):
        name, _, anchor = link.partition("#")
        target = page.path.parent / name if name else page.path
        assert target.exists(), link
        assert not anchor or anchor in Page(target).anchors, link
    for block in page.blocks:
        if runner := re.match(r"run by ([\w./-]*\w)", block.excuse or ""):
            assert (ROOT / runner[1]).exists()


@each_page
def test_its_excerpts_match_their_files(page):
    for block in page.blocks:
        if source := re.fullmatch(r"from (\S+)", block.excuse or ""):
            text = (ROOT / source[1]).read_text()
            assert any(textwrap.indent(block.text, " " * depth) in text for depth in (0, 4, 8))


@pytest.mark.parametrize("name", ["ollama.md", "llama-cpp.md", "vllm.md", "tei.md"])
def test_another_servers_routes_exist_or_not_as_its_page_says(name):
    promised = {
        path: ours.startswith("The same")
        for theirs, ours in Page(ROOT / "docs" / name).comparisons
        for path in re.findall(r"`(/[\w/-]+)`", theirs)
    }
    client = TestClient(inferry.Server({}).asgi)
    assert {*promised.values()} == {True, False}
    assert {path: client.post(path, json={}).status_code != 404 for path in promised} == promised


@cache
def flags():
    """Of each command. Those under None may follow any."""
    found = {name: {o for p in each.params for o in p.opts} for name, each in app.commands.items()}
    found["serve"].add("--model-store")  # which is renamed before it is parsed
    found["serve"] |= {each.opts[0] for each in tfserving_flags.FLAGS}
    return found | {None: {"--help", "--version"}}


@each_page
def test_its_flags_exist(page):
    lines = [*page.spans, *(line for block in page.blocks for line in block.commands)]
    known = set().union(*flags().values())
    for line in lines:
        if ours := re.match(r"inferry (\w+)([^|;&]*)", line):
            assert set(FLAG.findall(ours[2])) <= flags()[ours[1]] | flags()[None], line
        elif not line.startswith("--"):  # the page may go on to discuss another program's
            known |= set(FLAG.findall(line))
    assert {flag for line in page.spans for flag in FLAG.findall(line)} <= known


@cache
def variables():
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    named = re.findall(r"INFERRY_\w+", source + (ROOT / "CMakeLists.txt").read_text())
    commands = app.commands.values()
    return {*named, *(parameter.envvar for each in commands for parameter in each.params)}


@each_page
def test_its_other_names_exist(page):
    code = "\n".join([*page.spans, *(block.text for block in page.blocks)])
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for pattern, known in (
        (r"INFERRY_[A-Z_]*[A-Z]\b", variables()),
        (r"^make ([a-z-]+)", targets),
        (r"inferry\[([\w-]+)\]", metadata("inferry").get_all("Provides-Extra")),
        (r"\binferry\.([A-Z]\w+)", inferry.__all__),
    ):
        assert set(re.findall(pattern, code, re.MULTILINE)) <= set(known)
    paths = re.compile(r"(benchmarks|deploy|docs|examples|native|scripts|src|tests)/[\w./-]*")
    assert [
        name for name in filter(paths.fullmatch, page.spans) if not (ROOT / name).exists()
    ] == []
