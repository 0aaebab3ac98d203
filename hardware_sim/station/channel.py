"""A geometric multipath model of the OFDM channel at the users' true positions.

    H[user, antenna, f] = power[user] receiver[antenna, f] sum(gain exp(-2 pi j f length / c))

The sum is over the line of sight, the wall reflections (by the image method), the scatterers and
the other users' carriages. Waves are spherical.
"""

import numpy as np

from acquisition.testbed import SPEED_OF_LIGHT_MM_S, Testbed
from acquisition.utils.arrays import ComplexArray, FloatArray
from hardware_sim.station.receivers import Receivers
from hardware_sim.station.room import generate_room

# These three lie within the ranges of KU Leuven's captures, which docs/simulator.md lists.
NOISE_RMS = 0.017
MEAN_MAGNITUDE = 0.42
PHASE_JITTER_RAD = np.radians(0.4)
RECEIVER_GAIN_STD_DB, RECEIVER_DELAY_STD_S = 1.5, 3e-9
CARRIAGE_RADIUS_MM, PERSON_RADIUS_MM = 30.0, 280.0  # A person has a cross-section of 1 m^2.
_MIN_DISTANCE_MM = 100.0  # Keeps 1/distance finite where the far-field formula does not hold.
_ZERO_DELAY_LENGTH_MM = 4000.0  # The path length that the receivers' timing maps to zero delay.


class Channel:
    """One room and one power-up of the base station. Users are in the order of the tables."""

    def __init__(self, testbed: Testbed, seed: int, noise_rms: float = NOISE_RMS) -> None:
        room_rng, self._rng = np.random.default_rng(seed).spawn(2)
        room = generate_room(testbed, room_rng)
        user_count, (_, antenna_count, subcarrier_count) = len(testbed.tables), testbed.frame_shape
        self._wavenumber = np.float32(2 * np.pi * testbed.station.carrier_hz / SPEED_OF_LIGHT_MM_S)
        self._antennas_mm = np.array(testbed.antennas_mm, np.float32)
        self._images_mm = room.images_mm.transpose(2, 0, 1).astype(np.float32, order="C")
        self._scatterers_mm = room.scatterers_mm.astype(np.float32)
        self._excess_mm = np.append(room.excess_lengths_mm, np.zeros(user_count)).astype(np.float32)
        gains = np.column_stack(
            [
                np.tile([*room.image_gains, *room.scatterer_radii_mm], (user_count, 1)),
                CARRIAGE_RADIUS_MM * (1 - np.eye(user_count)),
            ]
        )
        self._path_gains = np.abs(gains).astype(np.float32)[:, None]
        self._path_phases_rad = np.angle(gains).astype(np.float32)[:, None]

        offsets_hz = testbed.subcarrier_hz - testbed.station.carrier_hz
        diagonal_mm = np.linalg.norm(np.ptp(room.images_mm.reshape(-1, 3), axis=0))
        self._basis = _DelayBasis(offsets_hz, float(diagonal_mm + room.excess_lengths_mm.max()))
        gain_db = room_rng.normal(0, RECEIVER_GAIN_STD_DB, (antenna_count, 1)).clip(-5, 5)
        delay_s = room_rng.normal(0, RECEIVER_DELAY_STD_S, (antenna_count, 1))
        self._filters = 10 ** (gain_db / 20) * np.exp(-2j * np.pi * delay_s * offsets_hz)
        self._user_gains = np.ones((user_count, 1, 1))
        self.receivers = Receivers(user_count, antenna_count)
        self.randomise_phases()
        # Each user's gain is set once, to give MEAN_MAGNITUDE at the centre of its area.
        centres_mm = np.array(
            [[*table.get_corners_mm().mean(axis=0), table.origin_mm[2]] for table in testbed.tables]
        )
        magnitudes = np.abs(self.compute_noiseless_csi(centres_mm)).mean(axis=(1, 2), keepdims=True)
        self._user_gains = MEAN_MAGNITUDE / magnitudes
        self.randomise_phases()
        # Summing two random windows of one long noise sequence is much faster than new noise.
        self._noise = self._rng.standard_normal(
            2**21 + 2 * user_count * antenna_count * subcarrier_count, np.float32
        )
        self._noise *= np.float32(noise_rms / 2)

    def randomise_phases(self) -> None:
        receivers = self.receivers
        receivers.phase_rad = 2 * np.pi * self._rng.random(len(receivers.phase_rad))
        receivers.user_phase_rad = 2 * np.pi * self._rng.random(len(receivers.user_phase_rad))
        self._set_response(receivers.phase_rad.copy())

    def set_time(self, time_s: float) -> None:
        """Apply the receivers' drift and failures at the radio time `time_s`."""
        phase_rad = self.receivers.get_phases_rad(time_s)
        if phase_rad.tobytes() != self.phase_rad.tobytes():
            self._set_response(phase_rad)

    def measure_csi(self, users_mm: FloatArray) -> ComplexArray:
        """Return CSI (users, antennas, subcarriers) at (users, 3), with phase jitter and AWGN."""
        jitter_rad = self._rng.normal(0, PHASE_JITTER_RAD, (len(users_mm), 1, 1))
        csi = self.compute_noiseless_csi(users_mm, jitter_rad)
        values = csi.view(np.float32).reshape(-1)
        for start in self._rng.integers(2**21, size=2):
            values += self._noise[start : start + len(values)]
        return csi

    def compute_noiseless_csi(
        self, users_mm: FloatArray, common_phase_rad: FloatArray | float = 0.0
    ) -> ComplexArray:
        lengths_mm, spreading = self._trace_paths(users_mm.astype(np.float32))
        phases_rad = self._path_phases_rad + np.float32(common_phase_rad)
        return self._synthesise_csi(self._path_gains / spreading, phases_rad, lengths_mm)

    def compute_person_echo(self, users_mm: FloatArray, person_mm: FloatArray) -> ComplexArray:
        """Return the CSI of the path through a point scatterer of 1 m^2 at `person_mm` (3,)."""
        incident_mm, scattered_mm = self._trace_scattering(
            users_mm.astype(np.float32), person_mm.astype(np.float32)[None]
        )
        amplitudes = PERSON_RADIUS_MM / (incident_mm * scattered_mm)
        return self._synthesise_csi(amplitudes, 0.0, incident_mm + scattered_mm)

    def _set_response(self, phase_rad: FloatArray) -> None:
        self.phase_rad = phase_rad
        phasors = np.nan_to_num(np.exp(1j * (self.receivers.user_phase_rad[:, None] + phase_rad)))
        self._response = (self._user_gains * self._filters * phasors[..., None]).astype(
            np.complex64
        )

    def _synthesise_csi(
        self, amplitudes: FloatArray, offsets_rad: FloatArray | float, lengths_mm: FloatArray
    ) -> ComplexArray:
        """Sum paths of shape (users, antennas, paths), and apply the receivers' response."""
        phases_rad = offsets_rad - self._wavenumber * lengths_mm
        weights = np.empty((*lengths_mm.shape[:2], 2, lengths_mm.shape[2]), np.float32)
        np.cos(phases_rad, out=weights[:, :, 0])
        np.sin(phases_rad, out=weights[:, :, 1])
        weights *= amplitudes[:, :, None]
        csi = self._basis.sum_paths(weights, lengths_mm)
        csi *= self._response
        return csi

    def _trace_paths(self, users_mm: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return each path's length in mm and its spreading loss, as (users, antennas, paths)."""
        x, y, z = self._images_mm[:, None] - users_mm.T[:, :, None, None]
        specular_mm = np.sqrt(x * x + y * y + z * z).clip(_MIN_DISTANCE_MM)
        incident_mm, scattered_mm = self._trace_scattering(
            users_mm, np.concatenate([self._scatterers_mm, users_mm])
        )
        return (
            np.concatenate([specular_mm, incident_mm + self._excess_mm + scattered_mm], axis=-1),
            np.concatenate([specular_mm, incident_mm * scattered_mm], axis=-1),
        )

    def _trace_scattering(
        self, users_mm: FloatArray, scatterers_mm: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        return (
            _compute_distances_mm(users_mm, scatterers_mm)[:, None],
            _compute_distances_mm(self._antennas_mm, scatterers_mm),
        )


class _DelayBasis:
    """A low-rank basis of exp(-2 pi j f delay) over a narrow band, in which paths sum quickly."""

    def __init__(self, offsets_hz: FloatArray, max_length_mm: float) -> None:
        cycles_per_mm = offsets_hz / SPEED_OF_LIGHT_MM_S
        # One step in length rotates the band edge by at most 0.004 rad.
        self._step_mm = max(1 / (1600 * max(cycles_per_mm.max(), 1e-7)), max_length_mm / 20000)
        lengths_mm = (np.arange(max_length_mm // self._step_mm + 2) + 0.5) * self._step_mm
        angles_rad = 2 * np.pi * np.outer(lengths_mm - _ZERO_DELAY_LENGTH_MM, cycles_per_mm)
        coefficients, bases = [], []
        for part, factor in ((np.cos(angles_rad), 1), (np.sin(angles_rad), -1j)):
            eigenvalues, eigenvectors = np.linalg.eigh(part.T @ part)
            basis = eigenvectors[:, eigenvalues > 1e-7 * part.size]
            coefficients.append(part @ basis)
            bases.append(factor * basis.T)
        self._coefficients = np.hstack(coefficients).astype(np.float32)  # (lengths, dimensions)
        basis = np.vstack(bases)
        # Rows for the real and then the imaginary weights; columns are interleaved as complex64.
        self._vectors = np.vstack([basis, 1j * basis]).astype(np.complex64).view(np.float32)

    def sum_paths(self, weights: FloatArray, lengths_mm: FloatArray) -> ComplexArray:
        """Map (users, antennas, real and imaginary, paths) to (users, antennas, subcarriers)."""
        indices = (lengths_mm / np.float32(self._step_mm)).astype(np.intp)
        sums = weights @ self._coefficients.take(indices, axis=0, mode="clip")
        csi = sums.reshape(-1, len(self._vectors)) @ self._vectors
        return csi.view(np.complex64).reshape(*sums.shape[:2], -1)


def _compute_distances_mm(from_mm: FloatArray, to_mm: FloatArray) -> FloatArray:
    spans_mm = from_mm[:, None] - to_mm
    return np.asarray(np.sqrt(np.einsum("abi,abi->ab", spans_mm, spans_mm)).clip(_MIN_DISTANCE_MM))
