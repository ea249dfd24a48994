"""A `kvcompact serve` process on a free loopback port, for the benchmarks and the tests."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import httpx
from prometheus_client.parser import text_string_to_metric_families


class ServerProcess:
    def __init__(self, data_directory: Path, *arguments: object) -> None:
        data_directory.parent.mkdir(parents=True, exist_ok=True)
        log_descriptor, log_name = tempfile.mkstemp(".log", dir=data_directory.parent)
        self._log_path = Path(log_name)
        command = [sys.executable, "-m", "kvcompact", "serve", "--port", "0", *map(str, arguments)]
        environment = os.environ | {"KVCOMPACT_HOME": str(data_directory), "KVCOMPACT_STORE": ""}
        self.process = subprocess.Popen(command, env=environment, stdout=log_descriptor, stderr=log_descriptor)
        os.close(log_descriptor)
        while not (match := re.search(r"Serving .* at http://127\.0\.0\.1:(\d+)/v1\n", self.output)):
            if self.process.poll() is not None:
                raise RuntimeError(f"the server did not start:\n{self.output}")
            time.sleep(0.05)
        self.port = int(match[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=3600, trust_env=False)

    @property
    def output(self) -> str:
        return self._log_path.read_text(encoding="utf-8")

    def get_metrics(self) -> dict[str, float]:
        """Return the Prometheus metrics, summed over labels and keyed by name without the `kvcompact_` prefix."""
        values: dict[str, float] = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text):
            for sample in family.samples:
                name = sample.name.removeprefix("kvcompact_")
                values[name] = values.get(name, 0) + sample.value
        return values

    def wait_for_metrics(self, condition: Callable[[dict[str, float]], object], timeout: float = 60) -> None:
        deadline = time.monotonic() + timeout
        while not condition(metrics := self.get_metrics()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"condition is false after timeout={timeout} s; the last metrics were {metrics}")
            time.sleep(0.01)

    def stop(self) -> int:
        """Send SIGTERM and return the exit status."""
        self.process.terminate()
        return self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self.http.close()
