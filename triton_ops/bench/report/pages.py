"""Writes the report's sections as one HTML file, or as Markdown with its charts beside it."""

import base64
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

import jinja2

from triton_ops.bench.labels import printable
from triton_ops.bench.report.blocks import Chart, Section, Table


def write_html(title: str, sections: Sequence[Section], path: Path) -> None:
    """A chart is an image and not inline SVG, so that nothing in it can act on the page."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    environment.filters["base64"] = lambda svg: base64.b64encode(svg.encode()).decode()
    environment.filters["printable"] = printable
    path.write_text(environment.get_template("page.html").render(title=title, sections=sections), encoding="utf-8")


def write_markdown(title: str, sections: Sequence[Section], path: Path) -> None:
    parts, charts = [f"# {_escaped(title)}"], 0
    for section in sections:
        parts.append(f"## {section.title}")
        for block in section.blocks:
            if isinstance(block, Chart):
                image = path.with_name(f"{path.stem}-{(charts := charts + 1)}.svg")
                image.write_text(block.svg, encoding="utf-8")
                parts.append(f"![{_escaped(block.description)}]({urllib.parse.quote(image.name)})")
            else:
                parts.append(_table(block) if isinstance(block, Table) else _escaped(block))
    path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _table(table: Table) -> str:
    rule = ["---"] * len(table.texts) + ["--:"] * len(table.figures)
    lines = [[*table.texts, *table.figures], rule, *table.rows]
    return "\n".join(f"| {' | '.join(map(_escaped, line))} |" for line in lines)


def _escaped(text: str) -> str:
    """Also what GitHub would take for a link, mathematics or a mention."""
    return re.sub(r"[\\`*_\[\]<>|&~$@#!]|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text))
