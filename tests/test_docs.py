"""Run the manual's commands and Python examples, and check its API table and its links."""

import importlib
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import pytest

from acquisition import cli as acquire
from acquisition.dataset import Dataset
from acquisition.dataset.exchange import export_dataset
from positioning import cli as positioning
from tests.serving import wait_until
from tests.support import (
    build_command,
    create_testbed,
    draw_phases,
    simulate_random_samples,
    store_dataset,
    store_scan,
)

ROOT = Path(__file__).parents[1]
# In execution order: a page's examples may read the files that earlier pages create.
PAGES_WITH_EXAMPLES = [
    ROOT / "README.md",
    *(ROOT / f"docs/{name}.md" for name in ("scanning", "campaigns", "safeguards", "dataset")),
    *(ROOT / f"docs/{name}.md" for name in ("published", "training", "method", "study")),
    *(ROOT / f"docs/{name}.md" for name in ("serving", "python", "feed", "simulator", "rig")),
]
# Options appended to slow subcommands, to reduce their run time.
FAST_OPTIONS = {"train": ["--epochs=1"], "study": ["--epochs=1", "--antennas=8", "--samples=none"]}
# Subcommands that run until terminated, and the predicate that is true once each is ready.
READINESS_CHECKS = {
    "serve": lambda: httpx.get("http://127.0.0.1:8000/health", trust_env=False).json()["live"],
    "run": Path("sim.toml").exists,
    "bridge": lambda: True,
}


def extract_examples(page):
    """Return the (language, source) of each Python or shell code block."""
    return re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def extract_anchors(page):
    """Return the anchor that GitHub generates for each heading."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def run_command(command_line, server_stack):
    """Run one shell line. A server keeps running until `server_stack` closes."""
    program, *arguments = shlex.split(command_line, comments=True)
    if program in ("make", "source") or (program == "curl" and not shutil.which(program)):
        return
    arguments += [option for argument in arguments[:9] for option in FAST_OPTIONS.get(argument, [])]
    if arguments[0] in READINESS_CHECKS:
        server = server_stack.enter_context(subprocess.Popen(build_command(program, *arguments)))
        server_stack.callback(server.terminate)
        wait_until(READINESS_CHECKS[arguments[0]])
    elif program in ("acquire", "positioning"):  # In-process, so PyTorch is imported only once.
        app = acquire.app if program == "acquire" else positioning.app
        assert not app(arguments, standalone_mode=False), command_line
    else:
        command_prefix = (
            [program, "--fail", "--noproxy", "*"] if program == "curl" else build_command(program)
        )
        subprocess.run([*command_prefix, *arguments], check=True)


def test_all_examples_run_without_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for topology in ("ura", "ula", "dis"):  # Synthetic substitutes for the published dataset.
        testbed = create_testbed(topology, tables=[{}])
        dataset = store_dataset(
            Path(f"{topology}-source.h5"), testbed, *simulate_random_samples(testbed, 200, 150)
        )
        export_dataset(dataset.path, f"{topology.upper()}_lab_LoS")
    assert set(filter(extract_examples, ROOT.glob("docs/*.md"))) <= set(PAGES_WITH_EXAMPLES)
    for page in PAGES_WITH_EXAMPLES:
        with ExitStack() as server_stack:
            for language, source in extract_examples(page):
                if language == "python":
                    exec(source, {})
                else:
                    for command_line in source.splitlines():
                        run_command(command_line, server_stack)


@pytest.mark.parametrize("restarted", [True, False], ids=["restarted scan", "import"])
def test_reading_examples_return_calibrated_csi(tmp_path, monkeypatch, restarted):
    monkeypatch.chdir(tmp_path)
    testbed = create_testbed(tables=[{}, {}], station={"subcarriers": 4})
    expected_csi, position_mm = simulate_random_samples(testbed, 5, 100)
    if restarted:
        phase_states, epoch = [1, draw_phases(0, testbed)], np.arange(10) // 5
        store_scan(Path("dataset.h5"), testbed, expected_csi, position_mm, phase_states, epoch)
    else:
        store_dataset(Path("dataset.h5"), testbed, expected_csi, position_mm)
    examples = extract_examples(ROOT / "docs/dataset.md")
    sources = [source for language, source in examples if language == "python"]

    assert len(sources) >= 2
    for source in sources[:2]:
        exec(source, namespace := {})
        actual_csi = namespace["csi"][np.asarray(namespace["position_mm"])[:, 0].argsort()]
        assert np.allclose(actual_csi, expected_csi[position_mm[:, 0].argsort()], atol=1e-5)


def test_positioning_example_locates_a_restarted_scan_within_1_mm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/formats/1/scan.h5", "small.h5")
    examples = extract_examples(ROOT / "docs/python.md")
    [source] = [source for _, source in examples if "Model(" in source]

    exec(source, namespace := {})

    model, dataset = namespace["model"], Dataset("small.h5")
    for locations in (namespace["locations"], model.locate(dataset.csi)):
        assert locations.recognised.all()
        assert np.abs(locations.position_mm - dataset.position_mm[:, :2]).max() < 1


def test_api_table_lists_importable_functions():
    markdown = (ROOT / "docs/python.md").read_text("utf-8")
    rows = re.findall(r"^\| `.*?\| `([\w.]+)` \| (.*?) \|", markdown, re.MULTILINE)

    assert len(rows) > 15
    for module_name, function_names in rows:
        for function_name in re.findall(r"\w+", function_names):
            assert callable(getattr(importlib.import_module(module_name), function_name))


def test_relative_links_and_anchors_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                assert anchor in extract_anchors(target), (page.name, anchor)
