"""Installation of the wheel in an empty environment outside the checkout."""

import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = "acquisition", "drivers", "hardware_sim", "positioning"


def test_the_base_install_scans_and_names_the_extras(tmp_path):
    def run_process(*arguments):
        return subprocess.run(
            list(map(str, arguments)), cwd=tmp_path, capture_output=True, text=True
        )

    def run_pip(*arguments, options=()):
        result = run_process(sys.executable, "-m", "pip", *options, *arguments)
        assert result.returncode == 0, result.stderr

    source, bin_directory = tmp_path / "source", tmp_path / "lab é" / "bin"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    files = {f.relative_to(source).as_posix() for f in source.rglob("*") if f.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run_pip("wheel", "--no-deps", source)
    [wheel] = tmp_path.glob("*.whl")
    venv.create(bin_directory.parent)
    constraints = "--constraint", ROOT / "constraints.txt"
    run_pip(
        "install",
        "--no-compile",
        *constraints,
        wheel,
        options=("--python", bin_directory / "python"),
    )

    with zipfile.ZipFile(wheel) as archive:
        assert files <= set(archive.namelist())
    assert (
        "36 of 36 samples valid"
        in run_process(bin_directory / "acquire", "scan", "--area=10mm").stdout
    )
    assert "Wrote" in run_process(bin_directory / "acquire", "report", "dataset.h5").stdout
    assert (
        "No module named 'torch'"
        in run_process(bin_directory / "python", "-c", "import torch").stderr
    )
    for arguments, extra in (
        (["train", "dataset.h5", "--out=m"], "train"),
        (["serve", "m"], "serve"),
    ):
        assert (
            f'pip install ".[{extra}]"'
            in run_process(bin_directory / "positioning", *arguments).stderr
        )
