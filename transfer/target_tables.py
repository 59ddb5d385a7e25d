"""A target's settings as the tables that a notebook shows."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_OF_GROUPS = ("role", "patterns", "optimizer", "init_std", "lr", "weight_decay", "eps", "betas")
_OF_MULTIPLIERS = ("kind", "patterns", "on", "value")
_MOST_NAMES = 6


def as_html(document: Mapping[str, Any]) -> str:
    """``document`` has the contents of ``target.json``."""
    sizes = [name for name, size in document["target"].items() if size is not None]
    runs = [
        {"": "proxy", **document["base"]},
        {"": "target", **document["target"]},
        {"": "ratio", **document["extrapolation"]},
    ]
    parts = [_table("Sizes", ["", *sizes], runs), _table("Groups", _OF_GROUPS, document["groups"])]
    if document["multipliers"]:
        parts.append(_table("Multipliers", _OF_MULTIPLIERS, document["multipliers"]))
    lines = ["Rules. " + "; ".join(f"{key}: {_cell(v)}" for key, v in document["rules"].items())]
    if (forecast := document["forecast"]) and forecast["loss"] is not None:
        interval = " to ".join(map(_cell, forecast["interval"] or ())) or "unknown"
        lines.append(f"Forecast: a loss of {_cell(forecast['loss'])} (95%: {interval})")
    lines += [f"Warning: {warning}" for warning in document["warnings"]]
    parts += [f"<p>{html.escape(line)}</p>" for line in lines]
    # The classes keep MathJax from reading a name as TeX.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _table(title: str, columns: Sequence[str], records: Iterable[Mapping[str, Any]]) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{_unbroken(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(row("td", (_cell(record.get(key)) for key in columns)) for record in records)
    return (
        f"<h4>{title}</h4><table><thead>{row('th', columns)}</thead><tbody>{body}</tbody></table>"
    )


def _unbroken(text: str) -> str:
    """A browser would break 1e-10 at its minus."""
    words = (html.escape(word) for word in text.split())
    return " ".join(f'<span style="white-space:nowrap">{word}</span>' for word in words)


def _cell(value: Any) -> str:
    if isinstance(value, list | tuple):
        rest = len(value) - _MOST_NAMES
        return ", ".join(map(_cell, value[:_MOST_NAMES])) + (
            f" and {rest} more" if rest > 0 else ""
        )
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else str(value)
