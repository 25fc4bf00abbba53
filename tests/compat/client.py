"""Starts `acfg serve` in a process of its own, and talks to it."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

KEY = "test-key"


class Client:
    def __init__(self, port):
        self.port = port

    @contextmanager
    def open(self, route, body=None, key=KEY):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("POST" if body else "GET", route, body and json.dumps(body), headers)
            with connection.getresponse() as response:
                yield response

    def ask(self, route, body=None, key=KEY, status=200):
        with self.open(route, body, key) as response:
            reply = json.load(response)
            assert response.status == status, reply
            return reply

    def events(self, route, body):
        with self.open(route, body | {"stream": True, "stream_options": {"include_usage": True}}) as response:
            assert response.headers.get_content_type() == "text/event-stream"
            *events, last = re.findall("^data: (.*)$", response.read().decode(), re.MULTILINE)
        assert last == "[DONE]"
        return [json.loads(event) for event in events]


@contextmanager
def serving(folder, *flags):
    """The server runs in `folder`, and writes its log there."""
    log = folder / "log"
    start = [sys.executable, "-c", "from acfg.cli import main; main()", "serve", *flags]
    environment = os.environ | {"ACFG_API_KEY": KEY, "OMP_NUM_THREADS": "1"}
    with log.open("w") as file, subprocess.Popen(start, cwd=folder, env=environment, stderr=file) as process:
        try:
            deadline = time.monotonic() + 120
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)/", log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield Client(int(address[1]))
        finally:
            process.kill()
