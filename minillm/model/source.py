"""Where a model was loaded from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Source:
    """What names a model in a result, and what `save` writes beside its weights."""

    name: str  # as the user gave it
    folder: Path | None  # of the weights, or of an adapter's base; None for a model that was in memory
    config: Mapping[str, Any] = field(repr=False)  # the values of config.json
    tokenizer_files: Mapping[str, Path | bytes] = field(repr=False)  # by name: where each lies, or its contents
    revision: str | None = None
    adapter: Path | None = None  # the folder of an adapter that is merged in
    base: str | None = None  # the name of the model that it is merged into

    @property
    def config_origin(self) -> str:
        """What messages call the config."""
        return str(self.folder / "config.json") if self.folder else f"the config of {self.name}"

    @property
    def labels(self) -> dict[str, str]:
        """What tells this model from others of its name, as far as it has a revision or a base."""
        return {key: value for key, value in {"revision": self.revision, "base": self.base}.items() if value}
