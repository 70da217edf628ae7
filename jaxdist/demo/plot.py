"""Drawing the demo's runs. Needs matplotlib."""

import pathlib

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from jaxdist.demo.run import Run


def check_path(path: pathlib.Path) -> None:
    """Fails before the training, not after it."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"Cannot write a plot called {path}. End its name in .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: create the folder {path.parent} first.")


def draw(runs: dict[str, Run]) -> Figure:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    by_steps, by_bytes = figure.subplots(1, 2, sharey=True)
    for name, run in runs.items():
        steps, sent, _, losses = zip(*run.curve, strict=True)
        (line,) = by_steps.plot(steps, losses, label=name)
        if run.final.bytes_sent:
            by_bytes.plot(sent, losses, color=line.get_color())
    by_steps.set(xlabel="steps per worker", ylabel="held-out loss (nats a byte)")
    by_bytes.set_xlabel("bytes sent per worker")
    if by_bytes.lines:
        by_bytes.set_xscale("log", nonpositive="mask")
    by_steps.legend(frameon=False)
    return figure
