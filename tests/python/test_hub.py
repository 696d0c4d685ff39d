"""The hub client against a mock hub on loopback, and against huggingface_hub's view of the cache."""

import hashlib
import http.server
import os
import socket
import ssl
import subprocess
import threading
from urllib.parse import urlsplit

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir, try_to_load_from_cache
from support import refusal, result, run

COMMIT = "c0" * 20
NAME = "orchard/pear"
WEIGHTS = "model.safetensors"


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, headers, body=b"", sent=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        name = path.rsplit("/", 1)[1]
        hub.requests.append((self.command, name, self.headers))
        if hub.error:
            return self.reply(
                403 if hub.error == "GatedRepo" else 404, {"X-Error-Code": hub.error, "X-Repo-Commit": COMMIT}
            )
        if path.startswith("/old/name/"):
            return self.reply(307, {"Location": path.replace("old/name", NAME)})
        if name not in hub.files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        body = hub.files[name]
        etag = hub.etag or (hashlib.sha256 if name == WEIGHTS else hashlib.sha1)(body).hexdigest()
        if name == WEIGHTS and hub.storage:
            linked = {"X-Linked-Etag": f'"{etag}"', "X-Linked-Size": len(body), "Location": f"{hub.storage.url}/{name}"}
            return self.reply(302, linked | {"X-Repo-Commit": COMMIT})
        fault = hub.faults.pop(0) if hub.faults and (self.command, name) == ("GET", WEIGHTS) else None
        if isinstance(fault, int):
            return self.reply(fault, {}, b"error page")
        start = 0 if fault == "ignore range" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        body = body[::-1] if fault == "garble" else body
        headers = {"ETag": f'W/"{etag}"', "X-Repo-Commit": COMMIT}
        return self.reply(206 if start else 200, headers, body[start:], 1000 if fault == "cut" else None)

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture
def serve(trained):
    servers = []

    def start(certificate=None):
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url = f"http{'s' if certificate else ''}://127.0.0.1:{server.server_port}"
        server.files = {path.name: path.read_bytes() for path in trained.iterdir()}
        server.requests, server.faults, server.error, server.storage, server.etag = [], [], None, None, None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def hub(serve, tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    server = serve()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    return server


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def score(text):
    return ["eval", NAME, "--text", text, "--windows", 1]


def downloads(server):
    return [headers for command, name, headers in server.requests if (command, name) == ("GET", WEIGHTS)]


def test_python_reads_what_we_cached_and_pruning_leaves_it_intact(hub, tmp_path, data):
    record = result("prune", NAME, "-o", tmp_path / "out", *data)
    assert record["model"]["commit"] == COMMIT
    cache = scan_cache_dir(tmp_path / "hub")
    assert not cache.warnings and [repo.repo_id for repo in cache.repos] == [NAME]
    with open(try_to_load_from_cache(NAME, WEIGHTS, cache_dir=tmp_path / "hub"), "rb") as cached:
        assert cached.read() == hub.files[WEIGHTS]
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())


def test_we_read_what_python_cached_online_offline_and_cut_off(hub, tmp_path, score, closed_port):
    for name in ("config.json", "tokenizer.json", WEIGHTS):
        hf_hub_download(NAME, name, endpoint=hub.url, cache_dir=tmp_path / "other")
    cache = {"HF_HUB_CACHE": str(tmp_path / "other")}
    result(*score, env=cache)
    assert len(downloads(hub)) == 1
    hub.requests.clear()
    result(*score, env=cache | {"HF_HUB_OFFLINE": "yes"})
    result("eval", f"{NAME}@{COMMIT}", *score[2:], env=cache)
    assert not hub.requests
    cut_off = run(*score, env=cache | {"HF_ENDPOINT": closed_port})
    assert cut_off.returncode == 0 and "using the cached copy" in cut_off.stderr


def test_pruning_from_a_partial_cache_says_what_is_left_out(hub, score, closed_port, tmp_path, data):
    result(*score)
    done = run("prune", f"{NAME}@{COMMIT}", "-o", tmp_path / "out", *data, env={"HF_ENDPOINT": closed_port})
    assert done.returncode == 0 and "tokenizer_config.json of orchard/pear@" in done.stderr


def test_retries_and_resumes_within_and_across_runs(hub, score):
    hub.faults = ["cut", 503, "cut", 403]
    assert "stopped at byte 2000" in refusal(*score, status=1)
    hub.faults = ["ignore range"]
    result(*score)
    assert [headers["Range"] for headers in downloads(hub)] == [
        None,
        "bytes=1000-",
        "bytes=1000-",
        "bytes=2000-",
        "bytes=2000-",
    ]


def test_a_damaged_download_is_not_kept(hub, score):
    hub.faults = ["garble"]
    assert "SHA-256" in refusal(*score, status=1)
    result(*score)


def test_the_token_follows_a_rename_but_not_to_another_host(hub, serve, score, tmp_path):
    hub.storage = serve()
    (tmp_path / "token").write_text("secret\n")
    result("eval", "old/name", *score[2:])
    assert {headers["Authorization"] for _, _, headers in hub.requests} == {"Bearer secret"}
    assert [headers["Authorization"] for headers in downloads(hub.storage)] == [None]


def test_proxy(hub, score, closed_port):
    result(*score, env={"HF_ENDPOINT": closed_port, "HTTP_PROXY": hub.url})
    assert [headers["Host"] for headers in downloads(hub)] == [urlsplit(closed_port).netloc]


def test_ca_bundle(hub, serve, score, tmp_path):
    pem = str(tmp_path / "hub.pem")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    secure = {"HF_ENDPOINT": serve(pem).url}
    assert "certificate" in refusal(*score, env=secure)
    result(*score, env=secure | {"REQUESTS_CA_BUNDLE": pem})


@pytest.mark.parametrize(
    ("error", "words"),
    [("GatedRepo", "is gated"), ("RepoNotFound", "no such model"), ("RevisionNotFound", "no revision")],
)
def test_refusals_by_the_hub(error, words, hub, score):
    hub.error = error
    assert words in refusal(*score)


def test_no_network(hub, score, closed_port):
    assert "cannot reach" in refusal(*score, env={"HF_ENDPOINT": closed_port})
    assert "HF_HUB_OFFLINE" in refusal(*score, env={"HF_HUB_OFFLINE": "1"})


def test_no_weights_are_fetched_for_a_run_that_cannot_work(hub, score):
    assert "beyond the model's context" in refusal(*score, "--window", 999)
    hub.files["pytorch_model.bin"] = hub.files.pop(WEIGHTS)
    assert "only pickled weights" in refusal(*score)
    assert {name for command, name, _ in hub.requests if command == "GET"} == {"config.json", "tokenizer.json"}


def test_an_etag_cannot_name_a_path(hub, score):
    hub.etag = "../../escape"
    assert "without a usable ETag" in refusal(*score)
