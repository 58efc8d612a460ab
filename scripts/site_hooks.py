"""Hooks for MkDocs, which let the same Markdown serve in the repository and as a site.

The README becomes the home page. A link that leaves docs/ leads to a page that shows its target.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from pygments.formatters import HtmlFormatter

ROOT = Path(__file__).parents[1]
OUTSIDE_LINK = re.compile(r"\]\(\.\./([^)#]+?)/?\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = (ROOT / "README.md").read_text("utf-8")
    generated = {
        "index.md": readme.replace("](docs/", "]("),
        "highlight.css": HtmlFormatter().get_style_defs(".codehilite"),
    }
    for page in files.documentation_pages():
        for name in OUTSIDE_LINK.findall(page.content_string):
            if (ROOT / name).exists():  # or else MkDocs reports the link
                generated[f"source/{name}.md"] = _source_page(name)
    for uri, content in generated.items():
        files.append(File.generated(config, uri, content=content))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return OUTSIDE_LINK.sub(r"](source/\1.md)", markdown)


def on_page_content(html: str, **_: object) -> str:
    """A table's cell needs a backslash before `|`, and Python-Markdown leaves that in code."""
    return re.sub(r"<td>.*</td>", lambda cell: cell[0].replace(r"\|", "|"), html)


def _source_page(name: str) -> str:
    """Shows a file, or the programs and configs in a folder."""
    path = ROOT / name
    inside = (each for each in path.rglob("*") if each.suffix in (".py", ".pbtxt", ".yaml"))
    sections = [
        f"`{file.relative_to(ROOT)}`\n\n````{file.suffix[1:]}\n{file.read_text('utf-8')}````\n"
        for file in (sorted(inside) if path.is_dir() else [path])
    ]
    return "\n".join([f"# {name}\n", *sections])
