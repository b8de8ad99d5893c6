"""Writes the report's sections as one HTML file, or as Markdown with its charts beside it."""

import base64
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

import jinja2

from triton_ops.tools.bench.report.blocks import Chart, Section, Table
from triton_ops.tools.bench.results import printable

TITLE = "triton-ops on {}"
_REPORT_START = re.compile(rf"(# |<!doctype html>.{{,300}}<title>){TITLE.format('')}", re.DOTALL)
_ADVICE = "Name another --output, or delete that file"


def write_html(title: str, sections: Sequence[Section], path: Path) -> None:
    """A chart is an image and not inline SVG, so that nothing in it can act on the page."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    environment.filters["base64"] = lambda svg: base64.b64encode(svg.encode()).decode()
    environment.filters["printable"] = printable
    _earlier_report(path)
    path.write_text(environment.get_template("page.html").render(title=title, sections=sections), encoding="utf-8")


def write_markdown(title: str, sections: Sequence[Section], path: Path) -> None:
    parts, earlier, charts = [f"# {_escaped(title)}"], _earlier_report(path), dict[Path, str]()
    for section in sections:
        parts.append(f"## {section.title}")
        for block in section.blocks:
            if isinstance(block, Chart):
                charts[image := path.with_name(f"{path.stem}-{len(charts) + 1}.svg")] = block.svg
                link = f"]({urllib.parse.quote(image.name)})"
                if link not in earlier and _text_of(image) not in ("", block.svg):
                    raise ValueError(f"a chart would replace {image}, which is no part of {path}. {_ADVICE}")
                parts.append(f"![{_escaped(block.description)}{link}")
            else:
                parts.append(_table(block) if isinstance(block, Table) else _escaped(block))
    for file, text in {**charts, path: "\n\n".join(parts) + "\n"}.items():
        file.write_text(text, encoding="utf-8")


def _earlier_report(path: Path) -> str:
    """Reads any report there. Only a report may be replaced, because its results can give it again."""
    if (text := _text_of(path)) and not _REPORT_START.match(text):
        raise ValueError(f"--output would replace {path}, which is no report. {_ADVICE}")
    return text


def _text_of(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""


def _table(table: Table) -> str:
    rule = ["---"] * len(table.texts) + ["--:"] * len(table.figures)
    lines = [[*table.texts, *table.figures], rule, *table.rows]
    return "\n".join(f"| {' | '.join(map(_escaped, line))} |" for line in lines)


def _escaped(text: str) -> str:
    """Also what GitHub would take for a link, mathematics or a mention."""
    return re.sub(r"[\\`*_\[\]<>|&~$@#!]|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text))
