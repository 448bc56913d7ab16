"""Draws the bar chart of docs/performance.md."""

from matplotlib import pyplot

EXCLUDED_KEYWORDS = ("explain", "doctor", "pty", "spawn", "config")


def draw_chart(panels, output_path):
    """Draw one panel for each title in `panels`, whose value maps case names to milliseconds."""
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "stockade", "font.size": 9})
    figure, axes = pyplot.subplots(len(panels), figsize=(7, 5), layout="constrained")
    for axis, (title, durations_ms) in zip(axes, panels.items(), strict=True):
        rows = {
            name: duration_ms
            for name, duration_ms in durations_ms.items()
            if not any(keyword in name for keyword in EXCLUDED_KEYWORDS)
        }
        colors = ["#1f6feb" if name.startswith("**") else "#8c959f" for name in rows]
        labels = [name.replace("*", "").replace("`", "") for name in rows]
        bars = axis.barh(labels, list(rows.values()), color=colors)
        axis.bar_label(bars, [f"{value:.{0 if value >= 10 else 2}f}" for value in rows.values()], padding=3)
        axis.set_title(f"{title}: milliseconds to run `true` (Stockade in blue)", loc="left")
        axis.invert_yaxis()
        axis.margins(x=0.1)
        axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(output_path, metadata={"Date": None})
