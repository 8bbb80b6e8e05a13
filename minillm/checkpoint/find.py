"""From the name that a user gives to a folder."""

import difflib
import os
import re
from pathlib import Path

from minillm.checkpoint import hub
from minillm.checkpoint.files import ADAPTER_CONFIG
from minillm.errors import MinillmError

# weights/ here, or in the clone that minillm runs from.
_WEIGHTS_FOLDERS = (Path("weights"), Path(__file__).parents[2] / "weights")


def find(
    name: str | Path, revision: str | None, *, weights: bool = True, tokenizer: bool = True, as_adapter: bool = False
) -> Path:
    """Return a checkpoint's folder: `name` itself, or weights/NAME, or a download from the Hub.

    `weights` and `tokenizer` say which files a download must fetch. With `as_adapter`, the weights are an adapter's
    even if whole ones lie beside it.
    """
    if not str(name).strip():
        raise MinillmError("the model's name is empty: give a folder, a name under weights/, or a Hub id")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    for folder in (path, *(weights_folder / path for weights_folder in _WEIGHTS_FOLDERS)):
        if folder.is_dir():
            if revision is not None:
                advice = ": for that of its base, give `base` as OWNER/NAME@REVISION"
                advice = advice if (folder / ADAPTER_CONFIG).exists() else ""
                raise MinillmError(f"{folder} is a local folder, and only a Hub model has revisions{advice}")
            return folder.resolve()
        if folder.is_symlink() and not folder.exists():
            raise MinillmError(f"{folder} is a link to {folder.readlink()}, which does not exist")
    if path.is_file():
        raise MinillmError(f"{path} is a file: give the folder that holds config.json and the safetensors files")

    if address := re.match(r"https?://(?:huggingface|hf)\.co/([^/]+/[^/?#]+)", str(name)):
        raise MinillmError(f"{name} is a model's page: give its Hub id, {address[1]}")
    owner = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name) if isinstance(name, str) else None
    if owner and owner[1] != "weights" and not path.parent.is_dir():
        return hub.fetch(owner[0], revision, weights=weights, tokenizer=tokenizer, as_adapter=as_adapter)
    raise MinillmError(f"there is no folder {str(name)!r}{_advice(path)}")


def _advice(path: Path) -> str:
    bare = len(path.parts) == 1
    places = [path.parent, *(_WEIGHTS_FOLDERS if bare else ())]
    nearby = {each.name: each for place in places for each in place.glob("*/")}
    if close := difflib.get_close_matches(path.name, nearby, n=1):
        return f"; did you mean {nearby[close[0]]}?"
    return ", here or under weights/; a Hub id has the form OWNER/NAME" if bare else ""
