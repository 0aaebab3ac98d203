import numpy as np
import pytest

from acquisition.errors import InputError
from acquisition.init import init_testbed
from acquisition.simulation import simulate
from acquisition.testbed import PRESETS, create_preset, find_testbed, load_testbed, save_testbed
from tests.support import SHARED_DATA, create_testbed, needs_data


@needs_data
@pytest.mark.parametrize("name", PRESETS)
def test_presets_have_the_published_antennas(name):
    published = np.load(
        SHARED_DATA / "measured" / f"{name.upper()}_lab_LoS" / "antenna_positions.npy"
    )
    assert np.allclose(create_preset(name).antennas_mm, published, atol=1e-5, rtol=0)


def test_a_file_round_trips_with_a_bom_crlf_and_mixed_case(tmp_path):
    testbed = create_testbed(name="ura", tables=[{"port": 'C:\\"é"', "mirrored": True}])
    save_testbed(testbed, path := tmp_path / "labo à Liège.toml")
    text = path.read_text("utf-8").replace("origin_mm", "Origin_MM").replace('"qi"', '"QI"')
    path.write_text(text.replace("[station", "\n[STATION"), "utf-8-sig", newline="\r\n")

    assert load_testbed(path) == testbed


@pytest.mark.parametrize(
    "text",
    [
        *("C:\\new\\u0041\\", '"\'\'\'"""', "# [x] = 1", "Liège \u6e2c\u2028\U0001f4e1", "a\r\nb"),
        "".join(map(chr, [*range(32), *range(127, 160)])),
    ],
)
def test_strings_with_special_characters_round_trip(tmp_path, text):
    testbed = create_testbed(tables=[{"port": text}]).model_copy(update={"name": text})
    save_testbed(testbed, path := tmp_path / "testbed.toml")

    assert load_testbed(path) == testbed


def test_a_saved_file_has_comments_and_one_line_for_each_antenna(tmp_path):
    save_testbed(create_preset("ura"), path := tmp_path / "testbed.toml", "# Header")
    text = path.read_text("utf-8")

    assert text.startswith('# Header\n\nname = "ura"\n# Set by hardware-sim\nsimulated = true\n')
    assert "antennas_mm = [\n    [-175.0, 0.0, 1280.0],\n    [-105.0," in text
    assert text.count("\n\n[[tables]]\n# COM3") == 4 and "\n\n[station.format]\n" in text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "origin_mm",
            "orgin_mm",
            r"tables\[0\].orgin_mm is not a known key. Did you mean origin_mm",
        ),
        ("user = 1", "user = 0", "tables 0 and 1 have the same user"),
        ("user = 3", "user = 4", "table 3 has user = 4"),
        ("users = 4", "users = 13", "station.users: .* 12"),
        ("users = 4", "users = 4\nUsers = 3", "users twice"),
        ("# Lengths", "Our rig\n# Lengths", "not valid TOML.*line 1.*Start titles"),
        ("users = 4", "", "station.users is missing"),
        ("settle_s = 0.0", "settle_s = nan", "settle_s: .*finite"),
        ("settle_s = 0.0", "settle_s = 0,15", "not valid TOML.*line"),
        ('\nhost = "127.0.0.1"', '\nhost = "0.0.0.0"', "bridge: .*needs public_key"),
    ],
)
def test_an_invalid_file_gives_a_one_line_error(tmp_path, old, new, message):
    save_testbed(create_preset("ura"), path := tmp_path / "testbed.toml")
    path.write_text(path.read_text().replace(old, new))

    with pytest.raises(InputError, match=message) as error:
        load_testbed(path)
    assert "\n" not in str(error.value)


def test_the_default_is_the_local_file_and_never_falls_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert find_testbed() == (create_preset("ura"), None)
    init_testbed("testbed.toml", "dis")
    testbed, file = find_testbed()

    assert (testbed.simulated, file) == (False, tmp_path / "testbed.toml")
    assert testbed.bridge.secret_key_file.stat().st_mode & 0o077 == 0
    with pytest.raises(InputError, match="never overwritten"):
        init_testbed("testbed.toml")
    file.write_text("broken")
    with pytest.raises(InputError):
        find_testbed()


def test_a_table_is_mirrored_and_then_rotated():
    table = create_testbed(
        tables=[{"origin_mm": (100, 200, 0), "rotation_deg": 90, "mirrored": True}]
    ).tables[0]

    assert table.to_room([10, 1]).tolist() == [101, 210]
    assert table.to_table([101, 210]).tolist() == [10, 1]


def test_simulate_takes_a_path_as_a_string(tmp_path):
    save_testbed(create_testbed("ula", tables=[{}]), path := str(tmp_path / "testbed.toml"))

    with simulate(path) as file:
        running = load_testbed(str(file))
    assert (running.name, len(running.tables)) == ("ula", 1)
    with pytest.raises(InputError, match="no testbed file"), simulate(f"{path}.absent"):
        pass
