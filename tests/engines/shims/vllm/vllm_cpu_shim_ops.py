"""The kernels that vLLM's CUDA wheel lacks on a CPU. Its server, scheduler and cache stay real."""

import functools
import os
import re

import torch
import torch.nn.functional as F
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class ShimPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # x86 would need triton-cpu, which is not on PyPI

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_current_memory_usage(cls, device=None):
        return 0

    def is_sleep_mode_available(self):
        return True  # The scheduler really pauses. The CPU worker keeps its weights.

    @classmethod
    def check_and_update_config(cls, config):
        executor = config.parallel_config.distributed_executor_backend
        super().check_and_update_config(config)
        config.parallel_config.distributed_executor_backend = executor  # one process fewer
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # one import of vLLM fewer


@functools.cache
def install():
    from vllm import _cpu_ops
    from vllm.utils import cpu_resource_utils

    cpu_resource_utils.get_worker_memory_nodes = lambda ids: [0]  # data-parallel ranks share a node
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.compute_slot_mapping_kernel_impl = lambda starts, pos, table, slots, size: (
        compute_slot_mapping_cpu(
            table, slots, torch.arange(len(table)), starts, pos, size, True, -1
        )
    )  # encoders only
    for name, op in OPS.items():
        setattr(_cpu_ops, name, op)


OPS, seen = {}, {}


def op(function):
    OPS[function.__name__] = function
    return function


def spans(idx, starts):
    starts = starts.tolist()
    return zip(idx.tolist(), starts, starts[1:], strict=False)


@op
def gather_block_table_cpu(table, out, idx, num_blocks, padded):
    for row, req in enumerate(idx.tolist()):
        out[row, : num_blocks[req]] = table[req, : num_blocks[req]]


@op
def compute_slot_mapping_cpu(table, slots, idx, starts, pos, size, enabled, pad):
    slots.fill_(pad)
    for req, a, b in spans(idx, starts):
        if enabled and req >= 0:
            slots[a:b] = table[req, pos[a:b] // size].long() * size + pos[a:b] % size


@op
def prepare_prefill_inputs_cpu(ids, ahead, idx, starts, tokens, prefill_len, computed):
    seen["tokens"] = tokens
    for req, a, b in spans(idx, starts):
        if (at := int(computed[req])) < prefill_len[req]:
            ids[a:b] = tokens[req, at : at + b - a]
            for k in range(len(ahead)):
                end = at + b - a + k
                ahead[k, req] = tokens[req, end] if end < prefill_len[req] else 0


@op
def get_prompt_logprobs_token_ids_cpu(count, starts, idx, computed, tokens):
    out = torch.zeros(count, dtype=torch.int64)
    for req, a, b in spans(idx, starts):
        out[a:b] = tokens[req, computed[req] + 1 :][: b - a]
    return out


@op
def prepare_pos_seq_lens_cpu(idx, starts, computed, pos, lens):
    lens.zero_()
    for row, (req, a, b) in enumerate(spans(idx, starts)):
        lens[row] = computed[req] + b - a
        pos[a:b] = torch.arange(b - a) + computed[req]


@op
def combine_sampled_and_draft_tokens_cpu(ids, idx, last, starts, lens, prefill_len, *_):
    for row, (req, _, b) in enumerate(spans(idx, starts)):  # no speculative decoding
        if lens[row] > prefill_len[req]:
            ids[b - 1] = last.view(-1)[req]
    return starts[1 : len(idx) + 1].long() - 1


@op
def post_update_cpu(idx, computed, last, bins, sampled, count, rejected, starts, tokens, total):
    for row, req in enumerate(idx.tolist()):
        if req < 0:
            continue
        for token in sampled[row, : count[row]].tolist():
            last[req] = tokens[req, total[req]] = token
            total[req] += 1
            if bins is not None:
                bins[req, token] += 1
        computed[req] += (0 if starts is None else starts[row + 1] - starts[row]) - rejected[row]


@op
def apply_logit_bias_cpu(logits, idx, pos, n_ok, ok, n_bias, ids, bias, least, n_stop, _, stop, __):
    for row, req, at in zip(logits, idx.tolist(), pos.tolist(), strict=False):
        if n_ok[req]:
            kept = row[allowed := ok[req, : n_ok[req]]]
            row.fill_(-torch.inf)[allowed] = kept
        row[ids[req, : n_bias[req]]] += bias[req, : n_bias[req]]
        if at + 1 < least[req]:
            row[stop[req, : n_stop[req]]] = -torch.inf


@op
def gumbel_sample_cpu(logits, idx, temperature, seeds, pos, apply_temperature, *_):
    out = logits.argmax(-1)
    for row, (req, at) in enumerate(zip(idx.tolist(), pos.tolist(), strict=False)):
        if temperature[req]:
            source = torch.Generator().manual_seed(hash((int(seeds[req]), at)) % 2**63)
            scaled = logits[row] / (temperature[req] if apply_temperature else 1)
            out[row] = (
                scaled - torch.empty_like(scaled).exponential_(generator=source).log()
            ).argmax()
        if os.environ.get("SHIM_SAY") and (said := say(seen["tokens"][req, : at + 1].tolist())):
            out[row] = said
    return out


@functools.cache
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(os.environ["SHIM_SAY"])


def say(ids):
    """A prompt with SAY{{text}} is answered with that text, so a tiny model can call tools.

    Like a greedy model, it is a function of the tokens so far alone, so it can be resumed.
    """
    found = re.search(r"SAY\{\{(.*?)\}\}END.*assistant\n(.*)", tokenizer().decode(ids), re.S)
    if found and found[1].startswith(done := found[2].rstrip("\ufffd")):
        script = [*tokenizer().encode(found[1]), tokenizer().eos_token_id]
        for n in range(len(script) - 1, -1, -1):
            if ids[len(ids) - n :] == script[:n] and tokenizer().decode(script[:n]) == found[2]:
                return script[n]
        return next(iter(tokenizer().encode(found[1][len(done) :])), tokenizer().eos_token_id)
    return None


@op
def cpu_attn_get_scheduler_metadata(**_):
    return None


@op
def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_, **__):
    rows = (slots[: len(key)] >= 0).nonzero()[:, 0]
    block, at = slots[rows] // keys.shape[2], slots[rows] % keys.shape[2]
    keys[block, :, at], values[block, :, at] = key[rows], value[rows]


@op
def cpu_attention_with_kv_cache(
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    causal,
    block_table,
    **_,
):
    for row, (n, a, b) in enumerate(spans(seq_lens, query_start_loc)):
        blocks = block_table[row, : -(-n // key_cache.shape[2])]
        k, v = (
            c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :n] for c in (key_cache, value_cache)
        )
        mask = (
            torch.ones(b - a, n, dtype=torch.bool).tril(n - b + a) if causal and b - a > 1 else None
        )
        q = query[a:b].transpose(0, 1)[None]
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        output[a:b] = out[0].transpose(0, 1).reshape(output[a:b].shape)
