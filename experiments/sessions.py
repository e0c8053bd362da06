"""Leaves out each session in turn: trains on the others, and enrols everyone from them.

python experiments/sessions.py --dataset=folder --source=days \\
  --pattern='{session}/{person}_{action}_{take}.npy' --workdir=runs/days --seeds=0,1,2 --shots=1,4

Figures across sessions are means over people, of each person's mean over their sessions.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from study import Script

from simid_jax.cli.flags import run
from simid_jax.data.sessions import Tests
from simid_jax.data.table import natural_order
from simid_jax.errors import InputError
from simid_jax.report.tables import mean_and_spread, percent
from simid_jax.runs.sources import choose_source


def over_people(rates: Iterable[dict[str, float]]) -> float:
    by_person = collections.defaultdict(list)
    for session in rates:
        for person, rate in session.items():
            by_person[person].append(rate)
    return float(np.mean([np.mean(own) for own in by_person.values()]))


def at_shots(results: Any, test: str, shots: int) -> dict[str, float]:
    """Each person's share of right answers. Empty if this session did not allow the test."""
    entries = [entry for entry in results[test] if entry["shots"] == shots]
    return {p["person"]: p["recall"] for e in entries for p in e["people"] if p["queries"]}


def with_all_support(results: Any, key: str) -> dict[str, float]:
    return results["sessions"]["all_support"][key]


def main(arguments: list[str]) -> None:
    script = Script(__doc__, arguments, without=("test_sessions", "hold_out"))
    tests = Tests.of(choose_source(script.data)[0].table())
    if not tests.across or tests.label != "session":
        raise InputError("two people need several sessions; label them with {session}")
    sessions = natural_order(tests.across.table.session)
    found = script.sweep([{"test_sessions": [[session] for session in sessions]}])
    seeds: list[list[Any]] = [[one["results"] for one in own] for own in zip(*found, strict=True)]

    def row(name: str, rates: Callable[[Any], dict[str, float]], chance: float) -> list[object]:
        count = sum(bool(rates(results)) for results in seeds[0])
        means = [over_people(map(rates, own)) for own in seeds]
        return [name, count, mean_and_spread(means), percent(chance)]

    rows: list[Sequence[object]] = [("Test", "Sessions", "Accuracy", "Chance")]
    for test, name in {"few_shot": "Same session", "across_sessions": "Across sessions"}.items():
        entries = [entry for results in seeds[0] for entry in results[test]]
        for shots in sorted({entry["shots"] for entry in entries}):
            chance = np.mean([entry["chance"] for entry in entries if entry["shots"] == shots])
            rates = functools.partial(at_shots, test=test, shots=shots)
            rows.append(row(f"{name}, {shots}-shot", rates, chance))
    chance = seeds[0][0]["sessions"]["all_support"]["chance"]
    for name, key in {"Across sessions": "people", "Static control": "control_people"}.items():
        whole = functools.partial(with_all_support, key=key)
        rows.append(row(f"{name}, all support", whole, chance))
    data = "SIMULATED data" if seeds[0][0]["simulated"] else seeds[0][0]["data_name"]
    script.publish("sessions", f"Percent, on {data}, with each session left out in turn.", rows)

    each: list[Sequence[object]] = [
        ("Session", "People", "Accuracy", "Strangers accepted", "Most in a case", "Most named")
    ]
    for session, own in zip(sessions, zip(*seeds, strict=True), strict=True):
        scores = [results["sessions"]["all_support"] for results in own]
        cases = [case["calibrated"] for r in own for case in r.get("open_set", {}).get("cases", [])]
        accepted = [rates["false_accept_rate"] for rates in cases if rates]
        accuracy = mean_and_spread([score["accuracy"] for score in scores])
        named = [rates["identification_rate"] for rates in cases if rates]
        shares = map(percent, (np.mean(accepted), max(accepted), max(named))) if named else [""] * 3
        each.append((session, len(scores[0]["people"]), accuracy, *shares))
    script.publish("each_session", f"Percent, on {data}, with all support.", each)


if __name__ == "__main__":
    run(main, "sessions")
