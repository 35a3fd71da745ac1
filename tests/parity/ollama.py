"""An Ollama server on loopback, with a store of its own."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request

import pytest

needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not on the PATH")


class Ollama:
    def __init__(self, home):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.host = f"127.0.0.1:{probe.getsockname()[1]}"
        self.variables = {
            "OLLAMA_HOST": self.host,
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_NO_CLOUD": "1",
        }

    def post(self, path, **request):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(
            f"http://{self.host}{path}", json.dumps(request).encode() if request else None
        ) as response:
            return json.load(response)

    def create(self, modelfile):
        command = ["ollama", "create", "model", "-f", modelfile]
        result = subprocess.run(command, env=os.environ | self.variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    def chat(self, messages, **request):
        return self.post("/api/chat", model="model", messages=messages, stream=False, **request)


@contextlib.contextmanager
def serving(home):
    ollama = Ollama(home)
    environment = os.environ | ollama.variables | {"HOME": str(home)}
    with (
        (home / "ollama.log").open("w") as log,
        subprocess.Popen(["ollama", "serve"], env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            for _ in range(1200):
                with contextlib.suppress(OSError):
                    ollama.post("/api/version")
                    break
                time.sleep(0.05)
            yield ollama
        finally:
            server.terminate()
