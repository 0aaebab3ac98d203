import json

import numpy as np
import pytest
import torch

from positioning.features import compute_paper_features
from positioning.training.architectures.paper import PaperNetwork
from tests.support import SHARED_DATA, needs_data


def test_parameter_count_matches_the_paper():
    assert sum(p.numel() for p in PaperNetwork(64, 100).parameters()) == 217_378


@needs_data
@pytest.mark.parametrize(("name", "antennas"), [("ura_64", slice(64)), ("ula_8", slice(28, 36))])
def test_published_weights_reproduce_the_keras_output(name, antennas):
    expected = json.loads((SHARED_DATA / "published_cnn" / "expected_mm.json").read_text())[name]
    csi = np.stack([np.load(SHARED_DATA / "measured" / file)[antennas] for file in expected])
    network = PaperNetwork(*csi.shape[1:]).eval()
    keras_weights = np.load(SHARED_DATA / "published_cnn" / f"{name}_weights.npz")
    network.load_state_dict(
        {
            f"{attribute}.{layer}": torch.tensor(keras_weights[f"layer{layer:02d}_{keras_name}"])
            for layer in range(17)
            for attribute, keras_name in (("kernels", "kernel"), ("biases", "bias"))
        }
    )

    position_mm = network(torch.from_numpy(compute_paper_features(csi.astype(np.complex64))))

    assert np.abs(position_mm[:, 0].detach().numpy() - list(expected.values())).max() < 0.1


def test_dropout_drops_a_quarter_and_keeps_the_mean():
    output = PaperNetwork(8, 100)._apply_dropout(torch.ones(100_000, 8))

    assert (output == 0).float().mean(dim=0).tolist() == pytest.approx([0.25] * 8, abs=0.01)
    assert output.mean().item() == pytest.approx(1, abs=0.01)
