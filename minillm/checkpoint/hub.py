"""Fetching from the Hugging Face Hub only what is needed, and nothing if it is all in the cache.

The Hub's client is imported inside the functions, since a model in a folder should not wait for it.
"""

import glob
from collections.abc import Callable, Collection
from pathlib import Path

from minillm.checkpoint.adapters import read_options
from minillm.checkpoint.config import CONFIG, GENERATION_CONFIG, read_config
from minillm.checkpoint.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX,
    WEIGHTS,
    is_adapter,
    refuse_other_adapters,
    refuse_other_formats,
    weight_files,
)
from minillm.errors import MinillmError
from minillm.text import TOKENIZER_FILES
from minillm.text.files import one_line

_OTHER_VOCABULARIES = {"tokenizer.model", "vocab.json", "merges.txt"}  # tokenizer.json holds the same
_BY_STATUS = {
    401: "it does not accept your token, so run `hf auth login`",
    403: "access is forbidden, so check the name, your token's permissions, and any proxy or HF_ENDPOINT mirror",
    404: "it has no such model or revision, so check both",
    429: "there were too many requests, so wait a few minutes, or run `hf auth login` for a higher limit",
}


class _NotCached(Exception):
    pass


def fetch(repo: str, revision: str | None, *, weights: bool, tokenizer: bool, as_adapter: bool = False) -> Path:
    """Return the local folder of a Hub repository. Download its weights or tokenizer if the cache lacks them."""

    def gather(get: Callable[[str, str | None, Collection[str]], Path]) -> Path:
        settings = [CONFIG, ADAPTER_CONFIG, *([GENERATION_CONFIG, INDEX] if weights else [])]
        folder = get(repo, revision, settings)
        commit = folder.name  # The rest goes by commit, in case the branch moves meanwhile.
        files = _listing(repo, commit) or _likely_files(folder)
        needed: list[str] = []
        has_adapter = as_adapter or is_adapter(files)
        if weights and not has_adapter:
            refuse_other_formats(repo, files)
            read_config(folder)
            needed += weight_files(folder, files)
        elif weights and ADAPTER_CONFIG in files:
            read_options(folder)
            refuse_other_adapters(repo, files)
            needed.append(ADAPTER_WEIGHTS)
        if tokenizer or has_adapter:  # Without an adapter's own tokenizer, `save` would write its base's.
            spare = _OTHER_VOCABULARIES if "tokenizer.json" in files else ()
            needed += [name for name in TOKENIZER_FILES if name not in spare]
        return get(repo, commit, needed)

    try:
        return gather(_cached)
    except _NotCached:
        return gather(_download)


def _likely_files(folder: Path) -> set[str]:
    """Without a listing, the settings that have been fetched tell which weights to expect."""
    if (folder / INDEX).exists():
        return {INDEX}
    if (folder / ADAPTER_CONFIG).exists() and not (folder / WEIGHTS).exists():
        return {ADAPTER_CONFIG, ADAPTER_WEIGHTS}
    return {WEIGHTS}


def _cached(repo: str, revision: str | None, names: Collection[str]) -> Path:
    from huggingface_hub import errors

    if not _listing(repo, revision):
        raise _NotCached
    try:
        return _snapshot(repo, revision, names, local_files_only=True)
    except errors.LocalEntryNotFoundError:
        raise _NotCached from None


def _listing(repo: str, revision: str | None) -> set[str]:
    """Return all the repository's files, if the client has noted them.

    Only this tells a file that was never fetched from one that is not there.
    """
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return {file.path for file in get_cached_repo_tree(repo, revision=revision)}
    except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError, OSError):
        return set()


def _download(repo: str, revision: str | None, names: Collection[str]) -> Path:
    try:
        return _snapshot(repo, revision, names, local_files_only=False)
    except Exception as error:  # the client's HTTP library, and so its errors, differ from version to version
        raise MinillmError(f"{repo} {_problem(error, repo, revision)}") from None


def _snapshot(repo: str, revision: str | None, names: Collection[str], local_files_only: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = list(map(glob.escape, names))
    return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, local_files_only=local_files_only))


def _problem(error: BaseException, repo: str, revision: str | None) -> str:
    """Say why a download failed, and what to do about it."""
    from huggingface_hub import errors

    # After most failures the client looks in its cache, and then reports only that the files are not there.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    match error:
        case errors.GatedRepoError():
            return f"is gated: accept its terms at https://huggingface.co/{repo}, then run `hf auth login`"
        case errors.RepositoryNotFoundError():
            return "is neither a folder nor on the Hub: check the name, or run `hf auth login` if it is private"
        case errors.RevisionNotFoundError():
            return f"has no revision {revision!r}: give a branch, tag or commit that its page on the Hub lists"
        case errors.OfflineModeIsEnabled():
            return "is neither a folder nor wholly in the cache, and HF_HUB_OFFLINE forbids a download: unset it"
        case errors.HfHubHTTPError():
            status = error.response.status_code
            usual = "it is out of service, so try again later" if status >= 500 else one_line(error)
            at = "" if revision is None else f" at revision {revision!r}"
            return f"could not be downloaded{at}, as the Hub answered {status}: {_BY_STATUS.get(status, usual)}"
        case OSError() | errors.HFValidationError():  # such as a full disk
            return f"could not be downloaded: {one_line(error)}"
    cause = one_line(error) or type(error).__name__
    return f"is neither a folder nor wholly in the cache, and the Hub cannot be reached ({cause}): check the connection"
