"""llama-server's request fields and reply format."""

from data_plane.codec.jsontext import Object
from data_plane.sidecar.engines.llamacpp.discovery import LlamaCppDiscovery
from data_plane.sidecar.parts.fields import OPENAI_FIELDS, unless_false
from data_plane.sidecar.parts.replies import ReplyFormat
from data_plane.sidecar.parts.requests import RequestFormat
from data_plane.sidecar.upstream import usage
from data_plane.sidecar.upstream.request import UpstreamRequest

FIELDS = OPENAI_FIELDS.extended(
    # llama.cpp's penalties count the context's last tokens, whether prompt or answer.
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


class LlamaCppRequests(RequestFormat):
    discovery: LlamaCppDiscovery
    fields = FIELDS
    limit_keys = ("n_predict", *RequestFormat.limit_keys)
    default_completion_tokens = None
    needs_truncation = True

    def stream_additions(self, request: UpstreamRequest) -> Object:
        """Add nothing, since `timings` has the token counts.

        Requesting usage would move `timings` to the usage chunk, which the client would not get.
        """
        return {}

    async def known_fields(self, request: UpstreamRequest) -> Object | None:
        """The server publishes no schema, but /props lists its sampling parameters."""
        props = self.discovery.props.get(request.body.get("model", "")) or {}
        params = (props.get("default_generation_settings") or {}).get("params")
        return params if type(params) is dict else None


class LlamaCppReplies(ReplyFormat):
    always_finishes = True

    def usage_of(self, reply: Object) -> Object | None:
        timings = reply.get("timings")
        if "usage" in reply or type(timings) is not dict:
            return super().usage_of(reply)
        cached, computed, generated = (
            usage.uint32_or_zero(timings.get(key)) for key in ("cache_n", "prompt_n", "predicted_n")
        )
        counts = usage.counts(cached + computed, generated)
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}
