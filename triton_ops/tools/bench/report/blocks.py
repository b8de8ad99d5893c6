"""What a page is made of. All text in it is plain, and is escaped when it is written."""

from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    texts: Sequence[str]  # the headings of the columns of text, which come first
    figures: Sequence[str]
    rows: Sequence[Sequence[str]]


class Chart(NamedTuple):
    description: str
    svg: str


Block = str | Table | Chart  # a string is a paragraph


class Section(NamedTuple):
    title: str
    blocks: Sequence[Block]
