"""What each ingredient of the default encoder adds, on any data set of actions.

python experiments/ablation.py --dataset=simulated --workdir=runs/ablation --seeds=0,1,2 --shots=1,4
"""

import dataclasses
from unittest import mock

import numpy as np
from sweep import Run, Sweep, data_name

import simid_jax
from simid_jax.cli.flags import run
from simid_jax.evaluation import evaluate_few_shot
from simid_jax.models import two_stream
from simid_jax.options import DataOptions
from simid_jax.report.tables import mean_and_spread
from simid_jax.runs.sources import open_test_data


def accuracies(one: Run) -> dict[str, list[float]]:
    """The embedding's parts lie side by side, so leaving the last ones out is a slice."""
    model, entries = simid_jax.load(one.path), one.results["few_shot"]
    data, encoder = open_test_data(DataOptions(), model.config), model.module.encoder
    assert isinstance(encoder, two_stream.TwoStream)
    signals, table, _ = data.load(data.split.test, "testing", seen=model.trained.fingerprints)
    embeddings, shots = model.embed(signals), [entry["shots"] for entry in entries]

    def first(features: int) -> list[float]:
        results = evaluate_few_shot(
            embeddings[:, :features], table, shots=shots, episodes=entries[0]["episodes"]
        )
        return [result["accuracy"] for result in results]

    means = encoder.plain.features + encoder.static.features
    return {
        "Static control": [entry["static_control"] for entry in entries],
        "Whitened mean": first(means),
        "+ log-covariance": first(means + encoder.covariance.features),
        "+ network": first(encoder.features),
    }


def main(arguments: list[str]) -> None:
    fixed = "recipe", "method", "encoder", "scorer", "calibration_folds", "ways", "episode_seed"
    sweep = Sweep(__doc__, arguments, without=fixed)
    data = dataclasses.replace(sweep.data, dataset=sweep.data.dataset or "simulated")
    options = dataclasses.replace(sweep.training, method="prototypical", calibration_folds=0)
    with mock.patch.object(two_stream, "as_in_another_room", lambda x, key: x):
        plain = [accuracies(one) for one in sweep.run(data, options, tag="unaugmented")]
    whole = sweep.run(data, options)
    rows = {name: [seed[name] for seed in plain] for name in plain[0]}
    rows["+ augmentation: the default"] = [accuracies(one)["+ network"] for one in whole]
    header = ["Ingredients", *(f"{entry['shots']}-shot" for entry in whole[0].results["few_shot"])]
    cells = [[name, *map(mean_and_spread, np.transpose(seeds))] for name, seeds in rows.items()]
    caption = (
        f"Accuracy on {data_name(whole[0].results)} in percent, with the deviation over seeds."
    )
    sweep.publish("ablation", caption, [header, *cells])


if __name__ == "__main__":
    run(main, "ablation")
