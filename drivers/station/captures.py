"""Assigns frames to captures, and proves that they are fresh without clocks or sockets.

The bridge writes a token to the feed after a request arrives. A frame that echoes the token was
stamped after that, so it was measured at most `latency_s` before the request. Counting frame
numbers from that echo, past `latency_s` and the request's `after_s`, gives a frame that is recent
enough, however long TCP or LabVIEW has queued it.
"""

import math
import secrets
from dataclasses import dataclass

from drivers.station.feed import FEED_REQUEST
from drivers.station.messages import Request

_MAX_TOKEN = 2**32 - 1  # Tokens start at 1, since LabVIEW stamps 0 until it has read one.
MAX_CLIENTS = 64  # Bounds the memory: one more capture cancels the oldest.


@dataclass
class _Capture:
    request: Request
    remaining_count: int
    token: int = 0
    next_due_number: int | None = None


class CaptureScheduler:
    """Tracks the open captures, at most one for each client."""

    def __init__(self, frame_period_s: float, latency_s: float) -> None:
        self._frame_period_s, self._latency_s = frame_period_s, latency_s
        self._open_captures: dict[bytes, _Capture] = {}
        # LabVIEW may still be echoing the token of an earlier bridge.
        self._token = 1 + secrets.randbelow(_MAX_TOKEN)

    def open_capture(self, client: bytes, request: Request) -> bytes:
        """Replace the client's capture, and return the bytes to write to the feed."""
        self.cancel_capture(client)
        if len(self._open_captures) >= MAX_CLIENTS:
            self.cancel_capture(next(iter(self._open_captures)))
        self._open_captures[client] = _Capture(request, request.frames)
        return self._issue_token(self._open_captures[client])

    def cancel_capture(self, client: bytes) -> None:
        self._open_captures.pop(client, None)

    def reissue_tokens(self) -> bytes:
        """Restart all captures, after a reconnection or a decrease of the frame number."""
        return b"".join(self._issue_token(capture) for capture in self._open_captures.values())

    def assign_frame(self, number: int, token: int) -> list[tuple[bytes, int, bool]]:
        """Advance the captures by one frame, and return its (client, request id, early) tuples."""
        recipients = []
        for client, capture in list(self._open_captures.items()):
            if capture.next_due_number is None and self._is_issued_since(capture.token, token):
                capture.next_due_number = number + self._count_delay_frames(capture.request)
            if capture.next_due_number is not None and number >= capture.next_due_number:
                recipients.append((client, capture.request.id, False))
                capture.next_due_number = number + 1
                capture.remaining_count -= 1
                if not capture.remaining_count:
                    del self._open_captures[client]
            elif capture.request.since is not None:
                recipients.append((client, capture.request.id, True))
        return recipients

    def _issue_token(self, capture: _Capture) -> bytes:
        self._token = self._token % _MAX_TOKEN + 1
        capture.token, capture.next_due_number = self._token, None
        delay_us = round(self._count_delay_frames(capture.request) * self._frame_period_s * 1e6)
        frame_count = capture.remaining_count if capture.request.since is None else 0
        return FEED_REQUEST.pack(self._token, delay_us, frame_count)

    def _count_delay_frames(self, request: Request) -> int:
        return math.ceil(round((request.after_s + self._latency_s) / self._frame_period_s, 6))

    def _is_issued_since(self, issued_token: int, echoed_token: int) -> bool:
        """LabVIEW echoes only its latest token, and any later token also proves freshness."""
        return (
            echoed_token != 0
            and (echoed_token - issued_token) % _MAX_TOKEN
            <= (self._token - issued_token) % _MAX_TOKEN
        )
