import itertools
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drivers.station.captures import CaptureScheduler
from drivers.station.feed import (
    FEED_REQUEST,
    Codec,
    FeedFormat,
    FrameSplitter,
    RawFrame,
    pack_frame,
)
from drivers.station.messages import Request


def test_default_format_decodes_ku_leuven_order():
    # One user, subcarriers 0, 2, 1; two antennas each; imaginary before real.
    payload = struct.pack(">12h", *range(1, 13))

    csi = Codec(FeedFormat(), (1, 2, 3)).decode(payload) * 256

    assert csi.tolist() == [[[2 + 1j, 10 + 9j, 6 + 5j], [4 + 3j, 12 + 11j, 8 + 7j]]]


@pytest.mark.parametrize("axes", list(itertools.permutations(["user", "antenna", "subcarrier"])))
def test_codec_round_trips_every_axis_order_with_real_part_first(axes):
    feed_format = FeedFormat(axes=axes, iq_order="iq", scale=0.5, subcarrier_order="ascending")
    counts = np.random.default_rng(0).integers(-32768, 32767, (2, 3, 5, 2))
    order = [["user", "antenna", "subcarrier"].index(axis) for axis in axes]
    payload = counts.transpose(*order, 3).astype(">i2").tobytes()
    codec = Codec(feed_format, (2, 3, 5))

    assert np.array_equal(codec.decode(payload), counts @ [0.5, 0.5j])
    assert codec.encode(codec.decode(payload)) == payload


@settings(derandomize=True, database=None)
@given(st.binary(max_size=40), st.integers(1, 50))
def test_splitter_skips_leading_garbage_for_any_chunk_size(garbage, chunk_size):
    frames = [RawFrame(number, 7, bytes([number]) * 8) for number in range(3)]
    stream, splitter = garbage + b"".join(map(pack_frame, frames)), FrameSplitter(4)

    parsed_frames = [
        f
        for i in range(0, len(stream), chunk_size)
        for f in splitter.extract_frames(stream[i : i + chunk_size])
    ]

    assert parsed_frames == frames


@settings(derandomize=True, database=None)
@given(st.integers(16, 16 + 64 - 1))
def test_a_truncated_frame_is_dropped_and_not_filled_from_the_next(truncated_length):
    frames = [RawFrame(number, 7, bytes([number]) * 64) for number in range(3)]
    stream = (
        pack_frame(frames[0])[:truncated_length] + pack_frame(frames[1]) + pack_frame(frames[2])
    )

    assert FrameSplitter(32).extract_frames(stream) == frames[1:]


def test_wrong_frame_size_is_reported_and_not_buffered():
    splitter = FrameSplitter(4)

    assert (
        splitter.extract_frames(struct.pack(">4sIIi", b"CSI1", 1, 0, 2**31 - 1) + bytes(100)) == []
    )
    assert "2147483647 values where 4" in splitter.problem


def open_capture(scheduler, client=b"a", **fields):
    request = Request(**{"id": 1, "kind": "capture", "after_s": 0.1} | fields)
    return FEED_REQUEST.unpack(scheduler.open_capture(client, request))[0]


def test_a_capture_counts_delay_and_latency_from_the_first_echo():
    scheduler = CaptureScheduler(frame_period_s=0.01, latency_s=0.03)
    stale_token = open_capture(scheduler)
    token = open_capture(scheduler, id=2, frames=2)
    echoes = [(number, stale_token if number < 500 else token) for number in range(600)]

    deliveries = [
        (n, recipients) for n, echo in echoes if (recipients := scheduler.assign_frame(n, echo))
    ]

    assert deliveries == [(513, [(b"a", 2, False)]), (514, [(b"a", 2, False)])]


def test_later_issued_token_is_accepted_and_an_unissued_token_is_not():
    scheduler = CaptureScheduler(0.01, 0)
    open_capture(scheduler, after_s=0)
    later_token = open_capture(scheduler, b"b", after_s=0)

    assert scheduler.assign_frame(1, 0) == scheduler.assign_frame(2, later_token + 1) == []
    assert scheduler.assign_frame(3, later_token) == [(b"a", 1, False), (b"b", 1, False)]
