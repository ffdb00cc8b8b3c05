import json
import shutil
import time

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.utils import _http

from shardpipe.partition.weights.sources import find_source
from tests.partition.checkpoints import assert_same_model, load
from tests.tiny_models import tiny_config, tiny_model


def load_config(name, **options):
    return find_source(name, **options).config


httpx = getattr(_http, "httpx2", None) or _http.httpx


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Call it with a function from request to response, which then stands for the Hub. No socket is opened."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    earlier = _http._GLOBAL_CLIENT_FACTORY
    yield lambda answer: huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(answer)))
    huggingface_hub.set_client_factory(earlier)


def no_network(request):
    raise httpx.ConnectError("unreachable", request=request)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (404, "RepoNotFound", "is neither a folder nor a model on the Hub: check the spelling"),
        (403, "GatedRepo", "is gated: accept its terms"),
        (404, "RevisionNotFound", "has no such `revision`"),
    ],
)
def test_each_refusal_has_its_message(hub, status, code, message):
    hub(lambda request: httpx.Response(status, headers={"X-Error-Code": code}))
    with pytest.raises(OSError, match=f"^'some/model' {message}"):
        load_config("some/model")


def test_no_network(hub):
    hub(no_network)
    with pytest.raises(OSError, match="cannot be downloaded: check the network"):
        load_config("some/model")


def test_a_path_that_is_no_model(hub, tmp_path):
    hub(no_network)
    with pytest.raises(OSError, match="neither a folder nor a model"):
        load_config(tmp_path / "absent")
    with pytest.raises(OSError, match=r"has no config\.json"):
        load_config(tmp_path)


def test_token_and_revision_go_with_the_requests(hub):
    requests = []
    hub(lambda request: requests.append(request) or httpx.Response(403, headers={"X-Error-Code": "GatedRepo"}))
    with pytest.raises(OSError, match="is gated"):
        load("some/model", revision="step-7", token="made-up")
    asked = [request for request in requests if "some/model" in request.url.path]
    assert {request.headers["authorization"] for request in asked} == {"Bearer made-up"}
    assert all("step-7" in request.url.path for request in asked)


def test_a_cached_revision_loads_offline(hub, tmp_path, monkeypatch):
    requests = []
    hub(requests.append)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model, repository = tiny_model("llama"), tmp_path / "other-cache" / "models--some--model"
    model.save_pretrained(repository / "snapshots" / ("a" * 40) / "inner")
    (repository / "refs").mkdir()
    (repository / "refs" / "step-7").write_text("a" * 40)
    assert_same_model(load("some/model", revision="step-7", subfolder="inner", cache_dir=repository.parent), model)
    with pytest.raises(OSError, match="offline mode"):
        load("some/model", subfolder="inner", cache_dir=repository.parent)
    assert not requests


@pytest.mark.parametrize("model_type", ["bert", "roberta", "t5", "bart", "vit"])
def test_not_a_causal_lm(tmp_path, model_type):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"is a {model_type} model, not a causal LM"):
        load_config(tmp_path)


def test_a_bert_that_is_a_decoder_is_accepted(tmp_path):
    tiny_config("bert").save_pretrained(tmp_path)
    assert load_config(tmp_path).is_decoder


def test_keywords_change_the_config_and_others_raise(tmp_path):
    tiny_config("gpt2").save_pretrained(tmp_path)
    config = load_config(tmp_path, resid_pdrop=0.3, dtype="float16")
    assert (config.resid_pdrop, config.dtype) == (0.3, torch.float16)
    for keyword in ("revison", "device_map", "ignore_mismatched_sizes", "low_cpu_mem_usage"):
        with pytest.raises(TypeError, match=f"^{keyword}: neither an option"):
            load_config(tmp_path, **{keyword: "x"})
    with pytest.raises(TypeError, match=r"^torch_dtype: .* `dtype`"):
        load_config(tmp_path, torch_dtype="float16")
    for dtype in ("bf16", "int8", torch.int8):
        with pytest.raises(ValueError, match="`dtype` is"):
            load_config(tmp_path, dtype=dtype)


def test_a_models_own_code_is_not_run_unasked(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        load_config(tmp_path)


def test_an_adapter_gives_its_base_models_config(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path / "base")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tmp_path / "base")}))
    assert load_config(tmp_path).model_type == "llama"
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(OSError, match="base' is neither a folder"):
        load_config(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="names no base model"):
        load_config(tmp_path)
