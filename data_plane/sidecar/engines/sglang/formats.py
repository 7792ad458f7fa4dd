"""SGLang's request fields and reply format."""

from data_plane.sidecar.parts.fields import OPENAI_FIELDS, unless_false
from data_plane.sidecar.parts.replies import ReplyFormat
from data_plane.sidecar.parts.requests import RequestFormat
from data_plane.sidecar.upstream.request import NATIVE_PATH, NATIVE_RANK_FIELD
from tokenplane.v1.request_pb2 import Request

_SALTED_RELAY_PATHS = ("/v1/responses", "/v1/messages", NATIVE_PATH)

FIELDS = OPENAI_FIELDS.extended(
    safe="""
        best_of skip_special_tokens separate_reasoning stream_reasoning lora_path extra_key
        session_id custom_labels max_dynamic_patch min_dynamic_patch use_audio_in_video
        images_config video_config mm_processor_kwargs doc_split_options routed_experts_start_len
        sampling_logprobs_mode return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64
    """,
    handled="""
        no_stop_trim thinking task rid routed_dp_rank disagg_prefill_dp_rank bootstrap_host
        bootstrap_port bootstrap_room
    """,
    unsafe=unless_false("""
        json_schema regex ebnf stop_regex input_ids session_params custom_logit_processor watermark
        return_hidden_states return_routed_experts return_cached_tokens_details return_meta_info
        return_spec_tokens_details return_prompt_token_ids return_input_ids_in_sglext
        return_output_ids_in_sglext return_sampling_mask return_flat_raw_sampling_mask
        return_flat_raw_output_top_logprobs
    """)
    # Unlike vLLM's, SGLang's repetition penalty does not count the prompt's tokens.
    | {"repetition_penalty": (1,), "custom_params": ({},)},
)


class SglangRequests(RequestFormat):
    fields = FIELDS
    rank_field = NATIVE_RANK_FIELD
    gives_token_ids = ("completion",)  # SGLang rejects `return_token_ids` in a streamed chat.
    checks_total_tokens = True
    needs_truncation = True

    def applies_cache_salt(self, request: Request) -> bool:
        generates = request.HasField("chat") or request.HasField("completion")
        return generates or request.relay.path.startswith(_SALTED_RELAY_PATHS)


class SglangReplies(ReplyFormat):
    stop_string_field = "matched_stop"
    null_usage = True
    reasoning_count_places = ("", "completion_tokens_details")
    counts_reasoning_markers = True
    always_finishes = True
