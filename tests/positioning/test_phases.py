"""Receiver phases and dead receivers, from training to serving."""

import csv
import itertools
import json
import shutil
import time
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from acquisition.dataset import Dataset
from acquisition.dataset.exchange import export_dataset, import_dataset
from acquisition.errors import InputError
from acquisition.plan import plan_scan
from acquisition.scan import scan
from acquisition.simulation import simulate
from acquisition.testbed import create_preset
from drivers.station.messages import Frame
from positioning.evaluation import evaluate
from positioning.locator import Locator
from positioning.model_format import Subset
from positioning.predictions import predict
from positioning.recalibration import recalibrate
from positioning.serving.tracker import track_users
from positioning.study.experiments import open_scenarios
from positioning.training.antenna_health import select_healthy
from positioning.training.phase_alignment import LabelledView, align_datasets
from positioning.training.train import train
from tests.serving import run_server, wait_until
from tests.support import (
    create_testbed,
    draw_phases,
    simulate_random_samples,
    store_dataset,
    store_scan,
)

TESTBED = create_testbed(
    tables=[{}, {}], antennas_mm=create_preset("ura").antennas_mm[::2], station={"subcarriers": 30}
)
SIDE_MM, DEAD_ANTENNAS = 150, [3, 4, 5, 20, 21, 22]
FIRST_STATE, SECOND_STATE, THIRD_STATE, FOURTH_STATE = (
    draw_phases(seed, TESTBED) for seed in range(4)
)
JUMPED_STATE = SECOND_STATE * np.exp(1j * np.radians(150) * np.isin(np.arange(32), [10, 11]))
LATEST_STATE = JUMPED_STATE * np.exp(0.3j * np.random.default_rng(0).standard_normal(32))


def simulate_samples(stop_count, seed, state=None, user=None, **options):
    """Return raw CSI in a (users, antennas) phase state, and its labels."""
    csi, position_mm = simulate_random_samples(TESTBED, stop_count, SIDE_MM, seed=seed, **options)
    if state is not None:
        csi = (csi * np.tile(state, (stop_count, 1))[..., None]).astype(np.complex64)
    rows = slice(user, None, 1 if user is None else 2)
    return csi[rows], position_mm[rows]


def write_scan(path, stop_count, seed, states, *, user=None, room=0, labelled=True, **options):
    """Store a scan whose rows are divided equally among the epochs of `states`."""
    csi, position_mm = simulate_samples(stop_count, seed, user=user, room=room)
    options.setdefault("epoch", np.arange(len(csi)) * len(states) // len(csi))
    labels_mm = position_mm if labelled else np.full_like(position_mm, np.nan)
    return store_scan(path, TESTBED, csi, labels_mm, states, room=room, **options)


def assert_located(locations, position_mm):
    errors_mm = np.hypot(*(locations.position_mm - position_mm[:, :2]).T)
    assert locations.recognised.mean() >= 0.95
    assert np.quantile(errors_mm, 0.9) < 0.5
    assert (errors_mm < np.maximum(3 * locations.radius_mm, 1)).all()


def assert_predicted(model, dataset):
    out = dataset.path.with_name(f"{model.directory.name}-{dataset.path.stem}.csv")
    assert_located(predict(model.directory, dataset.path, out), dataset.position_mm)


@pytest.fixture(scope="module")
def restarted_scan(tmp_path_factory):
    """A scan with a restart and a jump, and then a drift in a last epoch without rows."""
    path = tmp_path_factory.mktemp("restarted") / "scan.h5"
    return write_scan(
        path,
        150,
        0,
        [FIRST_STATE, SECOND_STATE, JUMPED_STATE, LATEST_STATE],
        epoch=np.arange(300) // 100,
    )


@pytest.fixture(scope="module")
def model(restarted_scan):
    return train(restarted_scan.path, restarted_scan.path.with_name("model"), epochs=2)


def test_new_model_recognises_the_latest_state_in_one_fit(model, monkeypatch):
    csi, position_mm = simulate_samples(25, 1, LATEST_STATE)
    batch_sizes, estimate_positions = [], Locator.estimate_positions
    monkeypatch.setattr(
        Locator,
        "estimate_positions",
        lambda self, batch: batch_sizes.append(len(batch)) or estimate_positions(self, batch),
    )

    assert_located(model.locate(csi), position_mm)
    assert batch_sizes == [50]


def test_raw_and_calibrated_csi_of_the_training_scan_are_located(model, restarted_scan):
    assert_located(model.locate(restarted_scan.csi), restarted_scan.position_mm)
    assert_located(
        model.locate(restarted_scan.channels(np.arange(300))), restarted_scan.position_mm
    )
    assert_predicted(model, restarted_scan)
    means_mm = evaluate(model.directory, restarted_scan.path).summary()["methods"]
    assert means_mm["refined"]["mean_mm"] < 0.5
    assert means_mm["nearest_neighbour"]["mean_mm"] < 15


def test_earlier_states_do_not_make_unknown_phases_recognised(model):
    csi, _ = simulate_samples(100, 1)
    phases = np.exp(2j * np.pi * np.random.default_rng(1).random((200, 32, 1)))

    assert not model.locate(csi * phases).recognised.any()


@pytest.mark.parametrize(
    ("states", "reference"),
    [
        ([LATEST_STATE], False),
        ([LATEST_STATE, THIRD_STATE], False),
        ([THIRD_STATE, LATEST_STATE], False),
        ([FIRST_STATE], False),
        ([THIRD_STATE, FOURTH_STATE], True),
    ],
)
def test_dataset_is_aligned_to_the_model(model, tmp_path, states, reference):
    assert_predicted(model, write_scan(tmp_path / "a.h5", 20, 1, states, reference=reference))


def test_reference_csi_of_another_room_aligns_nothing(model, tmp_path):
    dataset = write_scan(tmp_path / "a.h5", 20, 1, [THIRD_STATE], room=1)

    assert evaluate(model.directory, dataset.path).summary()["flagged"] == 1


def test_export_is_located_and_keeps_its_split(model, restarted_scan, tmp_path):
    export_dataset(restarted_scan.path, tmp_path / "exported")
    copy = import_dataset(tmp_path / "exported", tmp_path / "copy.h5")

    assert_predicted(model, copy)
    assert len(evaluate(model.directory, copy.path).rows) == model.metadata.sample_counts["test"]


def test_recalibration_on_several_epochs_corrects_once(model, tmp_path):
    options = {"epoch": np.arange(20) // 10, "reference": False}
    calibration_data = write_scan(
        tmp_path / "few.h5", 10, 1, [THIRD_STATE, THIRD_STATE.conj(), FOURTH_STATE], **options
    )

    restored = recalibrate(model.directory, calibration_data.path, tmp_path / "restored").model

    assert_predicted(restored, calibration_data)
    assert_located(
        restored.locate(calibration_data.channels(np.arange(20))), calibration_data.position_mm
    )
    csi, position_mm = simulate_samples(20, 2, FOURTH_STATE)
    assert_located(restored.locate(csi, latest_state_only=True), position_mm)


def track_frames(model, frames):
    queue = iter(frames)
    subscription = SimpleNamespace(
        dropped_count=0,
        receive_frame=lambda _: (
            None if (csi := next(queue, None)) is None else Frame(0, csi, time.time())
        ),
    )
    return track_users(model, TESTBED, subscription)


def pad_frame(csi):
    return np.resize(csi, TESTBED.frame_shape)


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_tracker_drops_a_frame_that_is_not_finite(model, value):
    first, non_finite, last = (
        pad_frame(simulate_samples(1, n, s)[0])
        for n, s in enumerate([LATEST_STATE] * 2 + [FIRST_STATE])
    )
    non_finite[1, 7, :2] = value

    updates = track_frames(model, [first, non_finite, last])
    located = list(itertools.islice((update for update in updates if update.users), 2))

    assert [(update.frames, update.dropped) for update in located] == [(1, 0), (2, 1)]
    assert all(user.recognised for update in located for user in update.users)


def test_model_of_a_restarted_scan_works_on_the_running_rig(tmp_path):
    testbed = TESTBED.model_copy(update={"tables": TESTBED.tables[:1]})
    truth_file = tmp_path / "truth.csv"
    with simulate(testbed, "--fault=restart@150", "--truth", truth_file) as file:
        first = scan(plan_scan(file, grid_mm=10, area_mm=130), tmp_path / "first.h5")
        model = train(first.path, tmp_path / "model", epochs=2)
        later = scan(plan_scan(file, random=20, area_mm=130), tmp_path / "later.h5")
        with run_server(model.directory, "--testbed", file) as server:
            update = wait_until(lambda: (current := server.get_update())["users"] and current)

    assert first.epoch.any()
    assert_located(model.locate(later.csi, latest_state_only=True), later.position_mm)
    assert_predicted(model, later)
    truth = np.loadtxt(truth_file.read_text().split("\n")[1:-1], delimiter=",", usecols=range(4))
    [user], true_mm = update["users"], truth[truth[:, 0] == update["frame"]][-1, 2:]
    assert user["recognised"]
    assert np.hypot(*(true_mm - [user["x_mm"], user["y_mm"]])) < 3


# Several datasets


def compute_phase_errors_deg(datasets, first_states, latest_state):
    """Return each dataset's largest receiver phase error after alignment."""
    views = LabelledView.from_selection(datasets, select_healthy(datasets))
    errors = align_datasets(views, False)[:, 0] * np.array(first_states)[:, 0] / latest_state[0]
    return np.degrees(np.abs(np.angle(errors * errors.sum(axis=1, keepdims=True).conj()))).max(
        axis=1
    )


@pytest.mark.parametrize(
    ("seed", "stop_count", "reference"),
    [(1, 10, True), (0, 100, False), (1, 10, False), (1, 200, False)],
    ids=["reference CSI", "repeated labels", "few neighbours", "many neighbours"],
)
def test_datasets_of_one_area_are_aligned_to_the_latest(tmp_path, seed, stop_count, reference):
    older = write_scan(tmp_path / "a.h5", 100, 0, [FIRST_STATE, SECOND_STATE], time_s=1)
    newer = write_scan(
        tmp_path / "b.h5",
        stop_count,
        seed,
        [THIRD_STATE, FOURTH_STATE],
        time_s=2,
        reference=reference,
    )

    assert (
        compute_phase_errors_deg([newer, older], [THIRD_STATE, FIRST_STATE], FOURTH_STATE).max()
        < 1.5
    )


@pytest.mark.parametrize("states", [[SECOND_STATE], [SECOND_STATE, THIRD_STATE]])
def test_separate_areas_of_consecutive_scans_are_accepted(tmp_path, states):
    older = write_scan(tmp_path / "a.h5", 50, 0, [FIRST_STATE, SECOND_STATE], user=0)
    newer = write_scan(tmp_path / "b.h5", 50, 1, states, user=1)

    assert (
        compute_phase_errors_deg([older, newer], [FIRST_STATE, SECOND_STATE], states[-1]).max()
        < 0.01
    )


def test_separate_areas_of_two_power_ups_need_a_scan_of_both(tmp_path):
    paths = [
        write_scan(tmp_path / "a.h5", 100, 0, [FIRST_STATE], user=0, time_s=1).path,
        write_scan(tmp_path / "b.h5", 100, 1, [SECOND_STATE], user=1, time_s=2).path,
    ]
    with pytest.raises(InputError, match=r"share no position.*--random"):
        train(paths, tmp_path / "model")
    linking_scan = write_scan(tmp_path / "c.h5", 5, 2, [THIRD_STATE], time_s=3)
    recording = write_scan(tmp_path / "d.h5", 20, 3, [FIRST_STATE], labelled=False, reference=False)

    model = train([linking_scan.path, *paths, recording.path], tmp_path / "model", epochs=2)

    csi, position_mm = simulate_samples(50, 4, THIRD_STATE)
    assert_located(model.locate(csi, latest_state_only=True), position_mm)


def test_other_phases_in_another_room_are_refused(restarted_scan, tmp_path):
    other = write_scan(tmp_path / "b.h5", 20, 1, [THIRD_STATE], room=1)

    with pytest.raises(InputError, match="The room changed too"):
        train([restarted_scan.path, other.path], tmp_path / "model")


def test_papers_cnn_trains_on_each_users_latest_common_phase(restarted_scan):
    views = LabelledView.from_selection([restarted_scan], select_healthy([restarted_scan]))

    assert np.allclose(align_datasets(views, True)[0] * FIRST_STATE, LATEST_STATE, atol=1e-5)


def test_papers_cnn_is_refused_two_power_ups(restarted_scan, tmp_path):
    other = write_scan(tmp_path / "b.h5", 20, 1, [THIRD_STATE])

    with pytest.raises(InputError, match="common phase"):
        train([restarted_scan.path, other.path], tmp_path / "model", model="paper")


def test_recording_of_another_power_up_is_refused(restarted_scan, tmp_path):
    recording = write_scan(tmp_path / "b.h5", 30, 1, [THIRD_STATE], labelled=False, reference=False)

    with pytest.raises(InputError, match=r"b\.h5 does not fit the radio map"):
        train([restarted_scan.path, recording.path], tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_study_accepts_only_test_datasets_that_can_be_aligned(restarted_scan, tmp_path):
    for index, (state, reference) in enumerate(
        [(LATEST_STATE, False), (FIRST_STATE, False), (THIRD_STATE, True)]
    ):
        test = write_scan(tmp_path / f"{index}.h5", 10, 1, [state], reference=reference)
        assert open_scenarios([restarted_scan.path], [test.path])[0].test.path == test.path
    unknown = write_scan(tmp_path / "unknown.h5", 10, 1, [THIRD_STATE], reference=False)

    with pytest.raises(InputError, match="other phases"):
        open_scenarios([restarted_scan.path], [unknown.path])


# Dead receivers and damaged rows

DEAD_STATE = LATEST_STATE * ~np.isin(np.arange(32), DEAD_ANTENNAS)


def remove_marks(dataset):
    """Return the dataset as a release without antenna health would have stored it."""
    with h5py.File(dataset.path, "r+") as file:
        del file["calibration"]
    return Dataset(dataset.path)


def zero_one_antenna(path, rows):
    with h5py.File(path, "r+") as file:
        file["csi"][rows, 2] = 0


def test_training_excludes_dead_receivers_and_damaged_rows(tmp_path):
    dataset = write_scan(tmp_path / "a.h5", 150, 0, [LATEST_STATE, DEAD_STATE])
    zero_one_antenna(dataset.path, slice(10, 20))
    following = write_scan(tmp_path / "b.h5", 30, 1, [DEAD_STATE])

    model = train(dataset.path, tmp_path / "model", epochs=2)

    assert_located(model.locate(following.csi), following.position_mm)
    assert_predicted(model, following)
    assert "had no signal: 3, 4, 5, 20, 21, 22" in model.format_summary()
    assert "10 with a wrong checksum" in model.format_summary()
    assert (
        json.loads((model.directory / "model.json").read_text())["unusable_antennas"]
        == DEAD_ANTENNAS
    )
    assert not np.isin(model.split.row, range(10, 20)).any()


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize(
    ("failed_rows", "excluded_antennas"),
    [
        (range(0), []),
        (range(500, 1000), DEAD_ANTENNAS),
        (range(985, 1000), DEAD_ANTENNAS),
        (range(500, 512), []),
    ],
    ids=["healthy", "from halfway", "at the end", "briefly"],
)
def test_no_selected_value_is_from_a_dead_receiver(
    tmp_path, marked, failed_rows, excluded_antennas
):
    failed = np.isin(np.arange(1000), failed_rows)
    states = [LATEST_STATE, DEAD_STATE, *[LATEST_STATE] * (not failed[-1])]
    dataset = write_scan(tmp_path / "a.h5", 500, 0, states, epoch=failed.astype(int))

    selection = select_healthy([dataset if marked else remove_marks(dataset)])

    excluded_rows = set(range(1000)) - set(selection.healthy_rows[0])
    assert np.flatnonzero(~selection.usable_antennas).tolist() == excluded_antennas
    assert excluded_rows >= set(() if excluded_antennas else failed_rows)
    assert len(excluded_rows) <= (0 if excluded_antennas else 1.5 * len(failed_rows))


def test_large_timing_offset_is_not_classified_as_noise(tmp_path):
    csi, position_mm = simulate_samples(20, 0)
    csi[:, :8] *= np.exp(2j * np.arange(30))

    assert select_healthy(
        [store_dataset(tmp_path / "a.h5", TESTBED, csi, position_mm)]
    ).usable_antennas.all()


def test_rows_with_marked_antennas_are_not_recognised(model, tmp_path):
    one_dead_state = LATEST_STATE * (np.arange(32) != 7)
    dataset = write_scan(tmp_path / "a.h5", 30, 1, [LATEST_STATE, one_dead_state, DEAD_STATE])

    recognised = predict(model.directory, dataset.path, tmp_path / "a.csv").recognised

    assert recognised.tolist() == (dataset.epoch == 0).tolist()
    with pytest.raises(InputError, match=r"antennas \[3, 4, 5, 20, 21, 22\] are unusable"):
        recalibrate(model.directory, dataset.path, tmp_path / "restored")


def test_no_command_uses_a_row_that_fails_its_checksum(model, restarted_scan, tmp_path):
    dataset = write_scan(tmp_path / "a.h5", 20, 1, [LATEST_STATE, THIRD_STATE])
    predict(model.directory, dataset.path, tmp_path / "before.csv")
    zero_one_antenna(dataset.path, slice(15, 25))
    zero_one_antenna(copy := shutil.copy(restarted_scan.path, tmp_path), slice(95, 105))
    intact = [*range(15), *range(25, 40)]

    predict(model.directory, dataset.path, tmp_path / "after.csv")

    rows = csv.DictReader((tmp_path / "after.csv").read_text().splitlines())
    assert [int(row["sample"]) for row in rows] == intact
    for source in (model.directory, tmp_path / "before.csv"):
        assert evaluate(source, dataset.path).rows.tolist() == intact
    assert len(recalibrate(model.directory, dataset.path, tmp_path / "new").after_mm) == 30
    assert set(model.split.find_subsets(Dataset(copy), np.arange(95, 105))) == {Subset.UNUSED}
