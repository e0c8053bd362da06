"""Preparing files of XRF55's size, with reading and writing."""

import concurrent.futures
import importlib.util
import itertools
import os
import tempfile
from pathlib import Path

import numpy as np
import scipy.signal

from benchmarks.sheet import Sheet
from simid_jax.captures.numpy_files import read_npy
from simid_jax.inputs.preprocessing import XRF55

_ACTIONS, _TAKES = 12, 20


def _row_by_row(path: Path, out: Path) -> None:
    numerator, denominator = scipy.signal.butter(2, 0.02)
    rows = [scipy.signal.filtfilt(numerator, denominator, row, padlen=8) for row in np.load(path)]
    np.save(out / path.name, rows)


def _one_product(path: Path, out: Path) -> None:
    np.save(out / path.name, XRF55.smooth(read_npy(path.read_bytes()).T))


def preparation(sheet: Sheet) -> None:
    """The authors use a thread for each core, and so does our baseline of their way."""
    work, random = "Preparing one file", np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        scene = Path(directory, "scene1")
        scene.mkdir()
        for action, take in itertools.product(range(1, _ACTIONS + 1), range(1, _TAKES + 1)):
            np.save(scene / f"01_{action:02}_{take:02}.npy", random.random((270, 1000)))
        paths = sorted(scene.iterdir())

        def each_file(function: object, paths: list[Path]) -> None:
            with (
                tempfile.TemporaryDirectory() as out,
                concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool,
            ):
                list(pool.map(function, paths, itertools.repeat(Path(out))))  # type: ignore[arg-type]

        def through_tfds() -> None:
            from tfds_builders import Xrf55

            with tempfile.TemporaryDirectory() as out:
                Xrf55(source=str(scene), data_dir=out).download_and_prepare()

        some = paths[: len(paths) // 5]
        theirs = sheet.measure(
            work, "Row by row, as published", lambda: each_file(_row_by_row, some), len(some)
        )
        if importlib.util.find_spec("tensorflow_datasets"):
            ours = sheet.measure(work, "The xrf55 builder", through_tfds, len(paths))
        else:
            side = "Our filter, to .npy files for want of TFDS"
            ours = sheet.measure(work, side, lambda: each_file(_one_product, paths), len(paths))
    sheet.compare(theirs, ours, "we compute and store 1/8 of the samples")
