"""A comparison as a LaTeX table, which needs the packages booktabs and graphicx."""

import re
from collections.abc import Sequence
from itertools import accumulate

from lilm_lightning.escaping import latex_text, printable
from lilm_lightning.studies.compare import notes, tables
from lilm_lightning.studies.compare.comparison import Comparison
from lilm_lightning.studies.compare.tables import Column

# A table that is wider than the text shrinks to fit it.
_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"


def as_latex(comparisons: Sequence[Comparison]) -> str:
    """Give a float whose caption is the legend. The notes follow it as comments."""
    # A verdict shows as a bold difference, and the speed of a machine is no result.
    table = [c for c in tables.columns(comparisons) if c.kind not in ("verdict", "speed")]
    rows = zip(*map(_cells, table), strict=True)
    rung_ends = set(accumulate(map(len, list(comparisons[0].rungs.values())[:-1])))
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{latex_text(_caption(comparisons))}}}",
        f"{_FIT}{{%",
        rf"\begin{{tabular}}{{{''.join('l' if c.is_text else 'r' for c in table)}}}",
        r"\toprule",
        rf"{' & '.join(map(_header, table))} \\",
        r"\midrule",
    ]
    for number, row in enumerate(rows, 1):
        lines.append(rf"{' & '.join(row)} \\")
        if number in rung_ends:
            lines.append(r"\addlinespace")
    lines += [r"\bottomrule", r"\end{tabular}}", r"\end{table}"]
    for heading, entries in notes.sections(comparisons).items():
        lines += [f"% {heading}:", *(printable(f"%   {name}: {text}") for name, text in entries)]
    return "\n".join(lines) + "\n"


def _caption(comparisons: Sequence[Comparison]) -> str:
    first = comparisons[0]
    sentences = [notes.legend(comparisons)]
    if first.tests:
        baseline = first.rows[0].variant.name
        sentences.append(f"Differences are from {baseline}, and bold where they are significant.")
    gaps = [row.difference for c in comparisons for row in c.rows if row.difference]
    if any(gap.is_single and gap.interval for gap in gaps):
        sentences.append("With one run, the test is over examples and leaves out the seeds.")
    return " ".join(sentences)


def _header(column: Column) -> str:
    if column.kind == "score" and column.comparison:
        arrow = r"\uparrow" if column.comparison.higher_is_better else r"\downarrow"
        return f"{latex_text(column.header)} ${arrow}$"
    return latex_text(column.header)


def _cells(column: Column) -> list[str]:
    if column.is_text:
        return list(map(latex_text, column.cells))
    cells = list(map(_number, column.cells))
    if column.kind == "difference" and column.comparison:
        is_clear = [row.verdict in ("better", "worse") for row in column.comparison.rows]
        cells = [
            rf"{{\boldmath{c}}}" if bold else c for c, bold in zip(cells, is_clear, strict=True)
        ]
    return cells


def _number(cell: str) -> str:
    if cell == tables.UNKNOWN:
        return "--"
    if power := re.fullmatch(r"([\d.]+)e\+0?(\d+)", cell):
        return rf"${power[1]} \times 10^{{{power[2]}}}$"
    if re.search("[a-zA-Z]", cell):  # Such as 262M, or 2 of 3.
        return cell
    return "$" + cell.replace("±", r"\pm").replace(",", "{,}") + "$"
