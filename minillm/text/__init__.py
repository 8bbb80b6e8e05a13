"""Text to tokens and back: tokenizers, chat templates, spans and streaming. Nothing here imports torch."""

from minillm.text.files import TOKENIZER_FILES
from minillm.text.prompt import Prompt
from minillm.text.streaming import StreamDecoder
from minillm.text.template import PLAIN_STOPS, Message
from minillm.text.tokenizer import Tokenizer

__all__ = ["PLAIN_STOPS", "TOKENIZER_FILES", "Message", "Prompt", "StreamDecoder", "Tokenizer"]
