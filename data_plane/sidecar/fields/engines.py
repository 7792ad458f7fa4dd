"""The classes of each engine's request fields. `classes.py` says what they mean.

The tests of the real vLLM, SGLang and llama.cpp fail if these know a field that has no class here.
"""

from types import MappingProxyType

from data_plane.sidecar.parts.fields import FieldClasses, unless_false

OPENAI = FieldClasses(frozenset(), frozenset(), {}).extended(
    safe="""
        temperature top_p top_k min_p logit_bias stop_token_ids user parallel_tool_calls cache_salt
        priority store metadata service_tier prompt_cache_key prompt_cache_retention
        safety_identifier
    """,
    handled="""
        model messages prompt tools functions n seed stop stream stream_options logprobs
        top_logprobs max_tokens max_completion_tokens min_tokens ignore_eos truncate_prompt_tokens
        reasoning_effort chat_template_kwargs add_generation_prompt continue_final_message
        return_token_ids response_format tool_choice
    """,
    unsafe=unless_false("echo suffix")
    | {
        "function_call": ("auto", "none"),
        # They count the tokens of the answer, and those before the break are now in the prompt.
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
    },
)

VLLM = OPENAI.extended(
    safe="""
        repetition_penalty length_penalty allowed_token_ids logprob_token_ids skip_special_tokens
        spaces_between_special_tokens return_tokens_as_token_ids session_id stream_interval
        routed_experts_prompt_start return_token_offsets mm_payload return_mm_kwargs
    """,
    handled="""
        include_stop_str_in_output add_special_tokens chat_template documents media_io_kwargs
        mm_processor_kwargs request_id kv_transfer_params ec_transfer_params
    """,
    unsafe=unless_false("""
        structured_outputs use_beam_search bad_words repetition_detection thinking_token_budget
        watermarking prompt_embeds prompt_logprobs return_prompt_text return_weight_versions
    """)
    | {"include_reasoning": (True,), "truncation_side": ("left",), "vllm_xargs": ({},)},
)

SGLANG = OPENAI.extended(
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
    # Unlike vLLM's, this repetition penalty leaves the prompt out.
    | {"repetition_penalty": (1,), "custom_params": ({},)},
)

LLAMACPP = OPENAI.extended(
    # Its penalties look at the last tokens of the context, wherever they came from.
    safe="""
        frequency_penalty presence_penalty repeat_penalty repeat_last_n dry_multiplier dry_base
        dry_allowed_length dry_penalty_last_n dynatemp_range dynatemp_exponent top_n_sigma typical_p
        xtc_probability xtc_threshold min_keep samplers backend_sampling mirostat_tau mirostat_eta
        n_keep n_discard n_probs post_sampling_probs timings_per_token lora speculative.types
        chat_format reasoning_format reasoning_in_content
    """,
    handled="n_predict",
    unsafe=unless_false("grammar json_schema generation_prompt")
    | dict.fromkeys(("mirostat", "n_indent"), (0,))
    | dict.fromkeys(("t_max_predict_ms", "adaptive_target", "thinking_budget_tokens"), (-1,)),
)

FASTDEPLOY = OPENAI.extended(
    safe="repetition_penalty",
    handled="""
        include_stop_str_in_output chat_template disable_chat_template metadata request_id
        disaggregate_info
    """,
    unsafe=unless_false("""
        guided_json guided_regex guided_choice guided_grammar structural_tag bad_words
        reasoning_max_tokens response_max_tokens logits_processors_args prompt_token_ids
        completion_token_ids
    """),
)

BY_DIALECT = MappingProxyType(
    {"vllm": VLLM, "sglang": SGLANG, "llamacpp": LLAMACPP, "fastdeploy": FASTDEPLOY}
)
