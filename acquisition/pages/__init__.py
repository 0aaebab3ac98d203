"""Rendering and saving HTML pages. Each is one self-contained file that works offline."""

import base64
import io
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from acquisition.errors import InputError
from acquisition.utils.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_GENERATOR = "mamimo-testbed"
# Identifies a page that may be replaced. Pages of all versions begin with these bytes.
_PAGE_PREFIX = f'<!doctype html><html lang="en"><meta name="generator" content="{_GENERATOR}">'


def render_page(package: str, template_name: str, **context: object) -> str:
    """Render a Jinja2 template from the `templates` directory of `package`, with autoescaping.

    The template can extend base.html, which needs a `title`, and import macros.html.
    """
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (package, __name__)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["png_base64"] = lambda figure: base64.b64encode(
        _render_png(figure)
    ).decode()
    return environment.get_template(template_name).render(context, page_prefix=_PAGE_PREFIX)


def create_figure(width_in: float = 6.4, height_in: float = 4.8) -> tuple["Figure", "Axes"]:
    from matplotlib.figure import Figure  # The live page's server does not load Matplotlib.

    figure = Figure((width_in, height_in), layout="constrained")
    return figure, figure.subplots()


def check_replaceable(path: Path, marker: str = "") -> None:
    """Raise InputError if `path` exists, unless it is a generated page that contains `marker`."""
    if path.exists():
        with path.open("rb") as file:
            if (
                file.read(len(_PAGE_PREFIX)) != _PAGE_PREFIX.encode()
                or marker.encode() not in file.read()
            ):
                raise InputError(
                    f"{path} exists and is not a report of this command. Choose another --out."
                )


def check_figures_replaceable(page_path: Path, names: Iterable[str]) -> None:
    """Raise InputError if a NAME.png beside the page exists and `save_page` did not write it.

    Figures of older versions lack the Software key, but their page embeds the same bytes.
    """
    for path in (page_path.with_name(f"{name}.png") for name in names):
        if path.exists() and f"tEXtSoftware\0{_GENERATOR}".encode() not in (
            png := path.read_bytes()
        ):
            html = page_path.read_bytes() if page_path.exists() else b""
            if b'base64,%s"' % base64.b64encode(png) not in html:
                raise InputError(
                    f"{path} exists and is not a figure of this command. Choose another --out."
                )


def save_page(path: Path, html: str, figures: dict[str, "Figure"], marker: str = "") -> Path:
    """Write the page and its figures, as NAME.png. An existing page must contain `marker`."""
    check_replaceable(path, marker)
    check_figures_replaceable(path, figures)
    path.parent.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():  # First, as the old page identifies its old figures.
        write_atomically(path.with_name(f"{name}.png"), _render_png(figure))
    write_atomically(path, html.encode(errors="replace"))
    return path


def _render_png(figure: "Figure") -> bytes:
    figure.savefig(png := io.BytesIO(), format="png", dpi=110, metadata={"Software": _GENERATOR})
    return png.getvalue()
