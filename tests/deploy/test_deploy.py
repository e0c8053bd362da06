import concurrent.futures
import dataclasses
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from conftest import answer_of, save_timed, simulated

import simid_jax
from simid_jax import Gallery, InputError
from simid_jax.deploy.model import TrainedModel
from simid_jax.models import to_linen
from simid_jax.storage.trained import identity_of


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
    named = [a.person for own in takes[:3] for a in gallery.identify(own[1:])]
    assert np.mean(named == np.repeat(["Ann", "Bob", "Cy"], 5)) >= 0.3
    strangers = [simulated(person, 1) for person in range(16, 76)]
    assert np.mean([answer.person is None for answer in gallery.identify(strangers)]) >= 0.8
    assert all(answer.person for answer in gallery.identify(strangers, closed_set=True))
    loose, strict = (gallery.identify(takes[0, 1], false_accept_rate=r)[0] for r in (0.5, 0.001))
    assert loose.threshold < strict.threshold
    assert [score for _, score in loose.candidates] == sorted(
        (s for _, s in loose.candidates), reverse=True
    )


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
    other = TrainedModel(
        model.config,
        dataclasses.replace(
            model.trained, weights=weights, identity=identity_of(model.config, weights)
        ),
    )
    with pytest.raises(InputError, match="another model"):
        Gallery(other, gallery.path).enroll("Dee", takes[3, 0])
    (tmp_path / "thesis").write_text("my work")
    with pytest.raises(InputError, match="not a gallery"):
        Gallery(model, tmp_path / "thesis").enroll("Dee", takes[3, 0])
    assert (tmp_path / "thesis").read_text() == "my work"


def test_one_person_and_no_calibration_give_no_threshold(model, takes, tmp_path):
    trained = dataclasses.replace(model.trained, calibration=None)
    gallery = Gallery(TrainedModel(model.config, trained, model.folder), tmp_path / "gallery")
    gallery.enroll("Ann", takes[0, :2])
    with pytest.raises(InputError, match=r"runs\.calibrate.* give threshold or closed_set"):
        gallery.identify(takes[0, 2])
    assert [gallery.identify(takes[0, 2], threshold=t)[0].person for t in (-1e9, 1e9)] == [
        "Ann",
        None,
    ]


def test_the_commands_from_files_to_a_name(simid, small_run, takes):
    where = f"--workdir={small_run}", "--gallery=people"
    for person, name in enumerate(("Ann", "Bob")):
        files = [save_timed(f"{name}{take}.npz", takes[person, take]) for take in range(4)]
        assert simid("enroll", *where, f"--person={name}", *files).returncode == 0
    np.save("transposed", takes[0, 4].T), np.save("stranger", takes[4, 0])
    answers = answer_of(simid("identify", *where, "--json", "transposed.npy", "stranger.npy"))
    assert [(answer["file"], answer["person"]) for answer in answers] == [
        ("transposed.npy", "Ann"),
        ("stranger.npy", None),
    ]
    simid("remove", *where, "--person=bob")
    assert answer_of(simid("list", *where, "--json")) == [{"person": "Ann", "recordings": 4}]


@pytest.mark.parametrize("is_first", [True, False])
def test_what_a_killed_enrolment_left_goes_at_the_next_change(gallery, simid, tmp_path, is_first):
    program = (
        "import os, sys; from simid_jax.runtime.files import write_atomically;"
        "os.replace = lambda *paths: os.kill(os.getpid(), 9);"
        "write_atomically(sys.argv[1], b'embeddings of Ann', private=True)"
    )
    if is_first:
        gallery.path.unlink()
    subprocess.run([sys.executable, "-c", program, gallery.path], check=False)
    assert list(tmp_path.glob(".*.partial"))
    simid("remove", f"--gallery={gallery.path}", "--person=Ann")
    assert not any(b"Ann" in path.read_bytes() for path in tmp_path.iterdir())


def test_names_are_one_only_in_case_and_unicode_form(model, takes, tmp_path):
    gallery = Gallery(model, tmp_path / "gallery")
    for name, take in zip(("1.05", "1.5", "Jos\u00e9", "Jose\u0301"), takes[0], strict=False):
        gallery.enroll(name, take)
    assert gallery.people() == {"1.05": 1, "1.5": 1, "Jos\u00e9": 2}


def test_a_name_may_have_odd_spaces_and_joiners_but_no_control_codes(model, takes, tmp_path):
    gallery = Gallery(model, tmp_path / "gallery")
    for name, take in zip(("Ann\xa0Lee", "Ann\tLee", "Ali\u200creza"), takes[0], strict=False):
        gallery.enroll(name, take)
    assert gallery.people() == {"Ann Lee": 2, "Ali\u200creza": 1}
    with pytest.raises(InputError, match="not a printable name"):
        gallery.enroll("\x1b[32mAnn", takes[0, 4])


def test_the_module_the_pure_function_and_linen_agree(whole_model, takes):
    model = whole_model
    windows = model.windows(np.concatenate(takes[0]))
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
    for path, leaf in jax.tree.leaves_with_path(grads):
        # A narrow gate that was never trained may have no active unit.
        assert np.isfinite(leaf).all() and (leaf.any() or "gate" in jax.tree_util.keystr(path))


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
