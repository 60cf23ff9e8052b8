"""Print rows as they are measured, and keep them as a Markdown table."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

type Row = dict[str, Any]


def cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value == math.inf:
        return "never"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def write_table(out: Path, title: str, measured: Iterable[Row]) -> None:
    rows = []
    for row in measured:
        rows.append({name: cell(value) for name, value in row.items()})
        print("; ".join(f"{name}: {value}" for name, value in rows[-1].items()), flush=True)
    columns = [*dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)]
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    out.parent.mkdir(parents=True, exist_ok=True)
    with open(out, "a", encoding="utf-8") as file:
        table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        file.write(f"## {title}\n\n{table}\n")
