"""What a household gets by default: every choice of a few people trains, enrols and meets the rest.

python experiments/households.py --source=rooms --pattern='{scene}/{person}_{action}_{take}.npy' \\
  --time_axis=1 --sample_rate=20 --scene=bedroom --action=06 --workdir=runs/households

The first half of each member's takes train the model and are enrolled. The second half, and every
take of the others, are queries. With everyone as a member, it also scores a timeline of them in turn.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from simid_jax import Gallery, devices, runs
from simid_jax.cli.flags import Flags, run
from simid_jax.cli.options import LabelledFolder, Run, required
from simid_jax.data import labelling
from simid_jax.data.table import canonical, natural_order
from simid_jax.inputs import Recording
from simid_jax.options import CaptureOptions, DataOptions, Options, TrainOptions, option
from simid_jax.report.tables import markdown, mean_and_spread, percent, write_csv

Takes = dict[str, list[Path]]


@dataclasses.dataclass(frozen=True)
class Household(Options):
    scene: str = option("The one scene to use.", "")
    action: str = option("The one action to use.", "")
    members: int = option("People in the household. 0 scores only the timeline.", 3, least=0)


def takes_by_person(folder: LabelledFolder, chosen: Household) -> Takes:
    root, labels, _ = labelling.labelled_files(**vars(folder))
    takes: Takes = {}
    for file in natural_order(labels):
        own = labels[file]
        if all(
            canonical(own.get(n, "")) == canonical(getattr(chosen, n)) for n in ("scene", "action")
        ):
            takes.setdefault(own["person"], []).append(root / file)
    return takes


def enrolled(takes: Takes, flags: Flags, place: Path) -> Gallery:
    """Trains on the first half of each person's takes, and enrols those."""
    place.mkdir(parents=True, exist_ok=True)
    rows = [(str(file), person) for person, own in takes.items() for file in own[: len(own) // 2]]
    write_csv(manifest := place / "labels.csv", [("file", "person"), *rows])
    source = flags(LabelledFolder).source
    data = DataOptions(
        **vars(flags(CaptureOptions)), dataset="folder", source=source, manifest=str(manifest)
    )
    runs.train(place / "run", data, flags(TrainOptions))
    gallery = Gallery(place / "run", place / "gallery")
    if not gallery.path.exists():
        gallery.enroll_folder(source, manifest=manifest)
    return gallery


def joined(gallery: Gallery, files: list[Path]) -> list[np.ndarray]:
    """Long captures, each of five takes in a row."""
    csi = [gallery.model.pipeline.read(file).csi for file in files]
    return [np.concatenate(csi[start : start + 5]) for start in range(0, len(csi) - 4, 5)]


def shares(gallery: Gallery, takes: Takes, is_long: bool) -> list[float]:
    """Of the members' queries that are named rightly, and of the strangers' that are accepted."""
    members, right, accepted = gallery.people(), [], []
    for person, own in takes.items():
        files = own[len(own) // 2 :] if person in members else own
        names = named(gallery, joined(gallery, files) if is_long else files)
        if person in members:
            right.append(np.mean(names == person))
        else:
            accepted.append(np.mean(names != ""))
    return [float(np.mean(right)), float(np.mean(accepted))]


def named(gallery: Gallery, files: Sequence[Recording]) -> np.ndarray:
    return np.array([answer.person or "" for answer in gallery.identify(files)])


def timeline_share(gallery: Gallery, takes: Takes) -> float:
    """Everyone's later takes in turn, each turn cut short at random so that no window lines up."""
    random, found = np.random.default_rng(0), []
    for _ in range(10):
        order, turns = random.permutation(list(takes)), []
        for own in (takes[person] for person in order):
            csi = [gallery.model.pipeline.read(file).csi for file in own[len(own) // 2 :]]
            turns.append(np.concatenate(csi)[random.integers(len(csi[0])) :])
        truth = order.repeat(list(map(len, turns)))
        seconds = np.arange(len(truth)) / (gallery.model.preprocessing.sample_rate or 1)
        (answer,) = gallery.identify([np.concatenate(turns)], timeline=True)
        right = sum(
            ((start <= seconds) & (seconds < end) & (truth == person)).sum()
            for start, end, person, _ in answer.timeline or []
        )
        found.append(right / len(truth))
    return float(np.mean(found))


def main(arguments: list[str]) -> None:
    flags = Flags(__doc__, Household, Run, LabelledFolder, CaptureOptions, TrainOptions)
    flags.parse(arguments)
    devices.use_compilation_cache()
    workdir, chosen = Path(required("workdir", flags(Run).workdir)).absolute(), flags(Household)
    takes, rates = takes_by_person(flags(LabelledFolder), chosen), {}
    for index, members in enumerate(
        itertools.combinations(takes, chosen.members) if chosen.members else ()
    ):
        gallery = enrolled(
            {person: takes[person] for person in members}, flags, workdir / str(index)
        )
        rates[", ".join(members)] = shares(gallery, takes, False) + shares(gallery, takes, True)
    if rates:
        rows = [[members, *map(percent, own)] for members, own in rates.items()]
        rows.append(["Mean", *map(mean_and_spread, np.transpose(list(rates.values())))])
        header = ["Members", "Named", "Strangers accepted", "Named, long", "Accepted, long"]
        print(markdown([header, *rows]))
    everyone = enrolled(takes, flags, workdir / "everyone")
    print(
        f"\nA timeline of everyone is right {percent(timeline_share(everyone, takes))}% of the time."
    )


if __name__ == "__main__":
    run(main, "households")
