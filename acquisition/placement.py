"""A table's position, rotation, scale and skew, fitted to surveyed points by least squares."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from acquisition.errors import InputError
from acquisition.testbed import TableConfig, format_placement
from acquisition.utils.arrays import FloatArray
from acquisition.utils.csv_io import read_rows

_COLUMNS = ("table_x", "table_y", "x", "y", "z")
_DEFAULT_TABLE = TableConfig(port="surveyed", user=0, origin_mm=(0, 0, 0))
_MIN_WIDTH_MM = 20.0  # Across the points' best line; far above a tape measure's 0.5 mm error.
_MAX_RESIDUAL_MM = 1.5  # Standardised: three standard deviations of a tape measure's 0.5 mm.
_MAX_SCALE_ERROR = 0.025  # A wrong pulley diameter in $100 or $101 gives up to 0.017.
_MAX_SKEW_DEG = 1.0  # 22 mm over 1250 mm, which is visible by eye.
_MAX_HEIGHT_RANGE_MM = 2.0  # A table's labels share one z, which is then under 1 mm off.
# Survey errors grow by this factor at the far corner if three points span half of each side.
_MAX_ERROR_GAIN = 4.5
_MAX_LEVERAGE = 0.95  # Above it, the other points show under 5% of a point's error.
# Of several candidate outliers, one is named if all others imply this multiple of its strain.
_MIN_STRAIN_RATIO, _STRAIN_NOISE_FLOOR = 3.0, 0.001  # The latter is a survey error of 1 mm in 1 m.


@dataclass(frozen=True)
class Placement:
    """`table` has the fitted fields, and `residuals_mm` is each point's distance from the fit.

    Three points fit any scale and skew, so without `table.survey_residual_mm` the residuals are
    those of the fit with nominal scale and skew.
    """

    table: TableConfig
    residuals_mm: FloatArray


@dataclass(frozen=True)
class _PlacementFit:
    """room_xy = origin_mm + table_xy @ axes. `heights_mm` is the (lowest, highest) z."""

    origin_mm: FloatArray
    axes: FloatArray
    heights_mm: tuple[float, float]
    standardised_residual_mm: float

    @property
    def scale(self) -> FloatArray:
        return np.asarray(np.linalg.norm(self.axes, axis=1))

    @property
    def skew_deg(self) -> float:
        (ax, ay), (bx, by) = self.axes
        return math.degrees(math.atan2(ax * bx + ay * by, abs(ax * by - ay * bx)))

    @property
    def strain(self) -> float:
        """The largest relative change of a length, from scale and skew together."""
        return float(np.abs(np.linalg.svd(self.axes, compute_uv=False) - 1).max())

    def compute_residuals_mm(self, points: FloatArray) -> FloatArray:
        room_mm = self.origin_mm + points[:, :2] @ self.axes
        fitted_mm = np.insert(room_mm, 2, np.mean(self.heights_mm), axis=1)
        return np.asarray(np.linalg.norm(fitted_mm - points[:, 2:], axis=1))


def fit_placement(survey: str | Path, table: TableConfig = _DEFAULT_TABLE) -> Placement:
    """Fit a CSV of points: table_x, table_y in the table's frame, and x, y, z in the room's.

    Scale and skew are fitted if the points span enough of `table`'s area, and are nominal if not.
    Raises InputError for points that no plausible, level table explains.
    """
    rows = list(read_rows(Path(survey), _COLUMNS))
    points = np.array([[row.get_length_mm(name) for name in _COLUMNS] for row in rows])
    if len(points) < 3:
        raise InputError(f"{survey} has {len(points)} points. The fit requires at least 3.")
    table_mm = points[:, :2]
    if np.linalg.svd(table_mm - table_mm.mean(axis=0), compute_uv=False)[-1] < _MIN_WIDTH_MM:
        raise InputError(
            f"The points in {survey} lie nearly on a line, which fits a mirror image as well. "
            "Survey the corners of the area."
        )
    corners_mm = table.to_table(table.get_corners_mm())
    spans_area = (
        np.linalg.norm(_compute_prediction_weights(table_mm, corners_mm), axis=1).max()
        < _MAX_ERROR_GAIN
    )
    fit_corners_mm = corners_mm if spans_area else None
    fit = _fit_points(points, fit_corners_mm)
    if violation := _describe_limit_violation(fit):
        outlier_text = _describe_outliers(points, fit_corners_mm, [row.location for row in rows])
        coverage_text = " The points span too little of the area to fit scale and skew." * (
            not spans_area
        )
        raise InputError(f"{survey}: {violation}{coverage_text} {outlier_text}")

    leverage = _compute_prediction_weights(table_mm, table_mm).diagonal()
    has_residual = spans_area and leverage.max() < _MAX_LEVERAGE
    residuals_mm = (fit if has_residual else _fit_points(points, None)).compute_residuals_mm(points)
    fields = {
        "origin_mm": np.append(fit.origin_mm, np.mean(fit.heights_mm)).round(2).tolist(),
        "rotation_deg": round(math.degrees(math.atan2(fit.axes[0, 1], fit.axes[0, 0])), 4) + 0.0,
        "mirrored": bool(np.linalg.det(fit.axes) < 0),
        "scale": fit.scale.round(6).tolist(),
        "skew_deg": round(fit.skew_deg, 4) + 0.0,  # Adding 0.0 turns -0.0 into 0.0.
        "survey_points": len(points) if spans_area else None,
        "survey_residual_mm": round(float(residuals_mm.max()), 2) if has_residual else None,
    }
    return Placement(TableConfig.model_validate(table.model_dump() | fields), residuals_mm)


def format_survey(placement: Placement) -> list[str]:
    """Return all fitted testbed lines, and TOML comments on the residuals."""
    table = placement.table
    lines = [*format_placement(table), f"scale = {list(table.scale)}"]
    for key in ("skew_deg", "survey_points", "survey_residual_mm"):
        value = getattr(table, key)
        lines.append(
            f"# No {key}: remove any earlier one." if value is None else f"{key} = {value}"
        )
    residuals = ", ".join(f"{residual_mm:.2f}" for residual_mm in placement.residuals_mm)
    if table.survey_residual_mm is not None:
        return [*lines, f"# Residuals: {residuals} mm"]
    if table.survey_points is None:
        reason = "The points span too little of the area to fit scale and skew."
    else:
        reason = "These points cannot distinguish a mistyped value from scale and skew."
    return [
        *lines,
        f"# Residuals: {residuals} mm, with nominal scale and skew",
        f"# {reason} Survey all four corners.",
    ]


def _compute_prediction_weights(table_mm: FloatArray, targets_mm: FloatArray) -> FloatArray:
    """Return the (targets, points) weights of the affine least-squares prediction at each target.

    Across points on a line, the prediction is constant.
    """
    centre_mm = table_mm.mean(axis=0)
    inverse = np.linalg.pinv(table_mm - centre_mm, rcond=1e-3)
    return np.asarray(1 / len(table_mm) + (targets_mm - centre_mm) @ inverse)


def _fit_points(points: FloatArray, corners_mm: FloatArray | None) -> _PlacementFit:
    """Fit (points, 5) rows by least squares: an affine map, or a rigid one without `corners_mm`.

    The rigid fit is the orthogonal Procrustes solution, which allows a reflection.
    """
    table_mm, room_xy_mm, heights_mm = points[:, :2], points[:, 2:4], points[:, 4]
    centred = points - points.mean(axis=0)
    left, _, right = np.linalg.svd(centred[:, :2].T @ centred[:, 2:4])
    axes, leverage = left @ right, np.full(len(points), 1 / len(points))
    if corners_mm is not None:
        # Fitted as a correction, so the rigid fit remains along a direction without points.
        origin, *unit_steps = _compute_prediction_weights(
            table_mm, np.array([(0, 0), (1, 0), (0, 1)])
        )
        axes = axes + (unit_steps - origin) @ (room_xy_mm - table_mm @ axes)
        leverage = _compute_prediction_weights(table_mm, table_mm).diagonal()
        heights_mm = np.append(
            heights_mm, _compute_prediction_weights(table_mm, corners_mm) @ heights_mm
        )
    offsets_mm = room_xy_mm - table_mm @ axes
    origin_mm = offsets_mm.mean(axis=0)
    residuals_mm = np.linalg.norm(offsets_mm - origin_mm, axis=1)
    standardised_mm = residuals_mm / np.sqrt(1 - leverage.clip(max=_MAX_LEVERAGE))
    return _PlacementFit(
        origin_mm, axes, (heights_mm.min(), heights_mm.max()), standardised_mm.max()
    )


def _describe_limit_violation(fit: _PlacementFit) -> str | None:
    """Return the error message if the residual, scale, skew or tilt exceeds its limit."""
    if fit.standardised_residual_mm > _MAX_RESIDUAL_MM:
        return (
            f"the points disagree in x and y, with a standardised residual of "
            f"{fit.standardised_residual_mm:.1f} mm (limit {_MAX_RESIDUAL_MM:g} mm)."
        )
    if np.abs(fit.scale - 1).max() > _MAX_SCALE_ERROR or abs(fit.skew_deg) > _MAX_SKEW_DEG:
        return (
            f"scale = {fit.scale.round(4).tolist()} and skew_deg = {fit.skew_deg:.2f} are "
            f"implausible (limits {_MAX_SCALE_ERROR:.1%} and {_MAX_SKEW_DEG:g} degree). If the "
            "points are right, correct $100 and $101, or square the gantry."
        )
    if (range_mm := round(np.ptp(fit.heights_mm), 3)) >= _MAX_HEIGHT_RANGE_MM:
        return (
            f"z varies by {range_mm:.1f} mm over the area, and a table's labels share one z. If "
            f"the points are right, level the table to under {_MAX_HEIGHT_RANGE_MM:g} mm."
        )
    return None


def _describe_outliers(
    points: FloatArray, corners_mm: FloatArray | None, locations: list[str]
) -> str:
    """Name the candidate outliers: the points whose leave-one-out fit passes all limits."""
    fits = {
        f"point {index + 1} ({location})": _fit_points(np.delete(points, index, axis=0), corners_mm)
        for index, location in enumerate(locations)
    }
    strains = {name: fit.strain for name, fit in fits.items() if not _describe_limit_violation(fit)}
    if not strains:
        return "No single point explains that. Check the units and the columns, and survey again."
    first, *others = sorted(strains, key=strains.__getitem__)
    if not others:
        return f"The others fit without {first}: measure it again."
    if strains[others[0]] > _MIN_STRAIN_RATIO * max(strains[first], _STRAIN_NOISE_FLOOR):
        return f"The others fit best without {first}: measure it again, and then the rest."
    if len(strains) == len(points):
        return "Any one point could be wrong: measure them all again."
    return f"The others fit without any one of {', '.join(strains)}: measure those again."
