"""The time of each command and its function, against an I/O baseline, on unusual array shapes."""

import os
import shutil
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from acquisition.dataset import Dataset, DatasetSpec, SampleBatch, iterate_chunks, open_writer
from acquisition.dataset.exchange import export_dataset, import_dataset
from acquisition.dataset.summary import summarise
from acquisition.dataset.verify import verify
from acquisition.pages.report import report
from acquisition.plan import plan_scan
from acquisition.record import record
from acquisition.scan import resume, scan
from acquisition.simulation import simulate
from acquisition.testbed import save_testbed
from benchmarks.targets import check_at_least, check_at_most, measure_command, print_figure
from positioning.evaluation import evaluate
from positioning.predictions import predict
from positioning.recalibration import recalibrate
from tests.support import TWELVE_TABLES, build_command, create_testbed

WIDE_TESTBED = create_testbed(
    tables=TWELVE_TABLES,
    station={"users": 12},
    antennas_mm=[(70 * (n % 32), 0, 1000 + 70 * (n // 32)) for n in range(128)],
)
NARROW_TESTBED = create_testbed(
    tables=[{}],
    station={"users": 1, "subcarriers": 24},
    antennas_mm=create_testbed("ula").antennas_mm[:8],
)


def measure_duration_s(function, *arguments, **options) -> float:
    started_s = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started_s


def drop_page_cache(*paths: Path) -> None:
    """Evict files from the page cache, so that they are read from disk."""
    os.sync()
    for path in paths:
        for file in (entry.path for entry in os.scandir(path)) if path.is_dir() else [path]:
            descriptor = os.open(file, os.O_RDONLY)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(descriptor)


def store_synthetic_dataset(path: Path, testbed, sample_count: int) -> Dataset:
    """Store grids of plane waves plus noise. The simulator would take an hour for these sizes."""
    rng, users = np.random.default_rng(0), np.arange(sample_count) % len(testbed.tables)
    side_count = int((sample_count / len(testbed.tables)) ** 0.5) + 1
    cells = np.column_stack(np.divmod(np.arange(sample_count) // len(testbed.tables), side_count))
    position_mm = np.array([table.origin_mm for table in testbed.tables])[users]
    position_mm[:, :2] += 25 + cells * min(5, 1250 / side_count)
    shape = testbed.frame_shape[1:]
    waves = np.exp(2j * np.pi * rng.random(12)).view(float).reshape(-1, 2) * 2 * np.pi / 115
    signatures = np.exp(2j * np.pi * rng.random((12, shape[0], 1))) * np.exp(
        1j * rng.normal(size=(12, 1, 1)) * np.linspace(-1, 1, shape[1])
    )
    signatures = signatures.reshape(12, -1).astype(np.complex64) / 8
    noise = rng.normal(0, 0.012, 2 * (1 << 20)).astype(np.float32).view(np.complex64)
    antennas_mm = np.array(testbed.antennas_mm)
    spec = DatasetSpec(antennas_mm, testbed.subcarrier_hz, True, {}, {"user": users})
    with open_writer(path, spec) as writer:
        for rows in iterate_chunks(np.arange(sample_count), spec.shape):
            csi = np.exp(1j * position_mm[rows, :2] @ waves.T).astype(np.complex64) @ signatures
            csi += noise[rng.integers(1 << 19) :][: csi.size].reshape(csi.shape)
            writer.add_samples(
                SampleBatch(rows, csi.reshape(-1, *shape), position_mm[rows], audited=True)
            )
    return Dataset(path)


def read_sequentially(path: Path) -> None:
    buffer = bytearray(1 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def concatenate_files(directory: Path, out: Path) -> None:
    with out.open("wb") as joined:
        for name in sorted(os.listdir(directory)):  # noqa: PTH208
            with open(f"{directory}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                joined.write(file.read())
        joined.flush()
        os.fsync(joined.fileno())


def time_command(name: str, function_s: float, *arguments: object) -> tuple[float, str]:
    """Return the command's duration in s, and a row title with it and `function_s`."""
    command_s, peak_gb = measure_command(build_command(*arguments))
    return (
        command_s,
        f"{name}: {function_s:.2f} s; as a command {command_s:.2f} s, {peak_gb:.2f} GB",
    )


def benchmark_file_commands(directory: Path, testbed, sample_count: int) -> None:
    data, out = (
        store_synthetic_dataset(directory / "a.h5", testbed, sample_count),
        directory / "out",
    )
    path, npy = data.path, directory / "npy"
    print_figure(
        "Samples x antennas x subcarriers", f"{data.csi.shape}, {data.csi.nbytes / 1e9:.2f} GB"
    )
    check_at_most(
        "`info`, s",
        min(measure_command(build_command("acquire", "info", path))[0] for _ in range(3)),
        0.4,
    )
    print_figure("`summarise`, s", measure_duration_s(lambda: summarise(Dataset(path))))
    command_s, title = time_command(
        "`report`", measure_duration_s(report, path), "acquire", "report", path
    )
    check_at_most(title, command_s, 30)

    def compare_with_baseline(
        name: str, function, arguments, baseline_name: str, baseline, inputs
    ) -> None:
        def time_job(job):
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()
            drop_page_cache(*inputs)
            started_s = time.perf_counter()
            result = job()
            os.sync()
            return time.perf_counter() - started_s, result

        # The best of three runs, except where deleting the small files takes minutes.
        repeats = range(1 if name == "export" and sample_count > 1e5 else 3)
        baseline_s, function_s = np.min(
            [(time_job(baseline)[0], time_job(function)[0]) for _ in repeats], axis=0
        )
        command_s, result = time_job(lambda: measure_command(build_command("acquire", *arguments)))
        title = f"`{name}` ({function_s:.2f} s; as a command {command_s:.2f} s, {result[1]:.2f} GB)"
        check_at_most(
            f"{title} / {baseline_name} ({baseline_s:.2f} s)", function_s / baseline_s, 1.5
        )

    del data  # Mapped pages stay in the cache.
    compare_with_baseline(
        "verify",
        partial(verify, path),
        ["verify", path],
        "a read",
        partial(read_sequentially, path),
        [path],
    )
    if sample_count > 1e6:  # Millions of files take longer to delete than the rest takes to run.
        dump = directory / "dump.bin"
        dump.write_bytes(np.random.default_rng(0).bytes(4 * Dataset(path).csi.size))
        save_testbed(testbed, file := directory / "testbed.toml")
        compare_with_baseline(
            "import",
            partial(import_dataset, dump, out / "b.h5", testbed=file),
            ["import", dump, "--out", out / "b.h5", "--testbed", file],
            "a copy of as many bytes",
            partial(shutil.copyfile, path, out / "copy"),
            [dump, path],
        )
        return
    export_dataset(path, npy)
    compare_with_baseline(
        "export",
        partial(export_dataset, path, out / "npy"),
        ["export", path, "--out", out / "npy"],
        "`cp -r`",
        partial(measure_command, ["cp", "-r", "--reflink=never", npy, out / "npy"]),
        [],
    )
    compare_with_baseline(
        "import",
        partial(import_dataset, npy, out / "b.h5"),
        ["import", npy, "--out", out / "b.h5"],
        "joining the files",
        partial(concatenate_files, npy / "samples", out / "joined"),
        [],
    )
    read_sequentially(path)
    data, order = Dataset(path), np.random.default_rng(0).permutation(sample_count)[:10_240]
    batches = np.array_split(order, -(-len(order) // 256))
    names = [[f"{npy}/samples/channel_measurement_{n:06d}.npy" for n in rows] for rows in batches]
    readers = (
        lambda: [len(data.channels(rows)) for rows in batches],
        lambda: [len(np.stack([np.load(name) for name in batch])) for batch in names],
    )
    dataset_s, npy_s = np.min([list(map(measure_duration_s, readers)) for _ in range(3)], axis=0)
    title = f"Shuffled reading ({len(order) / dataset_s:,.0f} samples/s) / one .npy each"
    check_at_least(title, npy_s / dataset_s, 3)


def benchmark_model_commands(directory: Path, testbed, sample_count: int) -> None:
    path, model = (
        store_synthetic_dataset(directory / "a.h5", testbed, sample_count).path,
        directory / "model",
    )
    train_s, peak_gb = measure_command(
        build_command("positioning", "train", path, "--out", model, "--epochs=2")
    )
    print_figure(
        f"`train` on {sample_count:,} samples, 2 epochs", f"{train_s:.0f} s, {peak_gb:.2f} GB"
    )
    for name, function in (
        ("evaluate", evaluate),
        ("predict", predict),
        ("recalibrate", recalibrate),
    ):
        out = [directory / name] * (name != "evaluate")
        arguments = name, model, path, "--out", directory / f"{name}-again"
        print_figure(
            time_command(
                f"`{name}`",
                measure_duration_s(function, model, path, *out),
                "positioning",
                *arguments,
            )[1],
            "",
        )


def benchmark_rig_commands(directory: Path) -> None:
    for name in ("acquire", "positioning", "hardware-sim"):
        check_at_most(
            f"`{name} --help`, s",
            min(measure_command(build_command(name, "--help"))[0] for _ in range(3)),
            0.4,
        )
    minimal_command = [sys.executable, "-c", "import h5py, typer; typer.run(lambda n=0: None)"]
    print_figure(
        "A bare command that imports h5py, s",
        min(measure_command(minimal_command)[0] for _ in range(3)),
    )
    print_figure(
        "`plan_scan` of 252,004 samples, s", measure_duration_s(lambda: plan_scan("ura", fly=True))
    )
    print_figure(
        "`plan_scan` of ten times that, s",
        measure_duration_s(lambda: plan_scan("ura", grid_mm=1.58, fly=True)),
    )
    for name, testbed in (
        ("128 antennas, 12 users", WIDE_TESTBED),
        ("8 antennas, one user", NARROW_TESTBED),
    ):
        rig_directory = directory / name
        with simulate(testbed) as file:
            for fly in (False, True):
                plan, out = plan_scan(file, area_mm=100, fly=fly), rig_directory / f"{fly}.h5"
                title = f"{name}: `scan{' --fly' * fly}` of 441 points, wall s (tables' s)"
                wall_s = measure_duration_s(scan, plan, out)
                print_figure(
                    title, f"{wall_s:.1f} ({np.ptp(Dataset(out).column('frame')) / 100:.0f})"
                )
            print_figure(f"{name}: `resume` of a whole scan, s", measure_duration_s(resume, out))
            print_figure(
                f"{name}: `record` of 2 s, s",
                measure_duration_s(record, 2, rig_directory / "w.h5", testbed=file),
            )


PARTS = {
    "rigs": benchmark_rig_commands,
    "small-files": partial(benchmark_file_commands, testbed=create_testbed(), sample_count=1000),
    "wide-files": partial(benchmark_file_commands, testbed=WIDE_TESTBED, sample_count=10_000),
    "narrow-files": partial(benchmark_file_commands, testbed=NARROW_TESTBED, sample_count=250_000),
    "wide-model": partial(benchmark_model_commands, testbed=WIDE_TESTBED, sample_count=12_000),
    "narrow-model": partial(benchmark_model_commands, testbed=NARROW_TESTBED, sample_count=250_000),
}
LONG_PARTS = {
    "tenfold-files": partial(
        benchmark_file_commands, testbed=NARROW_TESTBED, sample_count=2_500_000
    ),
    "tenfold-model": partial(
        benchmark_model_commands, testbed=NARROW_TESTBED, sample_count=2_500_000
    ),
}
