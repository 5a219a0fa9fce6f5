"""The method of a pipeline that writes it to shards."""

import os
from collections.abc import Mapping
from typing import Any, Literal, Self, TypedDict, Unpack, overload

from feedline.pipelines.nodes.starting import from_name
from feedline.pipelines.released import continues_as_twin
from feedline.pipelines.sequencing import Sequencing
from feedline.pipelines.writing.claiming import destination
from feedline.pipelines.writing.job import Division, write_pipeline


class WriteOptions(TypedDict, total=False):
    """The arguments of ``write`` that have no bearing on the type of its result."""

    codecs: Mapping[str, str] | None
    workers: int | None
    overwrite: bool
    append: bool
    executor: Literal["ray"] | None
    ray_options: Mapping[str, Any] | None
    storage_options: Mapping[str, Any] | None
    timeout: float | None


class Storing(Sequencing):
    __slots__ = ()

    @overload
    def write(
        self,
        dest: str | os.PathLike[str],
        samples_per_shard: int | None = ...,
        *,
        part: None = ...,
        **options: Unpack[WriteOptions],
    ) -> Self: ...

    @overload
    def write(
        self,
        dest: str | os.PathLike[str],
        samples_per_shard: int | None = ...,
        *,
        part: tuple[int, int] | Literal["auto"] | None,
        **options: Unpack[WriteOptions],
    ) -> Self | None: ...

    @continues_as_twin
    def write(
        self,
        dest: str | os.PathLike[str],
        samples_per_shard: int | None = None,
        *,
        codecs: Mapping[str, str] | None = None,
        workers: int | None = None,
        overwrite: bool = False,
        append: bool = False,
        part: tuple[int, int] | Literal["auto"] | None = None,
        executor: Literal["ray"] | None = None,
        ray_options: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Self | None:
        """Write epoch 0, in order, as WebDataset shards.

        The bytes are the same however the work is divided. After a kill or damage, the same call
        keeps the good shards and writes the rest. A half-written set cannot be opened.

        By default each field gets a codec that gives its values back exactly. Values that are still
        files, such as the JPEG and PNG files of ``image_folder``, go in untouched, unless a stage
        may have changed them or ``codecs`` names another codec for them.

        Args:
            dest: A folder, or its URL in an object store. Without ``overwrite`` or ``append`` it
                must be new, be empty, or hold this same pipeline's output.
            samples_per_shard: By default, as many as make shards of about 128 MB.
            codecs: ``{field: codec}``, with codecs such as ``"png"``, ``"npy.gz"``,
                ``"jpg(quality=90)"`` or ``"npy.zst(level=9)"``. A value that the codec would change
                is refused, unless the codec is lossy, as ``jpg`` is. A plugin's codec that does not
                say what it holds is only tried on the first value, and a change is a warning.
            workers: How many threads write shards; 0 writes on this thread. By default, this rank's
                share of the cores, up to 8, if all the pipeline's code is thread-safe, and
                otherwise 0. With Ray, the number of tasks.
            overwrite: Whether to replace another shard set in ``dest``. Only that set's own files
                are removed.
            append: Whether to add these samples to the set in ``dest`` as new shards, if there is
                one. Their fields, dtypes, fixed shapes and class names must agree with it. The set
                opens as it was until the append is finished, and the same call again adds nothing.
            part: ``(i, n)`` writes only part i of n, counted from 0, so that n processes that see
                the same ``dest`` share the work. ``"auto"`` takes both numbers from torchrun, srun
                or mpirun, else from a Slurm array. It goes with neither ``overwrite`` nor
                ``executor``.
            executor: ``"ray"`` writes on a Ray cluster, and needs the ``ray`` extra.
            ray_options: What each Ray task asks for, as in ``ray.remote``: ``{"num_gpus": 1}``,
                ``{"memory": 2**33}`` or ``{"runtime_env": {"env_vars": {"NAME": "value"}}}``.
            storage_options: Passed to fsspec for a remote store, such as credentials or an
                endpoint.
            timeout: How many seconds a remote store may fail or stay silent, retries included. By
                default ``FEEDLINE_TIMEOUT``, else 60.

        Returns:
            The set as it stood after this write, as ``fl.open`` gives it. With ``part``, None while
            other parts are missing.

        Raises:
            ShardError: If ``dest`` holds something else, is a folder that this pipeline reads, or
                cannot be written to.
            SampleError: If a sample cannot be read, or a value cannot be stored with its codec.
            UsageError: If ``codecs`` names an unknown field or codec, or arguments conflict.

        Example:
            >>> data = fl.source("gaussian", size=10, as_image=True)
            >>> shards = data.write("train", codecs={"image": "jpg(quality=90)"})
            >>> len(shards), shards[0]["image"].shape
            (10, (3, 32, 32))
        """
        folder, division = (
            destination(dest, storage_options, timeout),
            Division(part, executor, workers, ray_options),
        )
        settings = samples_per_shard, codecs or {}, overwrite, append, division
        if (version := write_pipeline(self._node, self._lineage, folder, *settings)) is None:
            return None
        arguments = {"path": dest, "storage_options": storage_options, "timeout": timeout}
        opened = from_name("shards", arguments | {"version": version})
        return type(self)(opened.node, opened.lineage)
