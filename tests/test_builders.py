import functools
import hashlib
import http.server
import importlib.util
import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import threading
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import tensorflow_datasets as tfds

from simid_jax import InputError
from simid_jax.captures.pictures import read_picture
from simid_jax.data import labelling
from tfds_builders import Folder, WiPer81, Xrf55, snapshots, wi_per81_files, xrf55_files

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
    assert "(it holds NaN or infinite values): scene1/03_01_01.npy" in done.stderr
    assert "lacks 37,435 recordings" in done.stderr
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
        (served / name).unlink()
        WiPer81(data_dir=tmp_path / "tfds").download_and_prepare(**mode("REUSE_CACHE_IF_EXISTS"))
        with pytest.raises(InputError, match="cannot download"):
            WiPer81(data_dir=tmp_path / "tfds").download_and_prepare(**mode("FORCE_REDOWNLOAD"))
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
    own_folder, options, tmp_path, monkeypatch
):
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


def test_entries_have_the_take(options, tmp_path):
    entries = prepared(Folder, tmp_path, **options).entries()
    assert [entry.take for entry in entries] == ["1", "2", "3"] * 4


@pytest.fixture
def options(own_folder):
    return {"source": str(own_folder), "pattern": "{person}/{action}{take}.npy", "time_axis": 0}


def contents(examples):
    return [(example["file"].decode(), float(example["csi"].sum())) for example in examples]


def add_first_person(own_folder):
    """Moves every other recording to a later row."""
    save(own_folder / "0/Walk1.npy", np.random.default_rng(2).random((30, 6)))


def shards(builder):
    return sorted(Path(builder.data_dir).glob("*.array_record-*"))


PREPARES_TWICE_AND_IS_KILLED = """
import json, os, sys, numpy, tfds_builders
options = json.loads(sys.argv[1])
for take in (7, 8, 9):
    numpy.save(f"{options['source']}/07/Run{take}.npy", numpy.eye(9))
    if take == 9:
        tfds_builders.snapshots.publish = lambda *_: os.kill(os.getpid(), 9)
    tfds_builders.Folder(**options).download_and_prepare()
"""


def test_an_opened_data_set_is_fixed_while_another_process_prepares(options, tmp_path):
    builder = prepared(Folder, tmp_path, **options)
    entries, expected = builder.entries(), contents(builder.as_data_source("recordings"))
    unread, pickled = builder.as_data_source("recordings"), pickle.dumps(builder)
    arguments = json.dumps(options | {"data_dir": str(tmp_path / "tfds")})
    done = subprocess.run(
        [sys.executable, "-c", PREPARES_TWICE_AND_IS_KILLED, arguments],
        cwd=Path(__file__).parents[1],
    )
    assert done.returncode == -signal.SIGKILL
    assert len(shards(builder)) == 3  # Ours, the current one, and the unfinished one.
    assert len(Folder(data_dir=tmp_path / "tfds", **options).entries()) == 14
    assert builder.entries() == pickle.loads(pickled).entries() == entries
    assert contents(unread) == contents(builder.examples(np.arange(12))) == expected

    copy = pickle.loads(pickle.dumps(unread))
    del builder, unread
    newest = prepared(Folder, tmp_path, **options)
    assert len(newest.entries()) == 15 and len(shards(newest)) == 2
    assert contents(copy) == expected
    del copy
    assert len(shards(prepared(Folder, tmp_path, **options))) == 1


@pytest.mark.parametrize("step", ["Snapshot", "_read_metadata", "_check_shards"])
def test_labels_and_shards_agree_when_a_rebuild_lands_while_opening(
    own_folder, options, tmp_path, monkeypatch, step
):
    prepared(Folder, tmp_path, **options)

    def after_a_rebuild(*arguments):
        monkeypatch.undo()
        add_first_person(own_folder)
        prepared(Folder, tmp_path, **options)
        return getattr(snapshots, step)(*arguments)

    monkeypatch.setattr(snapshots, step, after_a_rebuild)
    builder = Folder(data_dir=tmp_path / "tfds", **options)
    files = [file for file, _ in contents(builder.as_data_source("recordings"))]
    assert files == [entry.file for entry in builder.entries()] and len(files) == 13


def test_a_crash_just_after_the_switch_leaves_the_new_labels(
    own_folder, options, tmp_path, monkeypatch
):
    path = prepared(Folder, tmp_path, **options).data_path
    add_first_person(own_folder)
    monkeypatch.setattr(type(path), "replace", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        prepared(Folder, tmp_path, **options)
    builder = Folder(data_dir=tmp_path / "tfds", **options)
    assert len(builder.entries()) == len(builder.as_data_source("recordings")) == 13


def test_data_of_the_first_release_is_a_snapshot_too(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "stored/format1.tar.xz", tmp_path, filter="data")
    old = prepared(Xrf55, tmp_path)
    write_xrf55(tmp_path / "source", "simid")
    (note := old.data_path / "missing.txt").write_text("of the former data")
    assert len(prepared(Xrf55, tmp_path, source=str(tmp_path / "source")).table()) == 5
    (example,) = old.as_data_source("cp_train")
    assert example["amplitude"].mean() < 1 and not note.exists()
    plain = tfds.builder_from_directory(old.data_dir)
    assert plain.as_data_source("recordings")[0]["amplitude"].mean() > 20
    assert len(plain.info.metadata["labels"]) == 5


def test_many_shards_keep_few_files_open(own_folder, options, tmp_path, monkeypatch):
    for take in range(100):
        save(own_folder / f"dee/Run{take}.npy", np.eye(3))
    usual = Folder._shards
    monkeypatch.setattr(Folder, "_shards", lambda *arguments: usual(*arguments[:3], size=1))
    builder = prepared(Folder, tmp_path, **options)
    source, before = builder.as_data_source("recordings"), len(os.listdir("/dev/fd"))
    assert len(contents(source)) == len(shards(builder)) == 112
    assert len(os.listdir("/dev/fd")) - before < 50


@pytest.mark.parametrize("name", ["*.array_record-*", "metadata.json", "dataset_info.json"])
@pytest.mark.parametrize("kept_bytes", [None, 0, 100])
def test_damaged_data_is_prepared_again_or_named(own_folder, options, tmp_path, name, kept_bytes):
    def damage(builder):
        (path,) = Path(builder.data_dir).glob(name)
        if kept_bytes is None:
            path.unlink()
        else:
            os.truncate(path, kept_bytes)

    expected = contents(prepared(Folder, tmp_path, **options).as_data_source("recordings"))
    damage(prepared(Folder, tmp_path, **options))
    builder = prepared(Folder, tmp_path, **options)
    assert contents(builder.as_data_source("recordings")) == expected
    damage(builder)
    shutil.rmtree(own_folder)
    with pytest.raises(InputError, match=r"1\.0\.0.* (damaged|missing).* is not a folder$"):
        prepared(Folder, tmp_path, **options)


def test_a_shard_with_wrong_bytes_is_named(options, tmp_path):
    builder = prepared(Folder, tmp_path, **options)
    with open(shard := shards(builder)[0], "r+b") as file:
        file.seek(500)
        file.write(bytes(50))
    with pytest.raises(InputError, match=f"^cannot read {shard}.* again$"):
        list(builder.as_data_source("recordings"))


def test_a_full_disk_gives_one_line_and_keeps_the_former_data(own_folder, options, tmp_path):
    former = shards(builder := prepared(Folder, tmp_path, **options))
    add_first_person(own_folder)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"^cannot write .*too large$"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
            builder.download_and_prepare()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert shards(builder) == former and len(builder.entries()) == 12


@pytest.mark.parametrize("labels", ["pattern", "manifest", "manifest that goes too", "xrf55"])
def test_an_emptied_source_works_as_a_deleted_one(own_folder, options, tmp_path, labels):
    kind, manifest = Folder, own_folder / "labels.csv"
    if labels == "xrf55":
        write_xrf55(own_folder, "simid")
        kind, options = Xrf55, {"source": str(own_folder)}
    elif labels != "pattern":
        manifest.write_text("file,person\nbob/Walk1.npy,bob\n")
        options = {"manifest": str(manifest), "time_axis": 0}
    expected = prepared(kind, tmp_path, **options).metadata
    for path in own_folder.rglob("*" if labels == "manifest that goes too" else "*.npy"):
        if path.is_file():
            path.unlink()
    assert prepared(kind, tmp_path, **options).metadata == expected
    with pytest.raises(InputError, match=r"^(pattern|manifest|source)="):
        prepared(kind, tmp_path / "elsewhere", **options)


@pytest.mark.parametrize("name", ["FORCE_REDOWNLOAD", "REUSE_CACHE_IF_EXISTS"])
def test_a_forced_preparation_reads_the_source_again(own_folder, options, tmp_path, name):
    builder, path = prepared(Folder, tmp_path, **options), own_folder / "07/Walk1.npy"
    status, before = path.stat(), builder.as_data_source("recordings")
    save(path, -np.load(path))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    builder.download_and_prepare()
    assert contents(builder.as_data_source("recordings")) == contents(before)
    builder.download_and_prepare(**mode(name))
    assert contents(builder.as_data_source("recordings"))[0][1] == -contents(before)[0][1]


@pytest.mark.skipif(bool(importlib.util.find_spec("tensorflow")), reason="TensorFlow is installed")
def test_what_needs_tensorflow_says_so(options, tmp_path):
    builder = prepared(Folder, tmp_path, **options)
    for attempt in (
        lambda: Folder(data_dir=tmp_path / "other", file_format="tfrecord", **options),
        lambda: builder.download_and_prepare(file_format="tfrecord"),
        lambda: tfds.load("folder", data_dir=tmp_path / "tfds", builder_kwargs=options),
    ):
        with pytest.raises(InputError, match=r"tfrecord .*TensorFlow"):
            attempt()


def test_views_are_sliced_added_and_listed_like_any_split(tmp_path):
    write_xrf55(tmp_path / "source", "simid")
    builder = prepared(Xrf55, tmp_path, source=str(tmp_path / "source"))

    def people(source):
        return [example["person"] for example in pickle.loads(pickle.dumps(source))]

    for split, expected in {
        "ca_train[:67%]": [1, 12],
        "ca_train[-2:]": [12, 21],
        "cpcs_test+cp_train[1:]+recordings[:1]": [31, 2, 12, 1],
        "all": [1, 2, 12, 21, 31],
    }.items():
        assert people(builder.as_data_source(split)) == expected
        assert builder.info.splits[split].num_examples == len(expected)
    halves = builder.as_data_source(tfds.even_splits("ca_train", 2))
    assert [people(half) for half in halves] == [[1, 12], [21]]
    assert people(builder.as_data_source({"test": "cpcs_test"})["test"]) == [31]
    with pytest.raises(ValueError, match=r"Unknown split 'cp_tran'.*cp_train"):
        builder.as_data_source("cp_tran")


@pytest.mark.parametrize(
    ("folders", "person", "expected"),
    [
        (["Raw_dataset/WiFi", "Raw_dataset/RFID"], 5, {1: "Raw_dataset/WiFi"}),
        (["Scene3/Raw_dataset/WiFi"], 5, {3: "Scene3/Raw_dataset/WiFi"}),
        (["Raw_dataset/WiFi", "scene2"], 5, {1: "Raw_dataset/WiFi", 2: "scene2"}),
        (["Raw_dataset/WiFi", "scene1"], 5, {1: "scene1"}),
        (["a/Raw_dataset/WiFi", "b/Raw_dataset/WiFi"], 5, "both name no scene"),
        (["Raw_dataset/WiFi"], 31, "not in scene 1"),
        (["train_data/WiFi"], 5, "has no PP_AA_RR"),
    ],
)
def test_xrf55_without_a_scene_folder_is_scene_1(tmp_path, folders, person, expected):
    for folder in folders:
        save(tmp_path / folder / f"{person:02}_01_01.npy", np.ones(1))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            xrf55_files.find_files(str(tmp_path))
        return
    found = xrf55_files.find_files(str(tmp_path))
    assert {labels[0]: Path(file.path).parent for labels, file in found.items()} == {
        scene: tmp_path / folder for scene, folder in expected.items()
    }
