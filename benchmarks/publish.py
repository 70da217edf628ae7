"""Copies the tables that the benchmarks kept into docs/benchmarks.md, and their plots beside it."""

import re
import shutil

from timing import FIGURES, ROOT

page = ROOT / "docs/benchmarks.md"
text = page.read_text()
for table in FIGURES.glob("*.md"):
    block = rf"(<!-- {table.stem} -->\n).*?(<!-- end -->)"
    text = re.sub(block, rf"\1\n{table.read_text()}\n\n\2", text, flags=re.S)
page.write_text(text)
for plot in FIGURES.glob("*.png"):
    shutil.copy(plot, page.parent)
