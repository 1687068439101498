"""A hook of MkDocs. It gives the site the files outside docs/, so that links work there as in a clone."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File
from pygments.formatters import HtmlFormatter

ROOT = Path(__file__).parents[1]
TOP_PAGES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md")
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
# The theme neither colours code by itself nor wraps the text of a table's cell.
STYLE = (
    HtmlFormatter().get_style_defs(".highlight")
    + """
.wy-table-responsive table td, .wy-table-responsive table th { white-space: normal; }
.rst-content pre code { white-space: pre; }
"""
)


def site_path(path: str) -> str:
    """Say where a file of the repository is on the site, which has no folders of pages."""
    return "index.md" if path == "README.md" else path.removeprefix("docs/")


def on_files(files, config):
    def add(path: str, content: str | bytes) -> None:
        if old := files.get_file_from_path(site_path(path)):
            files.remove(old)
        files.append(File.generated(config, site_path(path), content=content))

    def linked(folder: str, link: str) -> str:
        path = posixpath.normpath(posixpath.join(folder, link))
        if not path.startswith("docs/") and path not in TOP_PAGES and (ROOT / path).is_file():
            add(path, (ROOT / path).read_bytes())
        return site_path(path)

    for page in (*TOP_PAGES, *(f"docs/{x.name}" for x in ROOT.glob("docs/*.md"))):
        folder, text = posixpath.dirname(page), (ROOT / page).read_text()
        add(page, LINK.sub(lambda found, folder=folder: linked(folder, found[0]), text))
    add("manual.css", STYLE)
    return files
