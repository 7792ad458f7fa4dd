"""FastDeploy's request fields and reply format."""

from data_plane.codec.jsontext import Object
from data_plane.sidecar.parts.fields import OPENAI_FIELDS, unless_false
from data_plane.sidecar.parts.replies import ReplyFormat
from data_plane.sidecar.parts.requests import RequestFormat
from data_plane.sidecar.upstream.replies import entries_of

FIELDS = OPENAI_FIELDS.extended(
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


class FastDeployRequests(RequestFormat):
    fields = FIELDS
    gives_token_ids = ("chat", "completion")
    limit_keys = ("max_tokens", "max_completion_tokens")
    default_completion_tokens = None


class FastDeployReplies(ReplyFormat):
    # The ids, then their text under its current name and its older name.
    prompt_id_fields = ("prompt_token_ids", "prompt_tokens", "text_after_process")
    answer_id_fields = ("completion_token_ids", "completion_tokens", "raw_prediction")
    timestamp_field = "arrival_time"
    usage_by_choice = ("completion",)
    always_finishes = True
    failed_finishes = ("pd_reschedule", "recover_stop")

    def is_only_for_ids(self, choice: Object) -> bool:
        holder = self.id_holders(choice)[0]
        keys = ("role", "content", "text", "reasoning_content", "tool_calls", "multimodal_content")
        return bool(holder.get("completion_token_ids")) and not (
            choice.get("finish_reason") or choice.get("logprobs") or any(map(holder.get, keys))
        )

    def id_holders(self, choice: Object) -> list[Object]:
        delta = choice.get("delta")
        return (
            [delta, *entries_of(delta, "multimodal_content")] if type(delta) is dict else [choice]
        )
