"""What the tests of the builders share."""

import zipfile

import numpy as np
import scipy.signal
import tensorflow_datasets as tfds

XRF55_FILES = [
    (1, 1, 1, 1),
    (1, 2, 12, 1),
    (1, 12, 1, 2),
    (1, 21, 1, 1),
    (1, 1, 16, 1),
    (2, 31, 1, 1),
]


def amplitudes(*seed):
    return 20 + np.random.default_rng(seed).random((270, 1000))


def filtered(*seed):
    return scipy.signal.filtfilt(*scipy.signal.butter(2, 0.02), amplitudes(*seed), padlen=8)


def mode(name):
    return {"download_config": tfds.download.DownloadConfig(download_mode=tfds.GenerateMode[name])}


def write_xrf55(root, layout):
    for labels in XRF55_FILES:
        scene, name = labels[0], "{:02}_{:02}_{:02}.npy".format(*labels[1:])
        if layout in ("kaggle", "zip"):
            folder = (
                "Scene1_part2" if scene == 1 and labels[1] >= 12 else f"Scene{scene}/Scene{scene}"
            )
            save(root / folder / "WiFi" / name, amplitudes(*labels))
            save(root / folder / "RFID" / name, amplitudes(0))
            save(root / folder / "mmWave" / name, np.ones(3))
        else:
            folder = f"scene{scene}" + "_filtered" * (layout == "filtered")
            save(
                root / folder / name.replace("0", ""),
                (amplitudes if layout == "simid" else filtered)(*labels),
            )
    if layout == "zip":
        for part, folders in (("part1", "Scene?/**/*.npy"), ("part2", "Scene1_part2/**/*.npy")):
            with zipfile.ZipFile(root / f"{part}.zip", "w") as archive:
                for path in list(root.glob(folders)):
                    archive.write(path, path.relative_to(root))
                    path.unlink()


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array)


def prepared(kind, tmp_path, **options):
    builder = kind(data_dir=tmp_path / "tfds", **options)
    builder.download_and_prepare()
    return builder
