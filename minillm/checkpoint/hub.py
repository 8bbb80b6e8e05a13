"""Fetching from the Hugging Face Hub only what is needed, and nothing if it is all in the cache."""

import glob
import json
from collections.abc import Callable, Collection
from pathlib import Path

from minillm.checkpoint.config import CONFIG, GENERATION_CONFIG, read_config
from minillm.checkpoint.files import INDEX, WEIGHTS, refuse_other_formats, weight_files
from minillm.errors import MinillmError
from minillm.text import TOKENIZER_FILES
from minillm.text.files import one_line

_OTHER_VOCABULARIES = {"tokenizer.model", "vocab.json", "merges.txt"}  # tokenizer.json holds the same


class _NotCached(Exception):
    pass


def fetch(repo: str, revision: str | None, *, weights: bool, tokenizer: bool) -> Path:
    def gather(get: Callable[[str, str | None, Collection[str]], Path]) -> Path:
        folder = get(repo, revision, [CONFIG, GENERATION_CONFIG, INDEX] if weights else [CONFIG])
        files = _listing(folder) or {INDEX if (folder / INDEX).exists() else WEIGHTS}
        spare = _OTHER_VOCABULARIES if "tokenizer.json" in files else ()
        needed = [name for name in TOKENIZER_FILES if tokenizer and name not in spare]
        if weights:
            refuse_other_formats(repo, files)
            read_config(folder)
            needed += weight_files(folder, files)
        return get(repo, folder.name, needed)  # by commit, in case the branch moves meanwhile

    try:
        return gather(_cached)
    except _NotCached:
        return gather(_download)


def _cached(repo: str, revision: str | None, names: Collection[str]) -> Path:
    """Look in the cache without the Hub's client, which is slow to import and asks the network first."""
    from huggingface_hub import constants

    storage = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repo.replace('/', '--')}"
    ref = storage / "refs" / (revision or "main")
    folder = storage / "snapshots" / (ref.read_text().strip() if ref.is_file() else ref.name)
    files = _listing(folder)
    if not files or not all((folder / name).exists() for name in files.intersection(names)):
        raise _NotCached
    return folder


def _listing(folder: Path) -> set[str] | None:
    """All the repository's files, as the client noted them. Only this tells a file never fetched from one not there."""
    try:
        return set(json.loads((folder.parents[1] / "trees" / f"{folder.name}.json").read_bytes())["files"])
    except (OSError, ValueError, KeyError):
        return None


def _download(repo: str, revision: str | None, names: Collection[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=list(map(glob.escape, names))))
    except errors.GatedRepoError:
        problem = f"is gated: accept its terms at https://huggingface.co/{repo}, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        problem = "is neither a folder nor on the Hub: check the name, or run `hf auth login` if it is private"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r}: give a branch, tag or commit that its page on the Hub lists"
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        problem = (
            "is neither a folder nor wholly in the cache, and the Hub cannot be reached: "
            "check the name, the connection and HF_HUB_OFFLINE"
        )
    except Exception as error:  # the client's HTTP library, and so its errors, differ from version to version
        problem = f"could not be downloaded: {one_line(error) or type(error).__name__}"
    raise MinillmError(f"{repo} {problem}")
