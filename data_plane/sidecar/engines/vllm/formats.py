"""vLLM's request fields and reply format."""

from data_plane.codec.jsontext import Object
from data_plane.sidecar.engines.vllm.discovery import VllmDiscovery
from data_plane.sidecar.parts.fields import OPENAI_FIELDS, unless_false
from data_plane.sidecar.parts.replies import ReplyFormat
from data_plane.sidecar.parts.requests import RequestFormat
from data_plane.sidecar.upstream.request import UpstreamRequest, has_format, is_forced
from tokenplane.v1.request_pb2 import Request

FIELDS = OPENAI_FIELDS.extended(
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


class VllmRequests(RequestFormat):
    discovery: VllmDiscovery
    fields = FIELDS
    gives_token_ids = ("chat", "completion")

    def stream_additions(self, request: UpstreamRequest) -> Object:
        fields = super().stream_additions(request)
        if request.kind == "completion" and request.body.get("echo"):
            fields.pop("return_token_ids", None)  # It would remove the text of the echoed prompt.
        if self.discovery.has_rust_frontend and request.body.get("tools"):
            fields.pop("return_token_ids", None)  # It would merge one token's deltas into a chunk.
        if "return_token_ids" in fields and _hides_reasoning(request):
            fields["include_reasoning"] = True  # Otherwise vLLM returns no token ids at all.
        return fields

    def applies_cache_salt(self, request: Request) -> bool:
        return True


class VllmReplies(ReplyFormat):
    discovery: VllmDiscovery
    reasoning_key = "reasoning"
    stop_string_field = "stop_reason"
    moved_to_usage = ("system_fingerprint",)
    reasoning_count_places = ("completion_tokens_details",)
    always_finishes = True
    failed_finishes = ("error",)

    def is_only_for_ids(self, choice: Object) -> bool:
        if choice.get("finish_reason") or choice.get("logprobs"):
            return False
        if "delta" in choice:  # A parser consumed the token, or its text comes in a later chunk.
            return not choice["delta"] and bool(choice.get("token_ids"))
        # The Rust frontend sends the prompt's ids in a separate chunk.
        return choice.get("token_ids") == [] and not choice.get("text")

    def remove_ids(self, chunk: Object, fields: tuple[str, ...]) -> None:
        """Unrequested ids are null, except in the Rust frontend's choices, which omit them."""
        choices = chunk.get("choices") or ()
        for field in fields:
            for holder in (chunk, *choices):
                if self.discovery.has_rust_frontend and holder is not chunk:
                    holder.pop(field, None)
                elif field in holder:
                    holder[field] = None


def _hides_reasoning(request: UpstreamRequest) -> bool:
    """Whether the sidecar can remove the reasoning that the client turned off, in vLLM's place.

    Under a grammar the model produces no reasoning, and logprobs would reveal it.
    """
    body = request.body
    has_grammar = has_format(body) or is_forced(body) or body.get("structured_outputs")
    is_hidden = request.kind == "chat" and body.get("include_reasoning") is False
    return is_hidden and not (has_grammar or body.get("logprobs"))
