"""Puts results into the docs."""

import argparse
import re
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from pyllama.backends.cpu.host import cpu_name
from pyllama.backends.cpu.isa import choose_isa

DOCS = Path(__file__).parents[1] / "docs"
_COLOURS = ("#2f6fbd", "#e09a2b")


def setting(args: argparse.Namespace) -> str:
    return f"{cpu_name()}, {choose_isa().name} kernels, {args.threads} threads, {args.rounds} rounds."


def table(headings: Sequence[str], rows: Sequence[Sequence[object]], text_columns: int = 1) -> str:
    rule = ["---" if at < text_columns else "---:" for at in range(len(headings))]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (headings, rule, *rows))


def replace_section(page: str, name: str, text: str) -> None:
    """The section lies between the comments `<!-- NAME -->` and `<!-- end -->`."""
    path, pattern = DOCS / page, re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    changed, count = pattern.subn(lambda match: f"{match[1]}{text}\n{match[2]}", path.read_text(encoding="utf-8"))
    if count != 1:
        raise SystemExit(f"{path} has no section {name}")
    path.write_text(changed, encoding="utf-8")


def ratio_chart(title: str, ratios: Mapping[str, Mapping[str, float]]) -> str:
    """An SVG with a bar for each peer in each test, and a line at 1."""
    peers = list(dict.fromkeys(peer for each in ratios.values() for peer in each))
    left, top, step = 190, 60, 12 * len(peers) + 10
    unit, bottom = 440 / max(1, *(r for each in ratios.values() for r in each.values())), top + step * len(ratios)
    parts = ['<rect width="100%" height="100%" fill="white"/>', f'<text x="10" y="20">{escape(title)}</text>']
    for at, peer in enumerate(peers):
        parts.append(f'<text x="{left + 200 * at}" y="44" fill="{_COLOURS[at]}">■ against {escape(peer)}</text>')
    for row, (label, each) in enumerate(ratios.items()):
        parts.append(f'<text x="{left - 8}" y="{top + step * row + 12}" text-anchor="end">{escape(label)}</text>')
        for at, ratio in enumerate(each.values()):
            y, width = top + step * row + 12 * at, round(unit * ratio)
            parts.append(f'<rect x="{left}" y="{y}" width="{width}" height="11" fill="{_COLOURS[at]}"/>')
            parts.append(f'<text x="{left + width + 4}" y="{y + 10}" font-size="11">{ratio:.2f}</text>')
    parts.append(f'<path d="M{left + round(unit)} {top - 6}V{bottom}" stroke="black" stroke-dasharray="3"/>')
    size = f'width="680" height="{bottom + 10}" font-family="sans-serif" font-size="13"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>\n' + "\n".join(parts) + "\n</svg>\n"
