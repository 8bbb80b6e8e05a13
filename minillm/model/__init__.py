"""The one forward pass, with its cache, hooks and watches. It knows no tokenizer and no analysis.

These names are its public side. Its modules are for `minillm.decoding` and `minillm.checkpoint` alone.
"""

from minillm.model.arguments import Head, Tokens, token_list
from minillm.model.attention import LayerAttention
from minillm.model.cache import Cache, common_prefix
from minillm.model.config import CHARACTERS_PER_TOKEN, AttentionSpec, Config
from minillm.model.documents import Documents, DocumentsMode
from minillm.model.finite import NotFiniteError
from minillm.model.sinks import SinkCache
from minillm.model.source import Source
from minillm.model.state import state_of
from minillm.model.transformer import Transformer
from minillm.model.watch import Focus, Watch, WatchResult

__all__ = [
    "CHARACTERS_PER_TOKEN",
    "AttentionSpec",
    "Cache",
    "Config",
    "Documents",
    "DocumentsMode",
    "Focus",
    "Head",
    "LayerAttention",
    "NotFiniteError",
    "SinkCache",
    "Source",
    "Tokens",
    "Transformer",
    "Watch",
    "WatchResult",
    "common_prefix",
    "state_of",
    "token_list",
]
