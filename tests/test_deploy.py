import concurrent.futures
import dataclasses
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors

import simid_jax
from simid_jax import Gallery, InputError
from simid_jax.deploy.model import TrainedModel
from simid_jax.models import to_linen


@pytest.fixture(scope="module")
def model(small_run):
    return simid_jax.load(small_run)


@pytest.fixture(scope="module")
def takes(small_signals):
    """[person, take] for the six people that the run has not seen."""
    return small_signals.reshape(18, 2, 6, 64, 90)[12:, 0]


@pytest.fixture
def gallery(model, takes, tmp_path):
    gallery = Gallery(model, tmp_path / "gallery")
    for name, own in zip(("Ann", "Bob", "Cy"), takes, strict=False):
        gallery.enroll(name, own[:1])
    return gallery


def test_enrolled_people_are_named_and_strangers_are_not(gallery, takes):
    known = [a.person for own in takes[:3] for a in gallery.identify(own[1:], closed_set=True)]
    assert np.mean(known == np.repeat(["Ann", "Bob", "Cy"], 5)) >= 0.6
    assert [a.person for a in gallery.identify(takes[:3, 0] + 0.01)] == ["Ann", "Bob", "Cy"]
    strangers = takes[3:].reshape(-1, 64, 90)
    assert np.mean([answer.person is None for answer in gallery.identify(strangers)]) >= 0.8
    assert all(answer.person for answer in gallery.identify(strangers, closed_set=True))
    loose, strict = (gallery.identify(takes[0, 1], false_accept_rate=r)[0] for r in (0.5, 0.001))
    assert loose.threshold < strict.threshold
    assert [score for _, score in loose.candidates] == sorted(
        (s for _, s in loose.candidates), reverse=True
    )


def test_the_default_threshold_on_real_captures(shared, simid):
    """People 41 to 60 are enrolled from capture A. People 61 to 81 are strangers."""
    source = shared / "data/wi-per81"
    simid(
        "train",
        "--dataset=wi_per81",
        f"--source={source}",
        "--protocol=unseen",
        "--shots=1",
        "--workdir=run",
    )

    def capture(person, letter):
        return next(source.glob(f"data/*_*0{person}?{letter}.csv"))

    gallery = Gallery("run", "people")
    for person in range(41, 61):
        gallery.enroll(str(person), capture(person, "A"))
    named = [answer.person for answer in gallery.identify([capture(p, "B") for p in range(41, 82)])]
    assert sum(name == str(person) for person, name in enumerate(named[:20], start=41)) >= 15
    assert sum(name is not None for name in named[20:]) <= 2


def test_a_long_capture_is_the_mean_of_its_windows(model, takes):
    joined, first, second = model.embed_recordings([np.concatenate(takes[0, :2]), *takes[0, :2]])
    np.testing.assert_allclose(joined, (first + second) / 2, atol=1e-4)


def test_adding_listing_and_removing(gallery, takes):
    gallery.enroll(" ann ", takes[0, :3])
    assert gallery.people() == {"Ann": 3, "Bob": 1, "Cy": 1}
    with pytest.raises(InputError, match="cannot be enrolled as both"):
        gallery.enroll("Dee", takes[1, :2])
    gallery.remove("ANN")
    assert gallery.identify(takes[0, 0], closed_set=True)[0].person != "Ann"
    assert gallery.people() == {"Bob": 1, "Cy": 1} and b"Ann" not in gallery.path.read_bytes()


def test_a_gallery_is_private_and_safe_under_two_writers(model, tmp_path):
    rows = np.random.default_rng(0).random((40, 1, model.module.encoder.features))

    def enroll(index):
        Gallery(model, tmp_path / "gallery").enroll_embeddings({f"person {index}": rows[index]})

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(enroll, range(40)))
    assert len(Gallery(model, tmp_path / "gallery").people()) == 40
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_a_gallery_refuses_another_model_and_another_file(gallery, model, takes, tmp_path):
    weights = {name: value + 1e-3 for name, value in model.trained.weights.items()}
    other = TrainedModel(model.config, dataclasses.replace(model.trained, weights=weights))
    with pytest.raises(InputError, match="another model"):
        Gallery(other, gallery.path).enroll("Dee", takes[3, 0])
    (tmp_path / "thesis").write_text("my work")
    with pytest.raises(InputError, match="not a gallery"):
        Gallery(model, tmp_path / "thesis").enroll("Dee", takes[3, 0])
    assert (tmp_path / "thesis").read_text() == "my work"


def test_without_calibration_it_asks_for_a_threshold(gallery, model, takes):
    uncalibrated = TrainedModel(model.config, dataclasses.replace(model.trained, calibration=None))
    with pytest.raises(InputError, match="--threshold, or --closed_set"):
        Gallery(uncalibrated, gallery.path).identify(takes[0, 1])
    assert (
        Gallery(uncalibrated, gallery.path).identify(takes[0, 1], threshold=-1e9)[0].person == "Ann"
    )


def test_the_commands_from_files_to_a_name(simid, small_run, takes):
    where = f"--workdir={small_run}", "--gallery=people"
    for name, recording in {
        "a1": takes[0, 0],
        "a2": takes[0, 0].T + 0.01,
        "b1": takes[1, 0],
        "x": takes[4, 0],
    }.items():
        np.save(name, recording)
    (
        simid("enroll", *where, "--person=Ann", "a1.npy"),
        simid("enroll", *where, "--person=Bob", "b1.npy"),
    )
    answers = json.loads(simid("identify", *where, "--json", "a2.npy", "x.npy").stdout)
    assert [(answer["file"], answer["person"]) for answer in answers] == [
        ("a2.npy", "Ann"),
        ("x.npy", None),
    ]
    simid("remove", *where, "--person=bob")
    assert json.loads(simid("list", *where, "--json").stdout) == [
        {"person": "Ann", "recordings": 1}
    ]


def test_the_module_the_pure_function_and_linen_agree(model, takes):
    windows = model.preprocessing.smooth(takes[0])
    expected = model.embed(windows)
    linen = to_linen(model.module)
    variables = linen.init(jax.random.key(0), windows)
    assert set(variables) == {"params", "batch_stats"}
    for embeddings in (
        jax.jit(lambda x: model.module(x))(windows),
        jax.jit(jax.vmap(model.apply, (None, 0)))(model.params, windows[:, None])[:, 0],
        jax.jit(linen.apply)(variables, windows),
    ):
        np.testing.assert_allclose(embeddings, expected, atol=1e-4)
    grads = jax.jit(jax.grad(lambda *both: model.apply(*both).sum(), (0, 1)))(model.params, windows)
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(grads))


def test_exports_work_without_this_package(simid, small_run, model, takes):
    for kind in ("stablehlo", "safetensors"):
        assert (
            simid(
                "export", f"--workdir={small_run}", f"--format={kind}", f"--out={kind}"
            ).returncode
            == 0
        )
    np.save("windows", windows := model.preprocessing.smooth(takes[0, :5]))
    program = (
        "import sys; sys.modules['simid_jax'] = sys.modules['flax'] = None; import jax, numpy as np;"
        "exported = jax.export.deserialize(bytearray(open('stablehlo', 'rb').read()));"
        "assert exported.platforms == ('cpu', 'cuda', 'tpu');"
        "np.save('embeddings', exported.call(np.load('windows.npy')))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    expected = model.embed(windows)
    assert np.linalg.norm(np.load("embeddings.npy") - expected) < 1e-5 * np.linalg.norm(expected)
    with safetensors.safe_open("safetensors", "numpy") as file:
        assert set(file.keys()) == set(model.trained.weights)
        assert json.loads(file.metadata()["config"])["model"]["encoder"] == "two_stream"


def test_import_never_runs_a_pickle(simid, tmp_path):
    torch = pytest.importorskip("torch")

    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"net_state_dict": MakesAFile()}, "model.pt")
    assert "weights only" in simid("import", "--checkpoint=model.pt", "--workdir=run").stderr
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


def test_a_run_from_a_later_release_is_refused(small_run, tmp_path):
    run = shutil.copytree(small_run, tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(InputError, match="upgrade"):
        simid_jax.load(run)
