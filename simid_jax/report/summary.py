"""A run's results as the few lines that the command prints."""

from typing import Any

from simid_jax.errors import listing
from simid_jax.report.tables import aligned, percent


def _interval(bounds: list[float]) -> str:
    return " to ".join(map(percent, bounds))


def _heading(results: dict[str, Any]) -> str:
    data = "SIMULATED data" if results["simulated"] else results["dataset"]
    people, seen = results["test_people"], results["people_seen_in_training"]
    if seen is None:
        novelty = "who may have been in training"
    else:
        novelty = (
            f"of whom {len(seen)} were in training ({listing(seen)})" if seen else "all unseen"
        )
    lines = [
        f"{results['method']} ({results['encoder']}, {results['recipe']}) on {data}, {results['split']}",
        f"{results['test_recordings']:,} test recordings of {len(people)} people, {novelty}. In percent:",
    ]
    lines += [
        f"{name.replace('_', ' ').capitalize()}: {v}" for name, v in results["crossed"].items()
    ]
    if count := results["gallery_seen_in_training"]:
        lines.append(f"The run trained on {count:,} of the gallery's recordings, and on no query.")
    lines += ["Tested in training mode."] * results["test_in_training_mode"]
    lines += ["Trained on simulated data."] * (
        results["trained_on_simulated"] > results["simulated"]
    )
    return "\n".join(lines)


def _few_shot(entries: list[dict[str, Any]]) -> str:
    rows = [("Shots", "Ways", "Accuracy", "95% interval", "Static control", "Chance")]
    for entry in entries:
        accuracy, control, chance = (
            percent(entry[n]) for n in ("accuracy", "static_control", "chance")
        )
        rows.append(
            (entry["shots"], entry["ways"], accuracy, _interval(entry["ci95"]), control, chance)
        )
    return aligned(rows)


def _retrieval(figures: dict[str, Any]) -> str:
    rows = [("Retrieval", "Model", "95% interval", "Static control")]
    for name, label in {
        "rank1": "Rank-1",
        "rank5": "Rank-5",
        "rank10": "Rank-10",
        "map": "mAP",
    }.items():
        control = percent(figures["static_control"][name])
        rows.append((label, percent(figures[name]), _interval(figures["ci95"][name]), control))
    verification = figures["verification"]
    rows.append(
        ("EER", percent(verification["equal_error_rate"]), _interval(verification["ci95"]), "")
    )
    return aligned(rows)


def summary(results: dict[str, Any]) -> str:
    parts = [_heading(results), _few_shot(results["few_shot"])]
    if "retrieval" in results:
        parts.append(_retrieval(results["retrieval"]))
    if (open_set := results.get("open_set")) and (rates := open_set["calibrated"]):
        parts.append(
            f"Open set, {open_set['enrolled']} enrolled: {percent(rates['identification_rate'])}% named "
            f"rightly; {percent(rates['false_accept_rate'])}% of strangers accepted "
            f"(stated: {percent(open_set['stated_false_accept_rate'])}%)."
        )
    return "\n\n".join(parts)
