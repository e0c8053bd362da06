"""Finds XRF55's Wi-Fi files in the Kaggle zip files, their unpacked folders, or SimID's folders."""

import itertools
import re
import zipfile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from simid_jax.captures.arrays import ZIP_ERRORS, read_member, read_npy
from simid_jax.captures.reading import read_bytes
from simid_jax.data.labelling import files_under
from simid_jax.data.protocols import XRF55_ONE_PERSON_ACTIONS, XRF55_PEOPLE, XRF55_TAKES
from simid_jax.errors import InputError
from tfds_builders.base import stamp

Labels = tuple[int, int, int, int]
"""Scene, person, action and take."""

_NAME = re.compile(r"(\d+)_(\d+)_(\d+)\.npy")
_SCENE = re.compile(r"scene[ _]?([1-4])(_part\d)?(_filtered)?")


class File(NamedTuple):
    path: str
    in_filtered_folder: bool
    archive: zipfile.ZipFile | None = None

    def __str__(self) -> str:
        return f"{self.archive.filename}:{self.path}" if self.archive else self.path

    def stamp(self) -> object:
        return self.archive.getinfo(self.path).CRC if self.archive else stamp(self.path)

    def read(self) -> np.ndarray:
        return read_npy(
            read_member(self.archive, self.path) if self.archive else read_bytes(self.path)
        )


def expected_labels() -> list[Labels]:
    """All 37,440 recordings of one-person actions."""
    takes = range(1, XRF55_TAKES + 1)
    return [
        (scene, person, action, take)
        for scene, people in XRF55_PEOPLE.items()
        for person, action, take in itertools.product(people, XRF55_ONE_PERSON_ACTIONS, takes)
    ]


def name_of(labels: Labels) -> str:
    return "scene{}/{:02}_{:02}_{:02}.npy".format(*labels)


def _identify(path: str) -> tuple[Labels, bool] | None:
    """A file counts only directly in a scene's folder, or in its `WiFi` folder."""
    *folders, name = PurePosixPath(path.casefold().replace("\\", "/")).parts
    if folders and folders[-1] in ("wifi", "wi-fi"):
        folders.pop()
    numbers, scene = _NAME.fullmatch(name), _SCENE.fullmatch(folders[-1] if folders else "")
    if not numbers or not scene:
        return None
    return (int(scene[1]), int(numbers[1]), int(numbers[2]), int(numbers[3])), bool(scene[3])


def find_files(source: str) -> dict[Labels, File]:
    """`source` is a folder, a zip file, or several with commas. Unfiltered copies come first."""
    candidates: list[tuple[str, zipfile.ZipFile | None]] = []
    for root in (Path(part).expanduser().absolute() for part in source.split(",")):
        for path in [root] if root.is_file() else files_under(root, ("rfid", "mmwave")):
            if path.suffix.casefold() != ".zip":
                candidates.append((str(path), None))
                continue
            try:
                archive = zipfile.ZipFile(path)
            except ZIP_ERRORS as error:
                raise InputError(f"{path} is a damaged or unfinished zip file") from error
            candidates += [(name, archive) for name in archive.namelist() if name.strip("/.")]
    found: dict[Labels, File] = {}
    for name, container in candidates:
        if identified := _identify(name):
            labels, file = identified[0], File(name, identified[1], container)
            found[labels] = min(found.get(labels, file), file, key=lambda f: (f[1], bool(f[2])))
    if not found:
        raise InputError(f"--source={source} has no PP_AA_RR.npy in a SceneN/WiFi or sceneN folder")
    return dict(sorted(found.items()))
