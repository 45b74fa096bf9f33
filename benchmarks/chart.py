"""The docs' chart of one hand-off by each system."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.measure import SIZES

_SHOWN = {
    "Floor": "Bare shared memory",
    "Bridge": "Bridge, to NumPy",
    "BridgeTorch": "Bridge, to PyTorch",
    "BridgeChannel": "Bridge, by channel",
    "Iceoryx2": "iceoryx2",
    "Ray": "Ray",
    "Torch": "torch.multiprocessing",
    "Pickle": "Pickle",
}
_MODES = {"copy": ("from an existing array", "#1f6feb"), "in place": ("in place", "#e36209")}


def draw(medians: dict[str, dict[str, float]], path: Path) -> None:
    names = [name for name in _SHOWN if name in medians]
    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, size in zip(figure.subplots(1, len(SIZES), sharey=True), SIZES, strict=True):
        for mode, (label, colour) in _MODES.items():
            times = [medians[name].get(f"{size} {mode}", float("nan")) for name in names]
            axes.plot(
                times, [_SHOWN[name] for name in names], "o", color=colour, alpha=0.8, label=label
            )
        axes.set(title=size, xscale="log", xlabel="microseconds", xlim=(10, 3e5))
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.grid(color="#e5e5e5")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bridge"}):
        figure.savefig(path, metadata={"Date": None})
