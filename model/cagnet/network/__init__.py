"""The network, with one module for each component of the papers.

Boxes here are x0, y0, x1, y1 in pixels of the backbone's input. Shapes name B photos, P proposals,
N target regions, K neighbours, C cues, T words, D region features, H LSTM units and V vocabulary words.
"""

from cagnet.runtime.lazy_imports import import_torchvision

import_torchvision()
