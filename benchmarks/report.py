"""Showing results: tables for the terminal and the docs, and the chart for the README."""

from pathlib import Path

_CHARTED = {
    ".item() + add_scalar": "#b0b7c3",
    "obvious thread": "#8a93a3",
    "by hand, every 50": "#5f6878",
    "asynclog, directory": "#e8590c",
}


def table(rows: list[dict]) -> str:
    """In Markdown, which reads well on a terminal too."""
    columns = [key for key, value in rows[0].items() if not isinstance(value, list)]
    cells = [columns, *([_cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def pivot(rows: list[dict], value: str) -> list[dict]:
    """One row for each variant, and one column for each workload."""
    workloads = dict.fromkeys(row["workload"] for row in rows)
    pivoted: dict[str, dict] = {}
    for row in rows:
        line = pivoted.setdefault(row["variant"], {value: row["variant"], **workloads})
        line[row["workload"]] = row[value]
    return list(pivoted.values())


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}" if value < 2 else f"{value:.1f}" if value < 100 else f"{value:,.0f}"
    return "" if value is None else str(value)


def chart(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    ratios = {(row["workload"], row["variant"]): row["ratio"] for row in results["loops"]}
    workloads = list(dict.fromkeys(workload for workload, _ in ratios))
    figure = Figure(figsize=(10, 4), dpi=130, layout="constrained")
    figure.suptitle(f"Step time over no logging, with every step logged ({results['hardware']})")
    panels = figure.subplots(2, len(workloads) // 2, sharey=True, squeeze=False)
    for axes, workload in zip(panels.T.flat, workloads, strict=True):
        values = [ratios[workload, variant] for variant in _CHARTED]
        labels = [variant.removesuffix(", directory") for variant in _CHARTED]
        bars = axes.barh(labels, values, color=_CHARTED.values())
        axes.bar_label(bars, fmt=_cell, padding=3)
        axes.axvline(1, color="black", linewidth=0.6)
        plural = "" if workload.endswith(" 1") else "s"
        axes.set(title=f"{workload} metric{plural}", xlim=(0, 1.2 * max(values)), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].invert_yaxis()
    figure.savefig(path)
