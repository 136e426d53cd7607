"""An `Explanation` as a matplotlib figure."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from cagnet.io.drawing import PALETTE

if TYPE_CHECKING:
    from cagnet.inference.explanation import Explanation

DRAWN_NEIGHBOURS = 4


def plot_explanation(explanation: "Explanation") -> Figure:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    figure.suptitle(explanation.caption, parse_math=False)
    image_axes, word_axes = figure.subplots(1, 2)

    if photo := explanation.photo:
        image_axes.imshow(photo.image, extent=(0, photo.width, photo.height, 0))
    boxes = [(explanation.box, f"{explanation.label} (the region)", 3.0)]
    boxes += [
        (n.box, f"{n.label}, weight {n.weight:.2f}", 1.5) for n in explanation.neighbours[:DRAWN_NEIGHBOURS]
    ]
    for ((x0, y0, x1, y1), label, width), colour in zip(boxes, PALETTE, strict=False):
        style = {"fill": False, "edgecolor": colour, "linewidth": width, "label": label}
        image_axes.add_patch(Rectangle((x0, y0), x1 - x0, y1 - y0, **style))  # type: ignore[arg-type]
    if not photo:
        image_axes.autoscale()
        image_axes.set(aspect="equal", ylim=image_axes.get_ylim()[::-1])
    image_axes.set_axis_off()
    image_axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)

    words, positions = explanation.words, np.arange(len(explanation.words))
    cues = list(words[0].falls)
    for index, cue in enumerate(cues):
        offsets = positions + 0.8 * (index + 0.5) / len(cues) - 0.4
        word_axes.bar(offsets, [word.falls[cue] for word in words], 0.8 / len(cues), label=cue)
    word_axes.set_xticks(positions, [word.text for word in words], parse_math=False)
    word_axes.set_ylabel("fall in log-probability without the cue")
    word_axes.axhline(0, color="gray", linewidth=0.8)
    word_axes.legend(frameon=False)
    return figure
