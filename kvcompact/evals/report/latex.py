"""Formats a report's table for LaTeX. The result needs the booktabs package."""

from collections.abc import Sequence

from kvcompact.evals.report.blocks import ReportTable

_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        "†": r"\dag{}",
        "‡": r"\ddag{}",
        "\n": " ",
    }
)


def format_latex_table(table: ReportTable) -> str:
    def format_row(cells: Sequence[str]) -> str:
        return " & ".join(cell.translate(_ESCAPES) for cell in cells) + r" \\"

    alignments = "l" * table.num_label_columns + "r" * (len(table.header) - table.num_label_columns)
    lines = [
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        format_row(table.header),
        r"\midrule",
        *map(format_row, table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
