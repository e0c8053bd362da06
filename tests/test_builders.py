import functools
import hashlib
import http.server
import json
import sys
import threading
import unicodedata
import zipfile

import numpy as np
import pytest
import scipy.signal
import tensorflow_datasets as tfds

from simid_jax import InputError
from simid_jax.captures.pictures import read_picture
from simid_jax.data import labelling
from tfds_builders import Folder, WiPer81, Xrf55, wi_per81_files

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


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array)


def prepared(kind, tmp_path, **options):
    builder = kind(data_dir=tmp_path / "tfds", **options)
    builder.download_and_prepare()
    return builder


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


@pytest.mark.parametrize("layout", ["kaggle", "zip", "simid", "filtered", "filtered in place"])
def test_every_xrf55_layout_gives_the_signal_filtered_once(tmp_path, layout):
    write_xrf55(tmp_path / "source", layout)
    builder = prepared(Xrf55, tmp_path, source=str(tmp_path / "source"))
    examples = list(builder.as_data_source("recordings"))
    assert len(examples) == 5 and len(builder.missing()) == 37_440 - 5
    for example in examples:
        labels = [example[name] for name in ("scene", "person", "action", "take")]
        expected = filtered(*labels).T[[*range(0, 1000, 8), 999]]
        np.testing.assert_allclose(example["amplitude"], expected, rtol=1e-6)


def test_xrf55_views_raw_config_and_missing_files(tmp_path, simid):
    write_xrf55(tmp_path / "source", "simid")
    save(tmp_path / "source/scene1/03_01_01.npy", np.nan * amplitudes(0))
    done = simid("prepare", "--dataset=xrf55", "--source=source", "--data_dir=tfds", "--json")
    assert "03_01_01.npy: it holds NaN" in done.stderr and "lacks 37,435 recordings" in done.stderr
    assert (
        "scene1/03_01_01.npy\n"
        in (tmp_path / json.loads(done.stdout)["path"] / "missing.txt").read_text()
    )
    for view, people in {
        "cp_train": [1, 2, 12],
        "ca_train": [1, 12, 21],
        "cpcs_test": [31],
    }.items():
        source = tfds.data_source(
            "xrf55", split=view, data_dir=tmp_path / "tfds", builder_kwargs={"source": None}
        )
        assert [example["person"] for example in source] == people
    raw = prepared(Xrf55, tmp_path, source="source", config="raw").as_data_source("recordings")
    np.testing.assert_array_equal(raw[1]["amplitude"], amplitudes(1, 1, 16, 1).T)
    assert "tensorflow" not in sys.modules


def test_wi_per81_from_the_figshare_layout_as_the_published_pictures(shared, simid, tmp_path):
    published = shared / "data/wi-per81-published"
    done = simid(
        "prepare",
        "--dataset=wi_per81",
        f"--source={published}",
        "--data_dir=tfds",
        "--png_tree=png",
    )
    assert "lacks 158 captures" in done.stderr
    pictures = sorted(
        path.relative_to(published / "ImageData") for path in published.rglob("*.png")
    )
    assert pictures == sorted(
        path.relative_to(tmp_path / "png") for path in (tmp_path / "png").rglob("*.png")
    )
    for name in pictures:
        ours, theirs = (
            read_picture(root / name) for root in (tmp_path / "png", published / "ImageData")
        )
        assert np.abs(ours.astype(int) - theirs).max() <= 3
    example = prepared(
        WiPer81, tmp_path, source=str(published), config="amplitudes"
    ).as_data_source("D2t")[0]
    expected = np.loadtxt(
        published / "CSV/sanitized_amplitudes/IQR_amplitudes/00001mB.csv", delimiter=",", skiprows=1
    )
    assert (example["person"], example["window"], example["role"]) == (1, 4, b"probe")
    np.testing.assert_allclose(
        np.c_[example["iqr"], example["timestamps"]], expected[400:500], rtol=1e-15
    )


def test_the_checksums_are_those_of_the_published_captures(shared):
    files = (shared / "data/wi-per81/data").iterdir()
    actual = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    assert wi_per81_files.published_checksums() == actual


def test_wi_per81_downloads_and_checks(tmp_path, monkeypatch):
    values = np.zeros((1000, 128), int)
    values[:, 12:118] = np.random.default_rng(0).integers(-20, 20, (1000, 106))
    served, name = tmp_path / "served", "1700000000.5_00001mA.csv"
    served.mkdir()
    np.savetxt(served / name, np.c_[values, 1.7e9 + np.arange(1000) / 64], "%.17g", ";", ";\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    checksums = {name: "0" * 64}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(wi_per81_files, "BASE_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(wi_per81_files, "published_checksums", lambda: checksums)
        with pytest.raises(InputError, match="checksum"):
            prepared(WiPer81, tmp_path)
        assert not list(tmp_path.glob("tfds/**/*.csv"))
        checksums[name] = hashlib.sha256((served / name).read_bytes()).hexdigest()
        example = prepared(WiPer81, tmp_path).as_data_source("D1")[0]
        server.shutdown()
    np.testing.assert_array_equal(example["csi"][:, 0], values[:100, 12:14])
    assert example["timestamps"][1] == 1.7e9 + 1 / 64


@pytest.fixture
def own_folder(tmp_path):
    random = np.random.default_rng(0)
    for person in ("Ann", "bob", "07", "dee"):
        for take in range(1, 4):
            save(tmp_path / f"own/{person}/Walk{take}.npy", random.random((40 + take, 6)))
    return tmp_path / "own"


def test_prepared_data_follows_the_source_and_survives_a_failed_rebuild(
    own_folder, tmp_path, monkeypatch
):
    options = {"source": str(own_folder), "pattern": "{person}/{action}{take}.npy", "time_axis": 0}
    first = prepared(Folder, tmp_path, **options)
    assert prepared(Folder, tmp_path, **options | {"time_axis": 1}).entries()[0].packets == 6
    save(own_folder / "07/Walk1.npy", np.eye(9))
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "_make", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            prepared(Folder, tmp_path, **options)
    assert sorted(path.name for path in first.data_path.parent.glob("[!.]*")) == ["1.0.0"]
    assert Folder(data_dir=tmp_path / "tfds", **options).entries()[0].packets == 41
    assert prepared(Folder, tmp_path, **options).as_data_source("recordings")[0]["csi"].shape == (
        9,
        9,
        1,
    )


@pytest.mark.parametrize(
    "text",
    [
        "file,person\nAnn/Walk1.npy,Ann Lee\n",
        "\ufeffMy recordings\r\n\r\n PERSON ;Path;note\r\n;;\r\nAnn Lee;.\\ann\\walk1.npy;a, b\r\n",
    ],
)
def test_a_manifest_as_people_save_it(tmp_path, text):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    labels = labelling.from_manifest(tmp_path / "labels.csv", tmp_path, ["Ann/Walk1.npy"])
    assert labels == {"Ann/Walk1.npy": {"person": "Ann Lee"}}


def test_a_name_that_splits_two_ways_is_settled_by_the_others_or_refused():
    pattern, names = "{person}_{action}_{take}.npy", ["ann_sit_down_1.npy", "bob_lee_run_2.npy"]
    labels = labelling.from_pattern(pattern, [*names, "ann_run_12.npy"])
    assert [entry["person"] for entry in labels.values()] == ["ann", "bob_lee", "ann"]
    with pytest.raises(InputError, match="two ways"):
        labelling.from_pattern(pattern, names)


@pytest.mark.parametrize(("on_disk", "typed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_labels_match_paths_in_another_unicode_form(tmp_path, on_disk, typed):
    root = tmp_path / unicodedata.normalize(on_disk, "données")
    files = [unicodedata.normalize(on_disk, f"café/José_{take}.npy") for take in (1, 2)]
    for file in (*files, "notes.npy", "tfds/prepared.npy"):
        save(root / file, np.ones(1))
    text = f"file,person\nCAFÉ/José_1.npy,José\n{root / files[1]},José\n"
    (root / "labels.csv").write_text(unicodedata.normalize(typed, text))
    listed = labelling.labelled_files(None, None, str(root / "labels.csv"), str(root / "tfds"))
    assert listed == (root, {file: {"person": "José"} for file in files}, ["notes.npy"])
    pattern = unicodedata.normalize(typed, "café/{person}_*.npy")
    assert labelling.labelled_files(str(root), pattern, None).labels == listed.labels


def test_entries_have_the_take(own_folder, tmp_path):
    options = {"source": str(own_folder), "pattern": "{person}/{action}{take}.npy", "time_axis": 0}
    entries = prepared(Folder, tmp_path, **options).entries()
    assert [entry.take for entry in entries] == ["1", "2", "3"] * 4
