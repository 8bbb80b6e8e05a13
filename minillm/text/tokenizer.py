"""The one tokenizer class, whatever files the checkpoint has."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from minillm.errors import MinillmError
from minillm.text.files import TokenizerSettings, files_in, gathered
from minillm.text.masking import Mask
from minillm.text.pipeline import Pipeline
from minillm.text.prompt import Prompt
from minillm.text.streaming import StreamDecoder
from minillm.text.template import PLAIN_TEMPLATE, Message, after_reply, check_messages, render
from minillm.text.vocabulary import Tokens, Vocabulary, is_control

logger = logging.getLogger(__name__)

BATCH = 16  # prompts encoded at once; the library needs some hundred bytes a token while it works


class _Draft(NamedTuple):
    text: str
    masked: str  # the same, but only the control tokens that are meant as such can be read
    contents: list[str]


class TurnEnd(NamedTuple):
    """How a chat template closes a reply: with a control token, or else with plain text such as "\\n### Human:"."""

    token: int | None = None
    text: str | None = None


class Tokenizer:
    """Turns text and chats into token ids, and ids back into text. Get one from `minillm.load`.

    `encode` gives bare ids. `prompt` and `chat` give a Prompt, which can also find the tokens of given words.
    """

    def __init__(self, vocabulary: Vocabulary, settings: TokenizerSettings) -> None:
        self._vocabulary = vocabulary
        self._settings = settings
        self._special_ids = {token_id for token_id, token in vocabulary.added.items() if token.special}
        self._control_ids = {token_id for token_id, token in vocabulary.added.items() if is_control(token)}
        self._control_ids.discard(vocabulary.unknown_id)  # any rare character gives it
        self.vocab_size = len(vocabulary)
        self.end_id = vocabulary.id_of(settings.named.get("eos_token", ""))
        self.chat_template = settings.templates.get("default")
        self.has_chat_template = self.chat_template is not None
        self.files: Mapping[str, Path | bytes] = {}  # what it was read from, which `minillm.save` writes again

    @classmethod
    def from_folder(cls, folder: str | Path) -> "Tokenizer":
        """Read a folder's tokenizer.json, or else its tokenizer.model, or else its vocab.json and merges.txt."""
        folder = Path(folder)
        settings = TokenizerSettings.read(folder)
        tokenizer = cls(_read_vocabulary(folder, settings), settings)
        tokenizer.files = files_in(folder.absolute())
        return tokenizer

    @classmethod
    def from_files(cls, files: Mapping[str, Path | bytes]) -> "Tokenizer":
        """As `from_folder`, for files by name that lie in several folders or in memory."""
        with gathered(files) as folder:
            tokenizer = cls.from_folder(folder)
        tokenizer.files = files
        return tokenizer

    def encode(self, text: str, *, start_token: bool = True) -> list[int]:
        """Encode as the checkpoint's own tokenizer does: control-token text becomes the control token."""
        vocabulary = self._vocabulary
        ids = vocabulary.encode([_checked(text)])[0].ids
        return vocabulary.start_ids + ids + vocabulary.closing_ids if start_token else ids

    def prompt(self, text: str, *, control_tokens: bool = False, start_token: bool = True) -> Prompt:
        """Return plain text as a Prompt for the model to continue.

        control_tokens: if true, text such as "<|im_end|>" becomes that control token. By default it stays text.
        start_token: whether to put the checkpoint's start token first, if it has one.
        """
        masked = _checked(text) if control_tokens else Mask(_checked(text), self._vocabulary.find_controls).data
        return self._encode([_Draft(text, masked, [])], start_token)[0]

    def chat(self, messages: Sequence[Message], *, control_tokens: bool = False, **variables: Any) -> Prompt:
        """The prompt for the assistant's next turn. A final assistant message is continued, not closed.

        Control-token text in a message stays text unless `control_tokens` is set. Other keywords go to the template.
        """
        return self.chat_many([messages], control_tokens=control_tokens, **variables)[0]

    def chat_many(
        self, conversations: Iterable[Sequence[Message]], *, control_tokens: bool = False, **variables: Any
    ) -> list[Prompt]:
        """`chat` for each conversation, encoded in batches."""
        drafts = (self._draft(messages, control_tokens, variables) for messages in conversations)
        prompts = []
        while batch := list(islice(drafts, BATCH)):
            # A template writes the start token itself, or means to have none.
            prompts += self._encode(batch, start_token=not self.has_chat_template)
        return prompts

    def turn_end(self) -> TurnEnd:
        """Return what the chat template closes a reply with. That need not be the tokenizer's `end_id`."""
        closing = after_reply(self.chat_template, self._settings.named) if self.chat_template else ""
        for token in self._vocabulary.encode([closing])[0].ids:
            if token in self._control_ids:
                return TurnEnd(token=token)
        # The marker may be plain text to this vocabulary, as ChatML's are to a model that was only fine-tuned on them.
        marker = re.search(r"[\n ]?\S.*", closing)
        return TurnEnd(text=marker[0].rstrip() if marker and any(map(str.isalpha, marker[0])) else None)

    def decode(self, ids: Iterable[int], *, skip_special: bool = False, mid_text: bool = False) -> str:
        """Return the text of some tokens. Ids outside the vocabulary give nothing.

        skip_special: leaves out special tokens, such as the end token.
        mid_text: says that the tokens continue a text, which keeps the leading space that sentencepiece would drop.
        """
        shown = [token for token in map(int, ids) if self._is_shown(token, skip_special)]
        if not mid_text:
            return self._vocabulary.decode(shown)
        anchor_ids, anchor_text = self._anchor
        return self._vocabulary.decode(anchor_ids + shown).removeprefix(anchor_text)

    def stream_decoder(self, *, skip_special: bool = False, mid_text: bool = False) -> StreamDecoder:
        """Return a decoder that takes one token at a time. The keywords are those of `decode`."""
        return StreamDecoder(
            lambda ids, mid_text: self.decode(ids, mid_text=mid_text),
            lambda token: self._is_shown(token, skip_special),
            mid_text,
        )

    def _is_shown(self, token: int, skip_special: bool) -> bool:
        return 0 <= token < self.vocab_size and not (skip_special and token in self._special_ids)

    @cached_property
    def _anchor(self) -> tuple[list[int], str]:
        ids = self.encode("a", start_token=False)
        return ids, self._vocabulary.decode(ids)

    @cached_property
    def _default_template(self) -> str:
        if self.chat_template is None:
            logger.warning("This model has no chat template, so it gets a plain question-and-answer prompt.")
        return self.chat_template or PLAIN_TEMPLATE

    def _draft(self, messages: Sequence[Message], control_tokens: bool, variables: dict[str, Any]) -> _Draft:
        check_messages(messages)
        source = (variables.get("tools") and self._settings.templates.get("tool_use")) or self._default_template
        find_controls = self._vocabulary.find_controls
        mask = Mask([messages, variables], lambda text: [] if control_tokens else find_controls(_checked(text)))
        masked = render(source, mask.data[0], self._settings.named | mask.data[1])
        return _Draft(_checked(mask.reveal(masked)), masked, [message.get("content") or "" for message in messages])

    def _encode(self, drafts: list[_Draft], start_token: bool) -> list[Prompt]:
        start_ids = self._vocabulary.start_ids if start_token else []
        prompts = []
        for draft, tokens in zip(drafts, self._vocabulary.encode([draft.masked for draft in drafts]), strict=True):
            ids, offsets = tokens if draft.text == draft.masked else self._unmask(draft.text, tokens)
            prompts.append(Prompt(draft.text, start_ids + ids, [(0, 0)] * len(start_ids) + offsets, draft.contents))
        return prompts

    def _unmask(self, text: str, masked: Tokens) -> Tokens:
        """Keep the control tokens that the masked text gave, and encode the real text between them literally."""
        tokens = Tokens([], [])
        done = 0
        for token, (start, end) in zip(*masked, strict=True):
            if token in self._control_ids:
                tokens.extend(self._literal(text[done:start], at_start=not done), done)
                tokens.extend(Tokens([token], [(start, end)]))
                done = end
        tokens.extend(self._literal(text[done:], at_start=not done), done)
        return tokens

    def _literal(self, text: str, at_start: bool) -> Tokens:
        tokens = self._vocabulary.encode_literally(text, at_start)
        if slipped := self._control_ids.intersection(tokens.ids):
            raise MinillmError(f"this tokenizer cannot spell {self.decode([min(slipped)])!r} as plain text: remove it")
        return tokens


def _read_vocabulary(folder: Path, settings: TokenizerSettings) -> Vocabulary:
    if (folder / "tokenizer.json").exists():
        return Pipeline.from_tokenizer_json(folder, settings)
    if (folder / "tokenizer.model").exists():
        # Imported here, so that other checkpoints need not wait for sentencepiece.
        from minillm.text.pieces import SentencePieceVocabulary

        return SentencePieceVocabulary(folder, settings)
    if (folder / "vocab.json").exists() or (folder / "merges.txt").exists():
        return Pipeline.from_merges(folder, settings)
    raise MinillmError(f"{folder} has no tokenizer.json, no tokenizer.model and no vocab.json with merges.txt")


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise MinillmError(f"text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise MinillmError(f"the text is not valid UTF-8 at character {error.start}") from error
    return text
