"""A running `positioning serve`, and a browser, for tests and benchmarks."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
import pytest
import zmq
from playwright.sync_api import sync_playwright

from tests.support import build_command, find_free_port

needs_browser = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if result := condition():
                return result
        time.sleep(0.05)
    raise TimeoutError


@dataclass
class Server:
    process: subprocess.Popen
    http: httpx.Client
    zmq_port: int

    def get_update(self):
        return self.http.get("/positions").json()

    @contextmanager
    def subscribe_updates(self):
        with zmq.Context() as context, context.socket(zmq.SUB) as updates:
            updates.rcvtimeo = 20_000
            updates.subscribe(b"")
            updates.connect(f"tcp://127.0.0.1:{self.zmq_port}")
            yield (json.loads(message) for message in iter(updates.recv, None))


@contextmanager
def run_server(model, *options, token=None):
    port, zmq_port = find_free_port(), find_free_port()
    arguments = "serve", model, f"--port={port}", f"--zmq-port={zmq_port}", *options
    environment = os.environ | ({"POSITIONING_TOKEN": token} if token else {})
    with (
        subprocess.Popen(build_command("positioning", *arguments), env=environment) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
    ):
        try:
            wait_until(lambda: process.poll() is not None or http.get("/"))
            yield Server(process, http, zmq_port)
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(20)


@contextmanager
def open_browser(url):
    """Yield a page, and assert that it raised no error and sent no request to another origin."""
    errors = []
    origin = "/".join(url.split("/")[:3])

    def filter_request(route):
        if route.request.url.startswith(origin):
            route.continue_()
        else:
            errors.append(route.request.url)
            route.abort()

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = chromium.new_page(viewport={"width": 1200, "height": 800})
        page.on("pageerror", errors.append)
        page.route("**/*", filter_request)
        page.goto(url)
        yield page
        page.unroute_all(behavior="ignoreErrors")
        chromium.close()
    assert not errors
