"""What a checkpoint's files say of its tokenizer, apart from the vocabulary."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from minillm.errors import MinillmError

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)

# Names that transformers takes from the tokenizer's class, so that checkpoints may leave them out.
IMPLIED_TOKENS = {
    "gpt2": {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>"},
    "qwen2": {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>", "unk_token": "<|endoftext|>"},
    "llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}


def files_in(folder: Path) -> dict[str, Path]:
    """Return by name the files that a folder's tokenizer is read from. The model's config may tell its kind."""
    return {name: folder / name for name in (*TOKENIZER_FILES, "config.json") if (folder / name).exists()}


def write_files(files: Mapping[str, Path | bytes], folder: Path) -> None:
    """Put a tokenizer's files, each a path or its contents, into a folder."""
    for name, file in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(file if isinstance(file, bytes) else file.read_bytes())


@contextmanager
def gathered(files: Mapping[str, Path | bytes]) -> Iterator[Path]:
    """Yield a temporary folder that holds these files."""
    with tempfile.TemporaryDirectory(prefix="tokenizer-") as scratch:
        write_files(files, Path(scratch))
        yield Path(scratch)


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Turn whatever a parser makes of a bad file into one line that names the file."""
    if not path.is_file():
        raise MinillmError(f"{path} is missing")
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise MinillmError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder")
    try:
        yield path
    except MinillmError:
        raise
    except Exception as error:  # tokenizers raises plain Exception
        raise MinillmError(f"{path} is cut short or damaged ({one_line(error)}): download it again") from error


def one_line(error: BaseException) -> str:
    """Return an error's message as one printable line. It may quote a file, which must not control the terminal."""
    return "".join(filter(str.isprintable, " ".join(str(error).split())))


def read_text(path: Path) -> str:
    """Read a checkpoint's UTF-8 file, or raise an error that names it."""
    with reading(path):
        return path.read_text("utf-8-sig")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds a JSON object. A missing file counts as an empty one."""
    if not path.exists():
        return {}
    with reading(path):
        return {**json.loads(read_text(path))}


@dataclass(frozen=True)
class TokenizerSettings:
    """A tokenizer's special tokens, added tokens and chat templates, gathered from a checkpoint's files."""

    config: dict[str, Any]  # tokenizer_config.json
    kind: str  # the tokenizer's class or else the model's type, such as "gpt2", "qwen2" or "llama"
    named: dict[str, str]  # bos_token, eos_token, …
    special: list[str]  # the named tokens and those that are only listed as special
    added: dict[int, AddedToken]
    templates: dict[str, str]  # by name

    @classmethod
    def read(cls, folder: Path) -> "TokenizerSettings":
        config = read_json(folder / "tokenizer_config.json")
        model_type = str(read_json(folder / "config.json").get("model_type", ""))
        try:
            declared = (config.get("tokenizer_class") or "").removesuffix("Fast").removesuffix("Tokenizer").lower()
            kind = declared or model_type.replace("qwen3", "qwen2")
            if "added_tokens_decoder" not in config:
                config |= read_json(folder / "special_tokens_map.json")
            named = {
                name: _content(token)
                for name, token in (IMPLIED_TOKENS.get(kind, {}) | config).items()
                if name.endswith("_token") and token and isinstance(token, str | dict)
            }
            listed = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
            special = [*named.values(), *map(_content, listed.values() if isinstance(listed, dict) else listed)]
            return cls(config, kind, named, special, _added(folder, config, special), _templates(folder, config))
        except MinillmError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise MinillmError(f"the tokenizer's settings in {folder} are malformed: {error!r}") from error

    def wrapping_ids(self, id_of: Callable[[str], int | None], start_by_default: bool) -> tuple[list[int], list[int]]:
        """The ids before and after a plain text, for the formats that have no post-processor to say so."""

        def ids(name: str, by_default: bool) -> list[int]:
            token_id = id_of(self.named.get(name, ""))
            return [token_id] if token_id is not None and self.config.get(f"add_{name}", by_default) else []

        return ids("bos_token", start_by_default), ids("eos_token", False)


def _content(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _added(folder: Path, config: dict[str, Any], special: list[str]) -> dict[int, AddedToken]:
    if "added_tokens_decoder" in config:
        flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
        return {
            int(token_id): AddedToken(token["content"], **{flag: token[flag] for flag in flags if flag in token})
            for token_id, token in config["added_tokens_decoder"].items()
        }
    return {
        int(token_id): AddedToken(content, special=content in special, normalized=content not in special)
        for content, token_id in read_json(folder / "added_tokens.json").items()
    }


def _templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    paths = [folder / name for name in TOKENIZER_FILES if name.endswith(".jinja")]
    if in_files := {path.stem.replace("chat_template", "default"): read_text(path) for path in paths if path.exists()}:
        return in_files
    stored = config.get("chat_template") or []
    return {"default": stored} if isinstance(stored, str) else {each["name"]: each["template"] for each in stored}
