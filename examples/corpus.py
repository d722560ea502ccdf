"""Real English text that is on every machine: Python's language reference and its docstrings."""

import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

DOCSTRING = re.compile(r':\n\s+r?"""(.*?)"""', re.DOTALL)
SKIPPED_PACKAGES = {"site-packages", "dist-packages", "test", "pydoc_data"}


def language_reference() -> str:
    return "\n\n".join(topics[name] for name in sorted(topics))


def library_docstrings() -> str:
    library = Path(sysconfig.get_path("stdlib"))
    files = list(library.glob("*.py"))
    for package in library.iterdir():
        if package.is_dir() and package.name not in SKIPPED_PACKAGES:
            files += package.rglob("*.py")
    sources = (file.read_text("utf-8", errors="ignore") for file in sorted(files))
    return "\n\n".join(found for source in sources for found in DOCSTRING.findall(source))


def python_prose() -> str:
    """Both of the above, without indentation, and with each paragraph only once."""
    paragraphs = re.split(r"\n\s*\n", language_reference() + "\n\n" + library_docstrings())
    return "\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))
