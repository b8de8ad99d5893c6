"""Writes `reference.md` from the docstrings, with griffe2md. `--check` only says whether the page is current."""

import re
import sys
from pathlib import Path

from griffe2md import ConfigDict, render_package_docs

from triton_ops import Attention, ChosenKeys, Dispatch, LogProbs, Routing

PAGE = Path(__file__).with_name("reference.md")
_HIDDEN = "submodules root_members_full_path object_full_path if_no_docstring bases"
_FIELDS = "|".join((*Routing._fields, *LogProbs._fields, *Dispatch._fields, *ChosenKeys._fields, *Attention._fields))
_CONFIG = ConfigDict(
    {f"show_{name}": False for name in _HIDDEN.split()},
    force_inspection=True,  # most binary ops are made by a function
    filters=["!^_", "!^[A-Z_0-9]+$", f"!^({_FIELDS})$"],  # their classes' docstrings cover these
    heading_level=1,
    inherited_members=False,
    merge_init_into_class=False,
    summary=False,
)


def text() -> str:
    """Without the parameters' types and without links, which lead nowhere on a single page."""
    page = re.sub(r" \(<code>.*?</code>\)", "", render_package_docs("triton_ops", _CONFIG))
    page = re.sub(r"\[(.*?)\]\(#.*?\)", r"\1", page)
    note = "<!-- `python docs/write_reference.py` writes this page from the docstrings. -->"
    return re.sub(r"\n{3,}", "\n\n", f"{note}\n\n{page}").strip() + "\n"


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(text(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != text():
        sys.exit(f"{PAGE.name} is out of date: run python docs/write_reference.py")
