"""What the builders share: ArrayRecord shards, labels in the metadata, and safe rebuilding."""

import abc
import concurrent.futures
import contextlib
import functools
import hashlib
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from etils import epath
from tqdm import tqdm

from simid_jax.errors import InputError
from simid_jax.files import absolute, is_remote

Example = dict[str, Any]
SPLIT = "recordings"
_READ_AT_ONCE = 64

_log = logging.getLogger(__name__)


class _LocalInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """TFDS would ask its public bucket about every data set that is not yet prepared."""


class _UncompressedWriter(tfds.core.writer.ExampleWriter):
    """Compressing floats takes most of the preparation time, and saves a tenth of the space."""

    def write(self, path: epath.PathLike, examples: Iterable[tuple[Any, bytes]]) -> None:
        with contextlib.closing(
            ArrayRecordWriter(os.fspath(path), "group_size:1,uncompressed")
        ) as file:
            for _, serialised in examples:
                file.write(serialised)


def tensor(shape: tuple[int | None, ...], dtype: type, encoding: str = "bytes") -> Any:
    """TFDS's default encoding is slow, and rounds float64 to float32."""
    return tfds.features.Tensor(shape=shape, dtype=dtype, encoding=encoding)


def digest_of(parts: Iterable[object]) -> str:
    return hashlib.sha256("\n".join(map(repr, parts)).encode()).hexdigest()[:16]


def stamp(path: str | Path) -> tuple[int, int]:
    """Changes when the file does."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


class Builder(tfds.core.ShardBasedBuilder):
    """`GeneratorBasedBuilder` would import TensorFlow once a split passes 1000 MiB."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, *, data_dir: epath.PathLike | None = None, **kwargs: Any) -> None:
        kwargs["file_format"] = "array_record"
        super().__init__(data_dir=data_dir and os.fspath(absolute(data_dir)), **kwargs)

    @abc.abstractmethod
    def _features(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _source_digest(self) -> str | None:
        """Changes with the source. None where there is no source to compare with."""

    @property
    def metadata(self) -> dict[str, Any]:
        """Holds the labels in stored order, so that reading them touches no signal."""
        return self.info.metadata

    def _info(self) -> tfds.core.DatasetInfo:
        return _LocalInfo(
            builder=self,
            description=sys.modules[type(self).__module__].__doc__,
            features=tfds.features.FeaturesDict(self._features()),
            metadata=tfds.core.MetadataDict(),
            disable_shuffling=True,
        )

    def _example_writer(self) -> _UncompressedWriter:
        return _UncompressedWriter(self.info.file_format)

    def download_and_prepare(self, **kwargs: Any) -> None:
        """Builds, or builds again if the source has changed. The old copy stays until that succeeds."""
        digest = self._source_digest()
        if self.is_prepared() and digest in (None, self.metadata["source_digest"]):
            return
        config = kwargs.get("download_config") or tfds.download.DownloadConfig()
        kwargs["download_config"] = config.replace(try_download_gcs=False)
        path = self.data_path
        replaced = path.parent / f"replaced.{path.name}"
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = (
            contextlib.nullcontext()
            if is_remote(path)
            else filelock.FileLock(path.parent / ".lock")
        )
        with lock:
            for leftover in path.parent.glob("incomplete.*"):
                leftover.rmtree()
            if replaced.exists() and not path.exists():
                replaced.rename(path)
            replaced.rmtree(missing_ok=True)
            if path.exists():
                self.info.read_from_directory(path)
                if digest in (None, self.metadata["source_digest"]):
                    return
                _log.info("The source has changed, so %s is prepared again.", self.name)
                path.rename(replaced)
            try:
                self.metadata.clear()
                self.metadata.update(source_digest=digest, labels=[], left_out={})
                with contextlib.redirect_stdout(None):
                    super().download_and_prepare(**kwargs)
            except BaseException:
                if replaced.exists():
                    replaced.rename(path)
                raise
            replaced.rmtree(missing_ok=True)

    def _shards(
        self,
        items: Sequence[Any],
        make: Callable[[Any], tuple[Example, list[Any]] | None],
        size: int,
        threads: int | None = None,
    ) -> list[Callable[[], Iterator[tuple[int, Example]]]]:
        """TFDS holds one shard in memory. `make` gives an example and its labels, or None."""
        bar = tqdm(
            desc=f"Preparing {self.name}", total=len(items), unit="file", mininterval=2, delay=1
        )

        def shard(start: int) -> Iterator[tuple[int, Example]]:
            with concurrent.futures.ThreadPoolExecutor(
                threads or min(8, os.cpu_count() or 1)
            ) as pool:
                for index, made in enumerate(pool.map(make, items[start : start + size]), start):
                    bar.update()
                    if made:
                        self.metadata["labels"].append(made[1])
                        yield index, made[0]
            if start + size >= len(items):
                bar.close()
                if not self.metadata["labels"]:
                    raise InputError(min(self.metadata["left_out"].values()))

        return [functools.partial(shard, start) for start in range(0, len(items), size)]

    def examples(self, rows: np.ndarray, split: str = SPLIT) -> Iterator[Example]:
        """Reads a few at a time."""
        source = self.as_data_source(split)
        for start in range(0, len(rows), _READ_AT_ONCE):
            yield from source.__getitems__(rows[start : start + _READ_AT_ONCE].tolist())
