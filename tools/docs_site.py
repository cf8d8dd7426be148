"""MkDocs hooks, so that pages which are written for a checkout also work as a site.

The README is the home page, and each file outside docs/ that a page links to gets a page.
"""

import re
import textwrap
from pathlib import Path

import griffe
from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]
OUTSIDE_LINK = re.compile(r"\]\(\.\./([\w./-]+)\)")


def on_files(files, config):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    # Its links start from the root, and a page's from docs/.
    readme = re.sub(r"\]\((?!\w+:|#)", "](../", readme).replace("](../docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    pages = (page.content_string for page in files.documentation_pages())
    for name in {name for page in pages for name in OUTSIDE_LINK.findall(page)}:
        if (path := ROOT / name).is_file():  # otherwise MkDocs reports the link
            language = "python" if path.suffix == ".py" else "text"
            content = f"# `{name}`\n\n````{language}\n{path.read_text(encoding='utf-8')}````\n"
            hidden = InclusionLevel.NOT_IN_NAV
            files.append(
                File.generated(config, f"source/{name}.md", content=content, inclusion=hidden)
            )
    return files


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri.startswith("source/"):
        return markdown
    # GitHub needs a table's pipes escaped even in code, where MkDocs would show the backslash.
    markdown = re.sub(r"`[^`\n]+`", lambda code: code[0].replace("\\|", "|"), markdown)
    return OUTSIDE_LINK.sub(r"](source/\1.md)", markdown)


class Docstrings(griffe.Extension):
    """Docstrings are written for `help()`. This marks up their examples, and links their pages."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text = re.sub(r"(?m)^Example:\n((?:    .*\n\n?)+)", _fenced, f"{obj.docstring.value}\n")
            obj.docstring.value = re.sub(r"docs/([\w-]+\.md)", r"[\g<0>](\1)", text)


def _fenced(example):
    code = textwrap.dedent(example[1]).strip()
    return f"```{'pycon' if code.startswith('>>>') else 'python'}\n{code}\n```\n\n"
