"""The one forward pass, with its cache, hooks and watch. It knows no tokenizer and no analysis."""

from minillm.model import hooks
from minillm.model.batch import Batch, Feed
from minillm.model.cache import Cache, Pool
from minillm.model.config import Config
from minillm.model.documents import Arranged, Documents
from minillm.model.focus import Focus
from minillm.model.sinks import SinkCache
from minillm.model.transformer import Transformer
from minillm.model.watch import Seen, Watch

__all__ = [
    "Arranged",
    "Batch",
    "Cache",
    "Config",
    "Documents",
    "Feed",
    "Focus",
    "Pool",
    "Seen",
    "SinkCache",
    "Transformer",
    "Watch",
    "hooks",
]
