"""The paper's Figure 5: test positions that form the letters "KU LEUVEN", and their estimates."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import TextPath

from acquisition.pages import create_figure
from acquisition.utils.arrays import BoolArray, FloatArray
from positioning.evaluation import Evaluation
from positioning.geometry import compute_position_error_mm
from positioning.report import format_sample_count

_WORDS = ["K", "U", "LEU", "VEN"]


def plot_lettering(evaluation: Evaluation, name: str) -> Figure:
    """Plot the test samples that lie on the letters, with one word on each user's area."""
    truth_mm, users = evaluation.truth_mm, evaluation.dataset.user[evaluation.rows]
    areas = [users == user for user in np.unique(users)]
    depth_mm = max(np.ptp(truth_mm[area, 1]) for area in areas) + 1
    top_mm = truth_mm[:, 1].max()
    areas.sort(key=lambda a: ((top_mm - truth_mm[a, 1].mean()) // depth_mm, truth_mm[a, 0].mean()))
    letters = np.array_split(list("".join(_WORDS)), len(areas))
    words = _WORDS if len(areas) == 4 else ["".join(group) for group in letters]
    on_strokes = np.zeros(len(truth_mm), bool)
    for area, word in zip(areas, words, strict=True):
        on_strokes[area] = _select_on_strokes(word, truth_mm[area]) if word else False

    estimates_mm = next(iter(evaluation.estimates_mm.values()))[on_strokes]
    errors_mm = compute_position_error_mm(estimates_mm, truth_mm[on_strokes])
    figure, axes = create_figure(height_in=6.4)
    size = np.clip(20_000 / max(len(estimates_mm), 1), 2, 30)
    axes.scatter(
        truth_mm[on_strokes, 0],
        truth_mm[on_strokes, 1],
        s=2 * size,
        c="0.8",
        linewidths=0,
        label="True",
    )
    axes.scatter(estimates_mm[:, 0], estimates_mm[:, 1], s=size, linewidths=0, label="Located")
    title = format_sample_count(evaluation, len(estimates_mm))
    axes.set(aspect="equal", xlabel="x (mm)", ylabel="y (mm)")
    axes.set_title(
        f"{name}\n{title}"
        + (f", mean error {errors_mm.mean():,.2f} mm" if on_strokes.any() else ""),
        parse_math=False,
    )
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def _select_on_strokes(word: str, position_mm: FloatArray) -> BoolArray:
    """Return which positions lie on the word's strokes, with it scaled to their bounding box."""
    strokes = TextPath((0, 0), word, prop=FontProperties(family="DejaVu Sans", weight="bold"))
    box = strokes.get_extents()
    fractions = (position_mm - position_mm.min(axis=0)) / (np.ptp(position_mm, axis=0) + 1e-9)
    return np.asarray(strokes.contains_points(box.min + fractions * box.size))
