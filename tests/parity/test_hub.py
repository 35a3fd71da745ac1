"""Downloading by name, and its faults, against a mock of the hub on loopback."""

import hashlib
import json
import os
import shutil
import ssl
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from program import PROGRAM, ROOT, run

NAME, COMMIT, TOKEN = "org/model", "c0" * 20, "hf_made_up_for_this_test"
WEIGHTS = "model.safetensors"
# Fetches a model's files with huggingface_hub. Like transformers, it does without the optional one.
FETCH = f"""import contextlib, huggingface_hub
for file in ["config.json", "tokenizer.json", "tokenizer_config.json", "{WEIGHTS}"]:
    huggingface_hub.hf_hub_download("{NAME}", file)
with contextlib.suppress(Exception):
    huggingface_hub.hf_hub_download("{NAME}", "chat_template.jinja")"""
CLIENTS = {"flashtape": (PROGRAM,), "huggingface_hub": (sys.executable, "-c", FETCH)}


class Handler(BaseHTTPRequestHandler):
    """The hub answers for small files itself, and sends clients to a second server for the weights."""

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
        return True

    def do_HEAD(self):
        hub, name = self.server.hub, self.path.split("/")[-1]
        hub.requests.append((self.server is hub.front, self.command, name, dict(self.headers)))
        if hub.special(self, name):
            return None
        if self.server is hub.storage:
            return self.send_weights(hub, hub.files[name])
        if hub.refusal and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(*hub.refusal)
        if name not in hub.files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.commit})
        data, headers = hub.files[name], {"X-Repo-Commit": hub.commit}
        if not name.endswith(".safetensors"):
            digest = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
            return self.answer(200, headers | {"ETag": f'W/"{digest}"'}, data)
        headers |= {"X-Linked-Etag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Linked-Size": len(data)}
        return self.answer(302, headers | {"Location": f"http://127.0.0.1:{hub.storage.server_port}/{name}"})

    do_GET = do_HEAD  # noqa: N815

    def send_weights(self, hub, data):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * hub.takes_ranges
        headers = {"Content-Length": len(data) - start, "ETag": '"of the storage"'}
        self.answer(206 if start else 200, headers, hub.spoil(data[start:], start))

    def log_message(self, *_):
        pass


class Hub:
    def __init__(self, files, home):
        self.files, self.home, self.commit = dict(files), home, COMMIT
        self.requests, self.refusal, self.takes_ranges = [], None, True
        self.spoil = lambda data, start: data
        self.special = lambda request, name: False  # may answer a request, and then returns True
        self.front, self.storage = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
        for server in (self.front, self.storage):
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    def close(self):
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()

    def start(self, *arguments, program=(PROGRAM,), **variables):
        environment = {
            key: value for key, value in os.environ.items() if not key.startswith(("HF_", "SSL_", "XDG_"))
        }
        environment |= {
            "HOME": str(self.home),
            "HF_HOME": str(self.home),
            "HF_ENDPOINT": f"http://127.0.0.1:{self.front.server_port}/",
        }
        command = [*program, *map(str, arguments or ["sample", "--model", NAME, "--tokens", 3])]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
        return subprocess.Popen(
            command, env=environment | {"no_proxy": "*"} | variables, cwd=self.home, **pipes
        )

    def errors(self, *arguments, expecting=1, **variables):
        process = self.start(*arguments, **variables)
        errors = process.communicate()[1]
        assert process.returncode == expecting, errors
        return errors

    def works(self, *arguments, **variables):
        return self.errors(*arguments, expecting=0, **variables)

    def gets_of_weights(self):
        return [headers for front, method, _, headers in self.requests if not front and method == "GET"]

    def cached(self, path):
        return self.home / "hub" / "models--org--model" / path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    run("export", "--model", ROOT / "tests/release/files/llama", "--out", folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(files, tmp_path):
    hub = Hub(files, tmp_path)
    yield hub
    hub.close()


def test_a_model_is_downloaded_once_into_the_usual_cache(hub):
    hub.works()
    assert hub.cached("refs/main").read_text() == COMMIT
    assert {path.name: path.read_bytes() for path in hub.cached(f"snapshots/{COMMIT}").iterdir()} == hub.files
    hub.requests.clear()
    hub.works("train", "--init", NAME, "--data", ROOT / "README.md", "--steps", 1, "--out", "run")
    assert "cache" not in hub.works(HF_HUB_OFFLINE="1") and hub.requests == []
    assert json.loads((hub.home / "run" / "resolved-config.json").read_text())["init"] == NAME


def test_a_plan_downloads_no_weights(hub):
    hub.works("plan", "--init", NAME, "--lora", 2, "--budget", "4MiB")
    assert hub.cached(f"snapshots/{COMMIT}/config.json").exists()
    assert not any("safetensors" in path for _, _, path, _ in hub.requests)
    hub.works()
    assert any("safetensors" in path for _, _, path, _ in hub.requests)


def test_a_path_is_never_asked_of_the_hub(hub):
    (hub.home / "org").mkdir()
    for path in (NAME, "./other/model", "model", "a/b/c"):
        assert f"there is no model in {path}" in hub.errors("sample", "--model", path)
    assert hub.requests == []


def test_the_token_opens_a_gated_model_and_goes_to_the_hub_alone(hub):
    hub.refusal = (401, {"X-Error-Code": "GatedRepo"})
    assert "it is gated. Accept its terms at" in hub.errors()
    hub.requests.clear()
    hub.works(HF_TOKEN=TOKEN)
    assert {(front, "Authorization" in headers) for front, _, _, headers in hub.requests} == {
        (True, True),
        (False, False),
    }


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((401, {"X-Error-Code": "RepoNotFound"}), "has no model of that name"),
        ((404,), "has no model of that name"),
        ((503, {"Retry-After": 3600}), "answers with the error 503"),
        ((200, {}, b"<html>Log in to this network</html>"), "it is not a hub's"),
    ],
)
def test_a_refusal_is_explained_and_leaves_nothing(hub, refusal, message):
    hub.refusal = refusal
    assert message in hub.errors()
    assert list(hub.home.iterdir()) == []


def test_offline_or_unreachable_it_says_so_or_uses_the_cache(hub):
    assert "lacks it, and HF_HUB_OFFLINE is set" in hub.errors(HF_HUB_OFFLINE="1")
    assert hub.requests == []
    hub.works()
    hub.cached(f".no_exist/{COMMIT}/generation_config.json").unlink()
    hub.close()
    assert "without any generation_config.json that the hub may have" in hub.works()
    assert "cannot be reached" in hub.errors("sample", "--model", "org/other")


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_download_that_broke_off_goes_on_where_it_stopped(hub, takes_ranges):
    hub.spoil = lambda data, start: data[: 1000 - start]
    assert "broke off at byte 1000" in hub.errors()
    assert not hub.cached(f"snapshots/{COMMIT}/{WEIGHTS}").exists()
    hub.requests.clear()
    hub.spoil, hub.takes_ranges = (lambda data, start: data), takes_ranges
    hub.works()
    assert [headers["Range"] for headers in hub.gets_of_weights()] == ["bytes=1000-"]
    assert hub.cached(f"snapshots/{COMMIT}/{WEIGHTS}").read_bytes() == hub.files[WEIGHTS]


def test_a_connection_that_keeps_breaking_is_taken_up_again(hub):
    hub.spoil = lambda data, start: data[: len(hub.files[WEIGHTS]) // 5 + 1]
    hub.works()
    assert len(hub.gets_of_weights()) == 5


def test_a_damaged_file_is_thrown_away(hub):
    hub.spoil = lambda data, start: data[:-1] + bytes([data[-1] ^ 1])
    assert f"{WEIGHTS} arrived damaged" in hub.errors()
    hub.spoil = lambda data, start: data
    hub.works()


def test_processes_that_start_together_download_once(hub):
    processes = [hub.start() for _ in range(3)]
    assert [(process.communicate()[1], process.returncode)[1] for process in processes] == [0, 0, 0]
    assert len(hub.gets_of_weights()) == 1


def test_a_model_that_cannot_be_used_is_refused_before_its_weights_come(hub):
    hub.files["config.json"] = b'{"model_type": "bert"}'
    assert 'model_type is "bert"' in hub.errors()
    assert hub.gets_of_weights() == []


def test_shards_are_downloaded_by_their_index(hub):
    weights = hub.files.pop(WEIGHTS)
    assert "no weights in safetensors" in hub.errors()
    hub.cached("refs/main").unlink()
    hub.commit, hub.files["part.safetensors"] = "c1" * 20, weights
    hub.files[f"{WEIGHTS}.index.json"] = b'{"weight_map": {"a": "part.safetensors"}}'
    hub.works()


def test_names_from_the_server_stay_inside_the_cache(hub):
    hub.commit = "../../../outside"
    assert "lacks a commit" in hub.errors()
    del hub.files[WEIGHTS]
    hub.commit, hub.files[f"{WEIGHTS}.index.json"] = COMMIT, b'{"weight_map": {"a": "../outside"}}'
    assert "is not in the same folder" in hub.errors()
    assert list(hub.home.rglob("outside")) == []


@pytest.fixture(params=CLIENTS)
def client(request):
    """The tests that take this hold for huggingface_hub too."""
    return CLIENTS[request.param]


@pytest.mark.parametrize(
    ("variables", "token"),
    [
        ({}, "saved"),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, None),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "yes", "HF_TOKEN": "given"}, None),
        ({"HF_TOKEN_PATH": "~/other"}, "other"),
        ({"HF_TOKEN_PATH": "absent"}, None),
        ({"HUGGING_FACE_HUB_TOKEN": "given"}, "given"),
        ({"HF_PROFILE": "work", "HF_TOKEN": "given"}, "profile"),
    ],
)
def test_the_environment_says_which_token_is_sent(hub, client, variables, token):
    (hub.home / "token").write_text("saved\n")
    (hub.home / "other").write_text("other")
    (hub.home / "stored_tokens").write_text("[home]\nhf_token = saved\n\n[oauth-work]\nhf_token = profile\n")
    hub.works(program=client, **variables)
    sent = {
        {key.lower(): value for key, value in headers.items()}.get("authorization")
        for front, _, name, headers in hub.requests
        if front and "." in name
    }
    assert sent == {token and f"Bearer {token}"}


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({"HF_HOME": "~/hf"}, "hf/hub"),
        ({"HF_HOME": "$HOME/${PLACE}", "PLACE": "there"}, "there/hub"),
        ({"HUGGINGFACE_HUB_CACHE": "~/older"}, "older"),
        ({"HUGGINGFACE_HUB_CACHE": "~/older", "HF_HUB_CACHE": "~/newer"}, "newer"),
    ],
)
def test_the_environment_says_where_the_cache_is(hub, client, variables, cache):
    hub.works(program=client, **variables)
    assert list(hub.home.rglob("refs")) == [hub.home / cache / "models--org--model" / "refs"]


def test_transformers_offline_asks_nothing(hub, client):
    hub.errors(program=client, TRANSFORMERS_OFFLINE="1")
    assert hub.requests == []


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_ssl_cert_file_names_the_certificates_to_trust(hub, client):
    key, certificate = hub.home / "key.pem", hub.home / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    accept = hub.front.socket.accept

    def accept_securely():
        connection, address = accept()
        return context.wrap_socket(connection, server_side=True), address

    hub.front.get_request = accept_securely
    endpoint = f"https://127.0.0.1:{hub.front.server_port}"
    assert "certificate" in hub.errors(HF_ENDPOINT=endpoint)
    hub.works(program=client, HF_ENDPOINT=endpoint, SSL_CERT_FILE=str(certificate))


def test_a_name_that_looks_like_a_path_stays_here(hub):
    (hub.home.parent / "mine" / "secret").mkdir(parents=True, exist_ok=True)
    for path in (
        "runs/secret-name",
        "my_Runs/secret",
        "mine/secret",
        "secret/best",
        "secret/checkpoint-500",
        "secret/model.safetensors",
    ):
        assert f"there is no model in {path}" in hub.errors("sample", "--model", path, HF_TOKEN=TOKEN)
        assert "there is no model in" in hub.errors(
            "train", "--init", path, "--data", ROOT / "README.md", "--out", "run"
        )
    assert hub.requests == []


def test_a_password_in_the_endpoint_is_sent_and_never_shown(hub, client):
    endpoint = f"http://someone:hidden@127.0.0.1:{hub.front.server_port}"
    for hub.refusal in [(401, {"X-Error-Code": "GatedRepo"}), (403,), (404,), (418,)]:
        assert "hidden" not in hub.errors(HF_ENDPOINT=endpoint)
    hub.refusal, hub.requests = None, []
    hub.works(program=client, HF_ENDPOINT=endpoint, HF_TOKEN=TOKEN)
    asked = [headers for front, _, name, headers in hub.requests if front and name == "config.json"]
    assert {headers["Authorization"] for headers in asked} == {"Basic c29tZW9uZTpoaWRkZW4="}
    hub.close()
    assert "hidden" not in hub.errors("sample", "--model", "org/other", HF_ENDPOINT=endpoint)


def test_only_the_hubs_own_word_that_a_file_is_missing_is_remembered(hub, client):
    name = "chat_template.jinja"
    hub.files[name] = b"{{ messages }}"
    hub.special = lambda request, asked: asked == name and request.answer(404)
    hub.works(program=client)
    assert not hub.cached(f".no_exist/{COMMIT}/{name}").exists()
    hub.special = lambda request, asked: False
    hub.works(program=client)
    assert hub.cached(f"snapshots/{COMMIT}/{name}").exists()


def test_a_gated_model_that_is_in_the_cache_needs_no_token(hub, client):
    hub.refusal = (401, {"X-Error-Code": "GatedRepo"})
    hub.works(program=CLIENTS["huggingface_hub"], HF_TOKEN=TOKEN)
    hub.works(program=client)


@pytest.mark.skipif(os.geteuid() == 0 and not shutil.which("setpriv"), reason="root can write anywhere")
def test_a_cache_that_cannot_be_written_to_is_read(hub, client):
    hub.works(program=CLIENTS["huggingface_hub"])
    hub.files["generation_config.json"] = b"{}"
    subprocess.run(["chmod", "-R", "a-w", hub.home / "hub"], check=True)
    as_anyone = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    hub.works(program=(*as_anyone, *client))
    assert not hub.cached(f"snapshots/{COMMIT}/generation_config.json").exists()


@pytest.mark.parametrize(
    ("method", "headers"), [("HEAD", {"Retry-After": 2}), ("GET", {"RateLimit": '"resolvers";r=0;t=2'})]
)
def test_a_rate_limit_is_waited_out(hub, client, method, headers):
    times = []

    def limit(request, name):
        if (request.command, name) == (method, "config.json"):
            times.append(time.monotonic())
            return times[-1] < times[0] + 2 and request.answer(429, headers)
        return False

    hub.special = limit
    hub.works(program=client)
    assert len(times) <= 3 and times[-1] >= times[0] + 2


def test_a_mirror_that_signs_only_get_serves_the_weights(hub, client):
    hub.special = (
        lambda request, name: request.server is hub.storage
        and request.command == "HEAD"
        and request.answer(403)
    )
    hub.works(program=client)
    assert hub.cached(f"snapshots/{COMMIT}/{WEIGHTS}").read_bytes() == hub.files[WEIGHTS]


def test_an_adapter_is_downloaded_by_name_and_finds_its_base(hub):
    hub.works("export", "--model", NAME, "--out", "base")
    hub.works(
        "train", "--init", "./base", "--data", ROOT / "README.md", "--lora", 2, "--steps", 3, "--out", "run"
    )
    hub.works("export", "--model", "run", "--format", "peft", "--out", "peft")
    adapter = {path.name: path.read_bytes() for path in (hub.home / "peft").iterdir()}
    adapter["adapter_config.json"] = adapter["adapter_config.json"].replace(b"./base", NAME.encode())
    hub.files = adapter  # The base is in the cache by now.
    texts = [
        hub.start("sample", "--model", model, "--temperature", 0, "--json", **variables).communicate()[0]
        for model, variables in [("run", {}), ("org/adapter", {}), ("org/adapter", {"HF_HUB_OFFLINE": "1"})]
    ]
    assert "ids" in texts[0] and texts == texts[:1] * 3
