"""Writes a summary as one HTML page that loads nothing and runs no script."""

import html
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any
from xml.etree import ElementTree

import pygal
from pygal.etree import etree
from pygal.style import Style

from sandboxd.admin.reporting.summary import Row, Summary
from sandboxd.base.text import printable, rounded_size, shorten
from sandboxd.parsing.units import format_duration

_SHOWN = 20
_BARS = 60
_REFUSED = ("denied", "approval_required")
_GROUPS = ("ok", "failed or stopped", "refused")
_FONT = "system-ui, sans-serif"
_STYLE = Style(
    background="transparent",
    plot_background="transparent",
    colors=("#3b7dbd", "#e0a030", "#c8372d"),
    opacity="1",
    font_family=_FONT,
    label_font_size=12,
    major_label_font_size=12,
    legend_font_size=13,
)
_CSS = f"""
body {{ font: 15px/1.45 {_FONT}; color: #1d2530; background: #fff; margin: 2rem auto;
  max-width: 72rem; padding: 0 1rem }}
h2 {{ margin: 2.2rem 0 .3rem; font-size: 1.2rem }}
p {{ color: #556070; margin: .3rem 0 .7rem }}
nav a {{ margin-right: 1rem; color: #28639c }}
dl {{ display: flex; flex-wrap: wrap; gap: .8rem }}
dl div {{ background: #f1f4f8; border-radius: 6px; padding: .6rem 1.2rem }}
dd {{ margin: 0; font-size: 1.5rem; font-weight: 600 }}
table {{ border-collapse: collapse; width: 100%; font-size: 14px }}
th, td {{ text-align: left; padding: .3rem .6rem; border-bottom: 1px solid #dde3ea;
  vertical-align: top }}
td {{ overflow-wrap: anywhere; min-width: 4.5rem }}
.number {{ text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }}
td.id {{ white-space: nowrap; font-family: monospace }}
meter {{ width: 7rem }}
svg {{ width: 100%; height: auto }}
"""
_NUMBERS = {"Calls", "OK", "Failed", "Refused", "Flagged", "Machines", "Sent", "Received"}
_NUMBERS |= {"Peak", "Limit", "Share", "Stopped"}
_IDS = {"Example", "Policy", "Ceiling"}


class _Markup(str):
    """HTML that this module wrote. Any other string is text."""


def render(summary: Summary) -> str:
    sections = {
        "Calls over time": _over_time(summary),
        "Machines": _machines(summary),
        "Tools": _tools(summary),
        "Hosts": _hosts(summary),
        "Refusals": _refusals(summary),
        "Report-only ceiling": _report_only(summary),
        "Usage against limits": _usage(summary),
        "Flagged chains": _chains(summary),
        "Unused grants": _unused(summary),
    }
    ids = {title: title.lower().replace(" ", "-") for title in sections}
    counts = sum((machine.counts for machine in summary.machines), Counter[str]())
    totals = {
        "Calls": sum(_grouped(counts)),
        "Refused": _grouped(counts)[2],
        "Flagged": counts["flagged"],
        "Would be refused": sum(
            row.count for key, row in summary.report_only.items() if key[0] == "would_refuse"
        ),
        "Machines": len(summary.machines),
    }
    span = [_hour(one, "%Y-%m-%d %H:%M") for one in _span(summary)]
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta http-equiv="Content-Security-Policy"'
            " content=\"default-src 'none'; style-src 'unsafe-inline'\">",
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>sandboxd audit report</title><style>{_CSS}</style></head><body>",
            "<h1>sandboxd audit report</h1>",
            f"<p>{' to '.join(span)} UTC</p>" if span else "<p>No calls are on record.</p>",
            "<dl>",
            *(f"<div><dt>{name}</dt><dd>{count:,}</dd></div>" for name, count in totals.items()),
            "</dl><nav>",
            *(f'<a href="#{ids[title]}">{title}</a>' for title in sections),
            "</nav>",
            *(
                f'<section id="{ids[t]}"><h2>{t}</h2>{body}</section>'
                for t, body in sections.items()
            ),
            "</body></html>\n",
        ]
    )


def _span(summary: Summary) -> tuple[int, ...]:
    return (min(summary.hours), max(summary.hours) + 1) if summary.hours else ()


def _over_time(summary: Summary) -> str:
    if not summary.hours:
        return "<p>None.</p>"
    first, end = _span(summary)
    steps = (1, 3, 6, 24, 24 * 7, 24 * ((end - first) // 24 // _BARS + 1))
    step = next(one for one in steps if end - first <= one * _BARS)
    first -= first % min(step, 24)
    bars = [Counter[str]() for _ in range(first, end, step)]
    for hour, counts in summary.hours.items():
        bars[(hour - first) // step].update(counts)
    layout = "%b %d" if step >= 24 else "%b %d %H:%M"
    labels = [_hour(hour, layout) for hour in range(first, end, step)]
    options = {"x_labels_major_every": len(bars) // 10 + 1, "show_minor_x_labels": False}
    chart = _chart(pygal.StackedBar, labels, bars, height=280, truncate_label=-1, **options)
    return f"<p>Each bar is {format_duration(step * 3600)}.</p>{chart}"


def _machines(summary: Summary) -> str:
    def row(one: Any) -> Sequence[object]:
        counts = _grouped(one.counts)
        hashes = one.policy[:12], one.ceiling[:12]
        return one.name, sum(counts), counts[2], one.counts["flagged"], *hashes

    worst = sorted(summary.machines, key=lambda m: (-m.counts["flagged"], -m.counts["denied"]))
    header = "Machine", "Calls", "Refused", "Flagged", "Policy", "Ceiling"
    return _table(header, [*map(row, worst)])


def _tools(summary: Summary) -> str:
    tools = summary.tools.largest()
    rows = [(name, row.count, *_grouped(row.figures), row.machines) for (name,), row in tools]
    table = _table(("Tool", "Calls", "OK", "Failed", "Refused", "Machines"), rows)
    if not (top := tools[:10][::-1]):
        return table
    labels = [shorten(printable(name), 36) for (name,), _ in top]
    bars, height = [row.figures for _, row in top], 90 + 24 * len(top)
    return (
        _chart(pygal.HorizontalStackedBar, labels, bars, height=height, truncate_label=-1) + table
    )


def _hosts(summary: Summary) -> str:
    def sizes(row: Row) -> Iterable[str]:
        return (rounded_size(row.figures[way]) for way in ("sent", "received"))

    rows = [(*key, r.count, *sizes(r), r.machines, _few(r)) for key, r in summary.hosts.largest()]
    return _table(("Host", "Calls", "Sent", "Received", "Machines", "Tools"), rows)


def _refusals(summary: Summary) -> str:
    rows = [
        (*key, r.count, r.machines, _few(r), r.example) for key, r in summary.refusals.largest()
    ]
    header = "Kind", "Target", "Fix, if it should be allowed", "Calls", "Machines", "Tools"
    return _table((*header, "Example"), rows)


def _report_only(summary: Summary) -> str:
    found = summary.report_only.largest()
    rows = [(*key, row.count, row.machines, _few(row), row.example) for key, row in found]
    note = "<p>Calls that a report-only ceiling would have refused or asked about.</p>"
    return note + _table(("Flag", "Why", "Calls", "Machines", "Tools", "Example"), rows)


def _usage(summary: Summary) -> str:
    rows = []
    for (tool, name), (share, *amounts) in sorted(summary.usage.items(), key=lambda i: -i[1][0]):
        meter = _Markup(f'{share:.0%} <meter value="{share:.3f}" high=".8" optimum="0"></meter>')
        peak, limit = (_amount(name, one) for one in amounts)
        rows.append((tool, name, peak, limit, meter, summary.stopped[tool, name]))
    note = "<p>Each tool's highest use, against its profile's latest limit. Closest first.</p>"
    return note + _table(("Tool", "Resource", "Peak", "Limit", "Share", "Stopped"), rows)


def _chains(summary: Summary) -> str:
    rows = [
        (*key, row.count, ", ".join(sorted(row.figures)), row.example)
        for key, row in summary.chains.largest()
    ]
    return _table(("Machine", "Flag", "Tool", "Chain", "Calls", "Outcomes", "Example"), rows)


def _unused(summary: Summary) -> str:
    rows = [(*key, row.machines) for key, row in summary.unused()]
    note = (
        "<p>Hosts that no call reached, secrets whose hosts none reached, and write grants of "
        "profiles that wrote nothing. Reads are not observed, so a read grant is listed only if "
        "its profile never ran. With a config, also the tools, servers and <code>allow</code> "
        "entries that nobody called.</p>"
    )
    return note + _table(("Profile", "Key", "Entry", "Machines"), rows)


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    if not rows:
        return "<p>None.</p>"
    kinds = [' class="number"' * (n in _NUMBERS) + ' class="id"' * (n in _IDS) for n in header]

    def line(tag: str, cells: Sequence[object]) -> str:
        pairs = zip(kinds, map(_cell, cells), strict=True)
        return "<tr>" + "".join(f"<{tag}{kind}>{text}</{tag}>" for kind, text in pairs) + "</tr>"

    def table(part: Sequence[Sequence[object]]) -> str:
        body = "\n".join(line("td", row) for row in part)
        return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"

    if not (rest := rows[_SHOWN:]):
        return table(rows)
    more = f"<details><summary>{len(rest):,} more</summary>{table(rest)}</details>"
    return table(rows[:_SHOWN]) + more


def _cell(value: object) -> str:
    if isinstance(value, _Markup):
        return value
    if isinstance(value, int):
        return f"{value:,}"
    return html.escape(shorten(printable(str(value)), 600))


def _chart(kind: Any, labels: list[str], bars: list[Counter[str]], **options: Any) -> str:
    etree.to_etree()  # also where lxml is installed
    chart = kind(
        style=_STYLE,
        width=1100,
        js=[],
        legend_at_bottom=True,
        legend_at_bottom_columns=len(_GROUPS),
        order_min=0,
        value_formatter=lambda value: f"{value:,.0f}",
        **options,
    )
    chart.x_labels = labels
    for name, values in zip(_GROUPS, zip(*map(_grouped, bars), strict=True), strict=True):
        chart.add(name, list(values))
    root = chart.render_tree()
    for parent in list(root.iter()):
        parent[:] = [child for child in parent if child.tag != "script"]
    return ElementTree.tostring(root, encoding="unicode")


def _grouped(outcomes: Counter[str]) -> tuple[int, int, int]:
    refused = sum(outcomes[name] for name in _REFUSED)
    return (
        outcomes["ok"],
        outcomes.total() - outcomes["flagged"] - outcomes["ok"] - refused,
        refused,
    )


def _few(row: Row) -> str:
    names = sorted(row.tools)
    return ", ".join(names[:3]) + ", ..." * (len(names) > 3)


def _amount(limit: str, value: float) -> str:
    if limit.endswith("time"):
        return f"{value:,.2f} s" if value < 10 else f"{value:,.0f} s"
    return f"{value:,.0f}" if limit == "processes" else rounded_size(value)


def _hour(number: int, layout: str) -> str:
    return datetime.fromtimestamp(number * 3600, UTC).strftime(layout)
