"""What a CSI source can prove, which decides the safeguards that apply to it."""

from dataclasses import dataclass

from acquisition.testbed.model import Testbed


@dataclass(frozen=True)
class SourceCapabilities:
    """The defaults are those of a base station. A replay of stored CSI has none of them.

    `fresh_frames`: each frame is a new measurement, so repeated or changing frames are faults.
    `follows_tables`: the CSI is measured wherever the tables stand, so it can verify their motion.
    `frame_clock`: frame numbers give the time of measurement, as a fly scan needs.
    `full_scale`: the magnitude at which the real and imaginary parts saturate.
    `stable_phase`: each user's common phase holds between captures. The preflight measures it.
    """

    full_scale: float
    fresh_frames: bool = True
    follows_tables: bool = True
    frame_clock: bool = True
    stable_phase: bool = False

    @classmethod
    def from_testbed(cls, testbed: Testbed) -> "SourceCapabilities":
        is_live = testbed.replay is None
        return cls(32767 * testbed.station.format.scale, is_live, is_live, is_live)
