"""Results as a file, as tables for the terminal and the docs, and as the README's chart."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from benchmarks.spread import Estimate

_CHARTED = {
    ".item() + add_scalar": "#c5cad3",
    "obvious thread": "#a3abb8",
    "by hand, every 50": "#818b9b",
    "pinned copy, a step later": "#5f6878",
    "asynclog, events": "#f7a06b",
    "asynclog, directory": "#e8590c",
}


def _rounded(results: dict) -> dict:
    """Keep five digits of each number. Tables start from these too, so a file prints as its run."""
    return json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))


def save(results: dict, path: Path) -> None:
    """Write a line for each row."""

    def text(value: object) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n  " + ",\n  ".join(map(text, value)) + "\n ]"
        return json.dumps(value, ensure_ascii=False)

    lines = ",\n".join(f" {text(key)}: {text(value)}" for key, value in _rounded(results).items())
    path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def load(path: Path) -> dict:
    return json.loads(path.read_text(encoding="utf-8"))


def heading(results: dict) -> str:
    template = "{hardware}, torch {torch}, Python {python}, transfer by {transfer}, "
    return template.format(**results) + f"with{'' if results['extension'] else 'out'} the extension"


def tables(results: dict, part: str) -> Iterator[str]:
    """In Markdown, which reads well on a terminal too."""
    results = _rounded(results)
    views = [results[part]]
    if part == "loops":
        rows = _with_background(results)
        views = [_pivot(rows, key) for key in ("ratio", "with background", "step_ms", "drain_us")]
    return map(_table, filter(None, views))


def _with_background(results: dict) -> list[dict]:
    """The loops' rows. Where the host bounds the step, the logger's threads count in full."""
    shares = {_key(row): row["% of the step"] for row in results.get("background", ())}
    rows = []
    for row in results["loops"]:
        if share := shares.get(_key(row)):
            both = Estimate(*row["ratio"]).plus(Estimate(*share).times(1 / 100))
            row = {**row, "with background": both}
        rows.append(row)
    return rows


def _key(row: dict) -> tuple[str, str]:
    return row["workload"], row["variant"]


def _pivot(rows: list[dict], value: str) -> list[dict]:
    """One row for each variant, and one column for each workload."""
    pivoted: dict[str, dict] = {}
    for row in rows:
        if row.get(value) is not None:
            line = pivoted.setdefault(row["variant"], {value: row["variant"]})
            line[row["workload"]] = row[value]
    return list(pivoted.values())


def _table(rows: list[dict]) -> str:
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = [key for key in keys if any(row.get(key) is not None for row in rows)]
    cells = [columns, *([_cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def _cell(value: object) -> str:
    """A spread is rounded up, and a wide one takes digits from its figure."""
    if not isinstance(value, float | list | tuple):
        return "" if value is None else str(value)
    number, spread = (value, None) if isinstance(value, float) else value
    digits = 3 if abs(number) < 2 else 2 if abs(number) < 10 else 1 if abs(number) < 100 else 0
    if not spread or math.isnan(spread):
        return f"{number:,.{digits}f}"
    digits = max(min(digits, -math.floor(math.log10(spread / 3))), 0)
    spread = math.ceil(round(spread * 10**digits, 6)) / 10**digits
    return f"{number:,.{digits}f} ± {spread:,.{digits}f}"


def chart(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = _with_background(results)
    ratios = {_key(row): row.get("with background", row["ratio"]) for row in rows}
    workloads = list(dict.fromkeys(workload for workload, _ in ratios))
    figure = Figure(figsize=(10, 4.6), dpi=130, layout="constrained")
    figure.suptitle(f"Step time over no logging, with every step logged ({results['hardware']})")
    panels = figure.subplots(2, len(workloads) // 2, sharey=True, squeeze=False)
    for axes, workload in zip(panels.T.flat, workloads, strict=True):
        figures = [ratios[workload, variant] for variant in _CHARTED]
        values = [value for value, _ in figures]
        labels = [variant.removesuffix(", directory") for variant in _CHARTED]
        bars = axes.barh(labels, values, color=_CHARTED.values())
        axes.bar_label(bars, map(_cell, figures), padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.6)
        plural = "" if workload.endswith(" 1") else "s"
        axes.set(title=f"{workload} metric{plural}", xlim=(0, 1.45 * max(values)), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].invert_yaxis()
    figure.savefig(path)
