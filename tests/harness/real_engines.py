"""Real llama-server and Ollama processes that serve SmolLM2, converted to GGUF here."""

import fcntl
import json
import subprocess

import aiohttp
import gguf
import numpy as np
from huggingface_hub import snapshot_download

from tests.harness.processes import ROOT, free_port, program
from tests.harness.waiting import until

HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = "smol"
CONTEXT = 512
OLLAMA_TEMPLATE = (
    "{{- range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)


def gguf_file():
    """The model as GGUF. It is converted once, also if test processes ask together."""
    path = ROOT / ".build" / "models" / "smollm2-135m-instruct-f32.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            folder = snapshot_download(HUB_NAME, allow_patterns=["*.json", "model.safetensors"])
            convert(ROOT / folder, path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
    return path


def convert(folder, target):
    """Write fp32, in which greedy text does not depend on how a prompt was batched."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    add_tokenizer(writer, folder, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in bfloat16_tensors(folder / "model.safetensors"):
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates adjacent rows of a head; the checkpoint pairs its two halves.
            halves = tensor.reshape(count, 2, -1, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_tokenizer(writer, folder, config):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    writer.add_chat_template(template)


def bfloat16_tensors(path):
    raw = np.memmap(path, mode="r")
    start = 8 + int(raw[:8].view("<u8")[0])
    for name, entry in json.loads(raw[8:start].tobytes()).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            upper_halves = raw[start + first : start + last].view("<u2").astype(np.uint32)
            yield name, np.array(upper_halves << 16).view(np.float32).reshape(entry["shape"])


def llama_server(processes, *flags, slots=2):
    """Start a server without waiting for it. The process's `url` says where it listens."""
    port = free_port()
    process = processes.start(
        *(program("llama-server"), "--model", gguf_file(), "--alias", MODEL, "--port", port),
        *("--ctx-size", CONTEXT * slots, "--parallel", slots, "--threads", 1, "--no-warmup"),
        *flags,
    )
    process.url = f"http://127.0.0.1:{port}"
    return process


async def ollama(processes):
    """Start Ollama, and give it the model without loading it."""
    home, address = processes.folder / "ollama", f"127.0.0.1:{free_port()}"
    home.mkdir()
    env = {"HOME": str(home), "OLLAMA_HOST": address, "OLLAMA_MODELS": str(home / "models")}
    env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": str(CONTEXT)}
    process = processes.start(program("ollama"), "serve", env=env)
    process.url = f"http://{address}"
    await until(lambda: answers(process.url))
    (home / "Modelfile").write_text(
        f'FROM {gguf_file()}\nTEMPLATE """{OLLAMA_TEMPLATE}"""\nPARAMETER num_thread 1\n'
    )
    subprocess.run(
        [program("ollama"), "create", MODEL], cwd=home, env=env, check=True, capture_output=True
    )
    return process


async def answers(url):
    """Whether a GET gives 200."""
    try:
        async with aiohttp.request("GET", url) as reply:
            return reply.status == 200
    except aiohttp.ClientError:
        return False
