"""Any data source to augmented, class-balanced batches for every rank of a PyTorch job."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from feedline.contract.hooks import BUILT_IN as _BUILT_IN
from feedline.contract.hooks import hookimpl
from feedline.core.errors import (
    CheckpointError,
    FeedlineError,
    FeedlineWarning,
    PluginError,
    SampleError,
    ShardError,
    UsageError,
)
from feedline.core.version import __version__

if TYPE_CHECKING:
    from feedline.contract.bases import Codec, Source, Stage, Upstream
    from feedline.contract.encoded import Encoded
    from feedline.contract.fields import Field
    from feedline.contract.registry import register, unregister
    from feedline.contract.values.functions import per_sample
    from feedline.core.batch import Batch, Sample
    from feedline.core.compact import Ragged
    from feedline.integrations.make_trainer import make_trainer
    from feedline.integrations.models import average_views, features
    from feedline.maps.stitch import stitch
    from feedline.pipelines.entry import concat, join, mix, open, source, verify
    from feedline.pipelines.loader.loader import Loader
    from feedline.pipelines.pipeline import Pipeline
    from feedline.pipelines.recipes import load
    from feedline.pipelines.stream import Stream, stream
    from feedline.plugins.sources.words.vocabulary import save_word_positions
    from feedline.plugins.stages.geometry.warping import geometric
    from feedline.sheets import preview
    from feedline.storage.blocks import BlockStore
    from feedline.storage.members import Members

__all__ = [
    "Batch",
    "BlockStore",
    "CheckpointError",
    "Codec",
    "Encoded",
    "FeedlineError",
    "FeedlineWarning",
    "Field",
    "Loader",
    "Members",
    "Pipeline",
    "PluginError",
    "Ragged",
    "Sample",
    "SampleError",
    "ShardError",
    "Source",
    "Stage",
    "Stream",
    "Upstream",
    "UsageError",
    "__version__",
    "average_views",
    "concat",
    "features",
    "geometric",
    "hookimpl",
    "join",
    "load",
    "make_trainer",
    "mix",
    "open",
    "per_sample",
    "preview",
    "register",
    "save_word_positions",
    "source",
    "stitch",
    "stream",
    "unregister",
    "verify",
]

_BUILT_IN.append("feedline.plugins.builtin")

# Loaded on first use, since pipelines bring in numba and a plugin needs only `hookimpl`.
_HOMES = {
    "contract.bases": ("Codec", "Source", "Stage", "Upstream"),
    "contract.fields": ("Field",),
    "core.batch": ("Batch", "Sample"),
    "contract.encoded": ("Encoded",),
    "pipelines.recipes": ("load",),
    "pipelines.entry": ("concat", "join", "mix", "open", "source", "verify"),
    "integrations.make_trainer": ("make_trainer",),
    "pipelines.loader.loader": ("Loader",),
    "integrations.models": ("average_views", "features"),
    "pipelines.pipeline": ("Pipeline",),
    "maps.stitch": ("stitch",),
    "pipelines.stream": ("Stream", "stream"),
    "contract.values.functions": ("per_sample",),
    "contract.registry": ("register", "unregister"),
    "plugins.sources.words.vocabulary": ("save_word_positions",),
    "plugins.stages.geometry.warping": ("geometric",),
    "sheets": ("preview",),
    "storage.blocks": ("BlockStore",),
    "storage.members": ("Members",),
    "core.compact": ("Ragged",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"feedline.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
