"""A loaded model: everything that the engine frees when its weights are cleared."""

from pathlib import Path

from data_plane.contract.failure import StartupError
from data_plane.embedded.config import read_config
from data_plane.embedded.grammar import Grammars
from data_plane.embedded.kv import BLOCK_TOKENS
from data_plane.embedded.llama import Llama
from data_plane.embedded.settings import EmbeddedSettings
from data_plane.embedded.template import ChatTemplate
from data_plane.embedded.tools import HERMES, format_of
from data_plane.embedded.vocabulary import Vocabulary
from data_plane.embedded.weights import Weights


class Model:
    """A model's weights, tokenizer and chat template.

    Loading takes seconds, so construct it off the event loop. Raises StartupError.
    """

    def __init__(self, folder: Path, settings: EmbeddedSettings) -> None:
        self.config = config = read_config(folder)
        blocks = (settings.kv_memory_mb << 20) // (config.kv_bytes_per_token * BLOCK_TOKENS)
        # The KV memory's capacity in tokens.
        self.kv_tokens = blocks * BLOCK_TOKENS
        # The context length: the maximum of prompt plus output tokens.
        self.context = _context(settings, config.max_position_embeddings, self.kv_tokens)
        self.vocabulary = Vocabulary(folder, config.vocab_size)
        self.template = ChatTemplate(folder)
        end_markers = [
            self.vocabulary.bytes_of(id).decode(errors="replace")
            for id in self.vocabulary.end_tokens
        ]
        own_format = format_of(self.template, list(filter(None, end_markers)))
        # Whether the chat template itself renders tool definitions and tool calls.
        self.template_supports_tools = own_format is not None
        self.call_format = own_format or HERMES
        self.vocabulary.unhide_special_tokens(self.call_format.write("", {}))
        self.grammars = Grammars(self.vocabulary, self.call_format)
        weights = Weights(folder)
        self.llama = Llama(config, weights, self.context, settings.thread_count())
        #: A hash of the tensors, so copies of a model in different folders are equal.
        self.fingerprint = weights.fingerprint


def _context(settings: EmbeddedSettings, trained: int, kv_tokens: int) -> int:
    wanted = settings.max_model_len
    if wanted > trained:
        raise StartupError(f"the model's context is {trained} tokens; lower --max-model-len")
    if max(wanted, 1) > kv_tokens:
        raise StartupError(
            f"{settings.kv_memory_mb} MiB hold the KV of {kv_tokens} tokens, less than one "
            "context; raise --kv-memory-mb or lower --max-model-len"
        )
    return wanted or min(trained, kv_tokens)
