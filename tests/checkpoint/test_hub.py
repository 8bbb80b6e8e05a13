"""The Hub's real client against a small stand-in for the Hub on the loopback interface."""

import hashlib
import json
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

from minillm import MinillmError, load, load_model, load_tokenizer, save
from tests.checkpoint.tuning import assert_same_logits, tuned
from tests.tiny import edit_config

REPO = "owner/model"


def sha(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path).removeprefix("/api/models")
        hub.requests.append(path)
        if hub.failing and hub.failing[0] in path:
            return self.answer(hub.failing[1])
        if not path.startswith(f"/{REPO}/"):
            return self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        action, revision, *name = path.removeprefix(f"/{REPO}/").split("/", 2)
        branch = next((each for each in hub.branches if revision in (each, sha(each.encode()))), None)
        if branch is None:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = sha(branch.encode()), {each.name: each.read_bytes() for each in hub.branches[branch].iterdir()}
        if action == "revision":
            return self.answer(200, json.dumps({"id": REPO, "sha": commit}).encode())
        if action == "tree":
            tree = [{"type": "file", "path": key, "size": len(data), "oid": sha(data)} for key, data in files.items()]
            return self.answer(200, json.dumps(tree).encode())
        if hub.gated:
            return self.answer(403, headers={"X-Error-Code": "GatedRepo"})
        hub.fetched.add(name[0])
        return self.answer(200, files[name[0]], {"X-Repo-Commit": commit, "ETag": sha(files[name[0]])})

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for key, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.branches, server.gated, server.requests, server.fetched = {"main": folder}, False, [], set()
    server.failing = None  # or a part of a path, and the status that such paths get
    download = partial(
        huggingface_hub.snapshot_download, endpoint=f"http://127.0.0.1:{server.server_port}", token=False
    )
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_needed_files_are_fetched_and_only_once(hub, folder, tmp_path):
    hub.branches["main"] = sharded = tmp_path / "sharded"
    save(load_model(folder, device="cpu"), sharded, shard_bytes=150_000)
    needed = {each.name for each in sharded.iterdir()}
    for name in ("consolidated.safetensors", "pytorch_model.bin", "modeling.py", "vocab.json", "README.md"):
        (sharded / name).write_text(name)
    assert load(REPO, device="cpu")[0].source.name == REPO
    assert hub.fetched == needed
    hub.requests.clear()
    load(REPO, device="cpu")
    assert not hub.requests


def test_each_half_fetches_its_own_files(hub):
    load_tokenizer(REPO)
    assert hub.fetched == {"config.json", "tokenizer.json", "tokenizer_config.json"}
    hub.fetched.clear()
    load_model(REPO, device="cpu")
    assert hub.fetched == {"generation_config.json", "model.safetensors"}


def test_an_interrupted_download_is_completed(hub):
    (load(REPO, device="cpu")[0].source.folder / "tokenizer_config.json").unlink()
    assert load(REPO, device="cpu")[1].has_chat_template


def test_revisions(hub, folder, tmp_path):
    hub.branches["half"] = tmp_path / "half"
    save(load_model(folder, "float16", "cpu"), tmp_path / "half")
    wanted = {None: torch.float32, "half": torch.float16, sha(b"half"): torch.float16}
    for _ in ("from the Hub", "from the cache"):
        hub.requests.clear()
        assert {revision: load_model(REPO, device="cpu", revision=revision).dtype for revision in wanted} == wanted
    assert not hub.requests


def test_an_adapter_and_its_base_at_their_own_revisions(hub, folder, tmp_path):
    """One repository serves for both: the adapter is a branch of it."""
    theirs = tuned(folder, revision="base")
    theirs.peft_config["default"].base_model_name_or_path = REPO
    theirs.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    (tmp_path / "lora/training_args.bin").write_text("not ours")
    hub.branches = {"base": folder, "lora": tmp_path / "lora", "half": tmp_path / "half"}
    save(load_model(folder, "float16", "cpu"), tmp_path / "half")

    assert load_tokenizer(REPO, revision="lora").has_chat_template
    assert hub.fetched == {"adapter_config.json", "config.json", "tokenizer.json", "tokenizer_config.json"}
    for _ in ("from the Hub", "from the cache"):
        hub.requests.clear()
        model, _ = load(REPO, device="cpu", revision="lora")
        assert_same_logits(model, theirs)
    assert not hub.requests
    assert not hub.fetched & {"training_args.bin", "README.md"}
    assert model.source.labels == {"revision": "lora", "base": f"{REPO}@base"}
    assert load_model(tmp_path / "lora", device="cpu", base=f"{REPO}@half").dtype == torch.float16


def test_an_adapter_is_refused_before_its_weights_and_its_base(hub, folder, tmp_path):
    hub.branches["main"] = tmp_path / "lora"
    tuned(folder, init_lora_weights="pissa").save_pretrained(tmp_path / "lora")
    with pytest.raises(MinillmError, match="'pissa' changed the base"):
        load(REPO)
    assert hub.fetched == {"adapter_config.json"}


def test_offline(hub, tmp_path, monkeypatch):
    load_model(REPO, device="cpu")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    load_model(REPO, device="cpu")
    for name in (REPO, "owner/other"):  # the first lacks its tokenizer
        with pytest.raises(MinillmError, match="HF_HUB_OFFLINE forbids"):
            load(name)
    shutil.rmtree(tmp_path / "cache/models--owner--model/trees")  # other tools cache files without a listing
    assert load_model(REPO, device="cpu").config.family == "llama"


def test_an_unsupported_model_is_refused_before_its_weights(hub, folder):
    edit_config(folder, model_type="gemma")
    with pytest.raises(MinillmError, match="'gemma' is not supported"):
        load(REPO)
    assert hub.fetched == {"config.json", "generation_config.json"}


@pytest.mark.parametrize(("name", "message"), [("pytorch_model.bin", "only pickled"), ("q4.gguf", "only GGUF")])
def test_other_formats_are_refused_from_the_listing(hub, folder, name, message):
    (folder / "model.safetensors").rename(folder / name)
    with pytest.raises(MinillmError, match=f"^{REPO} holds {message}"):
        load(REPO)
    assert name not in hub.fetched


def test_messages_say_what_to_do(hub):
    with pytest.raises(MinillmError, match="neither a folder nor on the Hub: check the name"):
        load("owner/other")
    with pytest.raises(MinillmError, match="no revision 'v9'"):
        load(REPO, revision="v9")
    hub.gated = True
    with pytest.raises(MinillmError, match=f"gated: accept its terms at .*{REPO}, then run `hf auth login`"):
        load(REPO)


@pytest.mark.parametrize("failing", ["/revision/", "/tree/", "/resolve/"])
@pytest.mark.parametrize(
    ("status", "cause"),
    [(403, "forbidden"), (404, "no such model or revision"), (429, "too many requests"), (503, "out of service")],
)
def test_an_answer_of_the_hub_is_named(hub, failing, status, cause, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits before it asks again.
    hub.failing = failing, status
    with pytest.raises(MinillmError, match=f"answered {status}: .*{cause}"):
        load(REPO)


def test_an_unknown_commit(hub):
    with pytest.raises(MinillmError, match=f"no revision '{sha(b'other')}'"):
        load(REPO, revision=sha(b"other"))


def test_a_hub_that_is_not_listening(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(MinillmError, match=r"cannot be reached \(.*refused"):
        load(REPO)
