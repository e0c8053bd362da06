"""Training a run, resuming it, or training it for longer."""

import logging

from etils import epath

from simid_jax import devices
from simid_jax.deploy.model import load
from simid_jax.errors import InputError
from simid_jax.evaluation.embedding import Embedder
from simid_jax.evaluation.results import RankFigures
from simid_jax.evaluation.retrieval import rank_figures
from simid_jax.identification.evidence import mean_embeddings
from simid_jax.methods import Method, weights_of
from simid_jax.options import DataOptions, EvaluationOptions, RuntimeOptions, TrainOptions
from simid_jax.report.plots import plot_loss
from simid_jax.runs.calibration import calibrated
from simid_jax.runs.data import Data
from simid_jax.runs.evaluating import test_run
from simid_jax.runs.jobs import Job, prepare_job
from simid_jax.runs.recordings import Recordings
from simid_jax.runs.starting import Parent, starting_model
from simid_jax.storage import Seen, Trained
from simid_jax.storage.results import Results
from simid_jax.storage.trained import identity_of
from simid_jax.training import loop
from simid_jax.training.log import read_history
from simid_jax.training.trainer import Trainer

_log = logging.getLogger(__name__)


def train(
    workdir: epath.PathLike,
    data: DataOptions | Data = DataOptions(),
    options: TrainOptions = TrainOptions(),
    evaluation: EvaluationOptions = EvaluationOptions(),
    runtime: RuntimeOptions = RuntimeOptions(),
) -> Results:
    """Trains or resumes, then evaluates. Returns what `results.json` holds."""
    job = prepare_job(workdir, data, options, evaluation)
    _train(job, runtime)
    data = job.data
    del job  # The test's recordings need the room.
    return test_run(load(workdir), data, evaluation, may_be_first=True)


def _train(job: Job, runtime: RuntimeOptions) -> None:
    folder, config, recordings = job.folder, job.config, job.recordings
    recipe = config.recipe
    assert recipe
    done = folder.read_trained().steps if folder.is_trained() else None
    if done is not None and done >= recipe.steps and not folder.extension(done).exists():
        _log.info("Training is already complete.")
        return
    devices.largest(0)  # Every process has looked at the folder before one writes to it.
    if done is not None and done >= recipe.steps:  # It stopped just after replacing its model.
        with folder.writing():
            if devices.is_lead():
                _adopt(job, done)
        return

    parent = Parent.load(recipe.init_from)
    model = starting_model(config.model, recipe, recordings, parent)
    _log.info(
        "Training %s (%s, recipe %s) on %s recordings of %d people.",
        *(config.model.method.name, config.model.encoder.name, recipe.name),
        *(f"{len(recordings.table):,}", len(recordings.table.people)),
    )
    # A finished run stays whole until its longer training has succeeded.
    place = folder.path if done is None else folder.extension(recipe.steps)
    with folder.writing():
        if devices.is_lead() and done is None:
            if job.is_new:
                folder.check_unused()  # Another run may have taken it while the data loaded.
            folder.write_config(config)
        try:
            model = loop.train(
                Trainer(
                    model, recipe, recordings.signals, recordings.window_table(), runtime.placement
                ),
                place,
                runtime,
                _validator(model, job.validation) if job.validation else None,
                earlier=None if done is None else folder.path,
            )
            calibration = calibrated(model, recipe, recordings, parent, runtime.placement)
        except InputError:
            if devices.is_lead() and done is not None:
                place.rmtree(missing_ok=True)
            raise
        if devices.is_lead():
            seen = (parent.trained.seen if parent else Seen()).also(recordings.marks)
            seen = seen.also(job.validation.marks if job.validation else [])
            weights = weights_of(model)
            if done is not None:
                folder.keep_model()
            identity = identity_of(config, weights)
            folder.write_trained(Trained(weights, identity, recipe.steps, seen, calibration))
            if done is not None:
                _adopt(job, recipe.steps)
            plot_loss(read_history(folder.path / "log"), folder.path / "loss.png", config.simulated)
        devices.largest(0)


def _adopt(job: Job, steps: int) -> None:
    job.folder.write_config(job.config.with_steps(steps))
    job.folder.adopt_extension(steps)


def _validator(model: Method, recordings: Recordings) -> loop.Validator:
    embedder = Embedder(model)

    def validate(current: Method) -> RankFigures:
        embedder.use_weights(current)
        embedded = recordings.embedded(embedder(recordings.signals))
        return rank_figures(mean_embeddings(embedded), recordings.table)

    return validate
