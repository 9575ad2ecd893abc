"""`model=hf`, from folders and from a mock of the hub on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from bench.core.errors import InputError
from bench.run.plan import plan_points

QWEN = {"model_type": "qwen3", "hidden_size": 48, "vocab_size": 700}
SHAPES = {
    "qwen": QWEN,
    "gpt2": {"model_type": "gpt2", "n_embd": 48, "vocab_size": 700},
    "narrow_head": {
        "model_type": "opt", "hidden_size": 96, "word_embed_proj_dim": 48, "vocab_size": 700,
    },
    "multimodal": {"model_type": "llava", "text_config": QWEN},
    "own_code": {"model_type": "unheard_of", "auto_map": {"AutoConfig": "a.B"}, "llm_config": QWEN},
}  # fmt: skip


def model_of(folder, *overrides):
    return plan_points(["model=hf", f"model.id={folder}", *overrides], False)[0].point.model


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("kind", SHAPES)
def test_shapes_of_a_folder(tmp_path, kind, encoding):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[kind]), encoding)
    model = model_of(tmp_path)
    assert (model.name, model.hidden_size, model.vocab_size) == (str(tmp_path), 48, 700)
    assert model_of(tmp_path, "model.vocab_size=1k").vocab_size == 1024


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "config.json cannot be read"),
        ("{", "config.json cannot be read"),
        ("[]", "config.json cannot be read"),
        ('{"hidden_size": 8}', "has no vocab_size; add model.vocab_size="),
        ('{"model_type": "llama", "vocab_size": 9}', "has no hidden_size; add model.hidden_size="),
        ('{"model_type": "gpt2", "n_embd": 48}', "has no vocab_size"),
        ('{"model_type": "gemma3"}', "has no hidden_size"),
    ],
)
def test_unusable_folders(tmp_path, content, message):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(InputError, match=message):
        model_of(tmp_path)


def test_a_size_that_the_file_lacks_can_be_given(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    (tmp_path / "config.json").write_text('{"model_type": "llama", "vocab_size": 9}')
    given = ["workload=generation"]
    for key, size in (sizes | {"intermediate_size": 8}).items():
        with pytest.raises(InputError, match=f"has no {key}; add model.{key}="):
            model_of(tmp_path, *given)
        given.append(f"model.{key}={size}")
    assert model_of(tmp_path, *given).attention_shape() == (4, 4, 16)


def test_a_text_section_leaves_out_its_defaults(tmp_path):
    fields = {"model_type": "gemma3", "text_config": {"hidden_size": 48}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert model_of(tmp_path).vocab_size == 262_208


@pytest.mark.parametrize("name", ["Qwen/Qwen3-8B", "./checkpoint", "/models/mine"])
def test_a_hub_name_in_place_of_a_preset_gets_the_right_command(name):
    with pytest.raises(
        InputError, match=f"model={name}: is no preset; .*model=hf model.id={name}$"
    ):
        plan_points([f"model={name}"], False)


def test_a_folder_is_measured_under_its_name(launch, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    run = launch("model=hf", f"model.id={tmp_path}", "seq_len=8", "only=eager", "measure.samples=2")
    assert (run["eager"]["model"], run["eager"]["status"]) == (str(tmp_path), "ok")
    assert run.results()[0]["point"]["model.hidden_size"] == 48


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        name, body = self.path.split("/")[2], json.dumps(QWEN).encode()
        error = {"gated": "GatedRepo", "absent": "RepoNotFound"}.get(name)
        self.send_response({"gated": 403, "absent": 404}.get(name, 200))
        headers = {"X-Repo-Commit": "0" * 40, "ETag": '"1"', "Content-Length": len(body)}
        for key, value in ({"X-Error-Code": error} if error else headers).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET" and not error:
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, address = [], f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_the_hub_is_asked_for_the_config_alone(hub):
    assert model_of("team/model").vocab_size == 700
    assert set(hub.asked) == {"/team/model/resolve/main/config.json"}


@pytest.mark.parametrize(
    ("name", "message"),
    [("gated", "is gated; ask for access"), ("absent", "no such folder or hub")],
)
def test_a_gated_or_missing_model_is_named(hub, name, message):
    with pytest.raises(InputError, match=f"model.id=team/{name}: {message}"):
        model_of(f"team/{name}")


def test_a_changed_config_file_is_another_point(desk):
    (folder := desk.folder / "own_model").mkdir()
    point = ["model=hf", "model.id=own_model", "resume=true"]
    for cap in (30, 50):
        fields = {"hidden_size": 8, "vocab_size": 16, "final_logit_softcapping": cap}
        (folder / "config.json").write_text(json.dumps(fields))
        done = desk.run(*point)
    assert "Running 1 row (plain) again: the file behind model.files has changed." in done.stdout
    assert [row["runs"] for row in desk.rows()] == [1, 1]
