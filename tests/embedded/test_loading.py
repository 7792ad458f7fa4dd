"""Finding, refusing, unloading and reloading models."""

import hashlib
import http.server
import json
import threading
import weakref

import pytest
from safetensors.numpy import load_file, save_file

from data_plane.contract.failure import Failure, StartupError
from data_plane.embedded.vocabulary import Vocabulary
from tests.harness.model import tiny_model
from tests.harness.processes import free_port
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, REASON_INVALID_REQUEST


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ({"rope_scaling": {"type": "dynamic"}}, "dynamic"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"head_dim": 24}, "size 24"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"num_hidden_layers": 3}, "layers.2.input_layernorm.weight is missing"),
        ({"intermediate_size": 32}, "has the shape"),
    ],
)
async def test_a_model_that_cannot_run_is_refused_by_name(embedded, tmp_path, changes, named):
    with pytest.raises(StartupError, match=named):
        await embedded(model=str(tiny_model(tmp_path / "other", **changes)))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
async def test_a_damaged_or_missing_file_gets_one_line(embedded, tmp_path, name):
    path = tmp_path / "tiny" / name
    for damage in (lambda: path.write_text("{"), path.unlink):
        damage()
        with pytest.raises(StartupError, match=r"^[^\n]*tiny[^\n]*$"):
            await embedded()


async def test_the_context_fits_the_model_and_the_memory(embedded, tmp_path):
    long = str(tiny_model(tmp_path / "long", max_position_embeddings=4096))
    assert (await embedded(model=long, kv_memory_mb=1)).described.models[0].context_limit == 2048
    with pytest.raises(StartupError, match="raise --kv-memory-mb"):
        await embedded(model=long, kv_memory_mb=1, max_model_len=3000)
    with pytest.raises(StartupError, match="lower --max-model-len"):
        await embedded(max_model_len=3000)


async def test_weights_can_lie_in_shards(embedded, tiny, tmp_path):
    folder = tiny_model(tmp_path / "shards")
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    for name, tensor in tensors.items():
        save_file({name: tensor}, folder / name)
    index = {"weight_map": {name: name for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    sharded = await embedded(model=str(folder))
    assert (await sharded.ask("hi")).deltas == (await tiny.ask("hi")).deltas
    assert sharded.described.models[0].weights_identity == tiny.described.models[0].weights_identity


def test_sentencepiece_tokens_have_their_bytes(tmp_path):
    names = ["\u2581", "a", "\u2581a", *(f"<0x{byte:02X}>" for byte in range(256))]
    spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "always"}
    vocab = {name: token for token, name in enumerate(names)}
    model = {"type": "BPE", "vocab": vocab, "merges": ["\u2581 a"], "byte_fallback": True}
    tokenizer = {"version": "1.0", "pre_tokenizer": spaces, "decoder": spaces, "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert Vocabulary(tmp_path, len(names)).encode_answer(" aé") == [2, 3 + 0xC3, 3 + 0xA9]


async def test_weights_are_really_unloaded_and_reloaded(embedded, tiny, tmp_path):
    before = await tiny.ask("hello", hashes=[1])
    identity = tiny.described.models[0].weights_identity
    model = weakref.ref(tiny.engine._model.llama)
    tiny_model(tmp_path / "tiny", seed=1, max_position_embeddings=512)
    assert (await tiny.ask("hello")).deltas == before.deltas
    await tiny.engine.clear_weights()
    assert model() is None and not tiny.cached
    await tiny.engine.update_weights("")
    after = await tiny.ask("hello")
    assert after.deltas == (await (await embedded()).ask("hello")).deltas != before.deltas
    assert tiny.described.models[0].context_limit == 512
    assert tiny.described.models[0].weights_identity != identity
    await tiny.engine.update_weights(str(tiny_model(tmp_path / "first")))
    assert (await tiny.ask("hello")).deltas == before.deltas


async def test_a_failed_update_says_whether_the_old_weights_remain(tiny, tmp_path):
    with pytest.raises(Failure) as untouched:
        await tiny.engine.update_weights(str(tmp_path / "nowhere"))
    assert untouched.value.reason == REASON_INVALID_REQUEST
    before = await tiny.ask("hello")
    with pytest.raises(Failure) as out:
        await tiny.engine.update_weights(str(tiny_model(tmp_path / "bad", num_hidden_layers=3)))
    assert out.value.reason == REASON_ENGINE_FAILED
    await tiny.engine.update_weights("")
    assert (await tiny.ask("hello")).deltas == before.deltas


async def test_the_check_needs_no_chat_template_and_finds_broken_weights(tiny, tmp_path):
    folder = tiny_model(tmp_path / "base")
    (folder / "tokenizer_config.json").unlink()
    await tiny.engine.update_weights(str(folder))
    await tiny.engine.check()
    with pytest.raises(Failure, match="no chat template"):
        await tiny.ask(messages=[{"role": "user", "content": "hi"}])
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * float("nan")
    save_file(tensors, folder / "model.safetensors")
    await tiny.engine.update_weights("")
    with pytest.raises(Failure, match="not finite"):
        await tiny.engine.check()


@pytest.fixture
def hub(tmp_path):
    """A hub on loopback with the one model `test/tiny`."""
    folder = tiny_model(tmp_path / "hub")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path, known = folder / self.path.rpartition("/")[2], "/test/tiny/resolve/" in self.path
            body = path.read_bytes() if known and path.exists() else b""
            self.send_response(200 if body else 404)
            if not body:
                self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def engine_process(processes, model, endpoint):
    env = {"HF_ENDPOINT": endpoint, "HF_HOME": str(processes.folder / "cache"), "NO_PROXY": "*"}
    env["TQDM_POSITION"] = "-1"  # Shows the progress bar without a terminal.
    nowhere = f"unix:{processes.folder}/no-control-plane"
    return processes.tokenplane("engine", "--model", model, "--control-plane", nowhere, env=env)


async def test_a_download_shows_progress_and_then_needs_no_hub(processes, hub):
    first = engine_process(processes, "test/tiny", hub)
    await first.says("loaded")
    assert "model.safetensors: 100%" in first.output
    await engine_process(processes, "test/tiny", f"http://127.0.0.1:{free_port()}").says("loaded")


async def test_a_failed_download_gets_one_line_that_says_what_to_do(processes, hub):
    unknown = engine_process(processes, "test/unknown", hub)
    unreachable = engine_process(processes, "test/tiny", f"http://127.0.0.1:{free_port()}")
    for process, advice in ((unknown, "check the name"), (unreachable, "check the network")):
        assert await process.exited() == 1
        (line,) = process.output.splitlines()
        assert advice in line
