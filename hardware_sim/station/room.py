"""A seeded room around a testbed: image antennas for its walls, and point scatterers."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from acquisition.testbed import Testbed
from acquisition.utils.arrays import FloatArray

SCATTERER_COUNT = 14
MAX_EXCESS_LENGTH_MM = 22_000


@dataclass(frozen=True)
class Room:
    """By the image method, a wall reflection is a direct path to the antenna's mirror image."""

    images_mm: FloatArray  # (antennas, images, 3); the first is the antenna itself.
    image_gains: NDArray[np.complex128]  # (images)
    scatterers_mm: FloatArray  # (scatterers, 3)
    scatterer_radii_mm: NDArray[np.complex128]  # (scatterers): sqrt(RCS / 4 pi), with a phase
    excess_lengths_mm: FloatArray  # (scatterers): added path length, for multiple scattering


def generate_room(testbed: Testbed, rng: np.random.Generator) -> Room:
    antennas_mm = np.array(testbed.antennas_mm)
    corners_mm = np.concatenate([table.get_corners_mm() for table in testbed.tables])
    heights_mm = [*antennas_mm[:, 2], *(table.origin_mm[2] for table in testbed.tables)]
    centre_mm = (corners_mm.min(axis=0) + corners_mm.max(axis=0)) / 2
    occupied_mm = np.concatenate(
        [antennas_mm[:, :2], corners_mm, [centre_mm - 2600, centre_mm + 2600]]
    )
    low_mm = np.append(
        occupied_mm.min(axis=0) - rng.uniform(500, 1200, 2), min(0, min(heights_mm) - 200)
    )
    high_mm = np.append(occupied_mm.max(axis=0) + rng.uniform(500, 1200, 2), max(heights_mm) + 1500)

    walls = [(axis, side[axis]) for axis in range(3) for side in (low_mm, high_mm)]
    magnitudes = np.array([0.75, 0.75, 0.75, 0.75, 0.3, 0.4]) * rng.uniform(0.9, 1.1, 6)
    wall_gains = -magnitudes * np.exp(1j * rng.normal(0, 0.4, 6))
    # Second-order reflections use only the four walls. For opposite walls, the order matters.
    wall_pairs = [
        (a, b) for a, b in itertools.permutations(range(4), 2) if a < b or a // 2 == b // 2
    ]
    reflections = [(), *((wall,) for wall in range(6)), *wall_pairs]
    images_mm = np.repeat(antennas_mm[:, None], len(reflections), axis=1)
    for index, wall_indices in enumerate(reflections):
        for axis, wall_mm in (walls[wall] for wall in wall_indices):
            images_mm[:, index, axis] = 2 * wall_mm - images_mm[:, index, axis]

    # The scatterers model furniture, so they are within 200 mm of the walls.
    scatterers_mm = rng.uniform(low_mm, high_mm, (SCATTERER_COUNT, 3))
    for scatterer_mm, wall in zip(scatterers_mm, itertools.cycle(range(4)), strict=False):
        axis, wall_mm = walls[wall]
        scatterer_mm[axis] = wall_mm + (-1) ** wall * rng.uniform(0, 200)
    radii_mm = rng.uniform(250, 550, SCATTERER_COUNT) * np.exp(
        2j * np.pi * rng.random(SCATTERER_COUNT)
    )
    image_gains = np.array([wall_gains[list(wall_indices)].prod() for wall_indices in reflections])
    excess_lengths_mm = rng.permutation(
        np.linspace(0, 1, SCATTERER_COUNT) ** 2 * MAX_EXCESS_LENGTH_MM
    )
    return Room(images_mm, image_gains, scatterers_mm, radii_mm, excess_lengths_mm)
