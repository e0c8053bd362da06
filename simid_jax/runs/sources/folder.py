"""A user's own folder of captures."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from simid_jax.captures import Capture
from simid_jax.captures.former import may_be_misread
from simid_jax.data.omissions import Omission
from simid_jax.data.table import Table, canonical
from simid_jax.errors import InputError
from simid_jax.inputs import Pipeline, Preprocessing, Windows
from simid_jax.inputs.channels import AS_FORMERLY_READ
from simid_jax.inputs.extents import Extent
from simid_jax.inputs.fingerprints import Fingerprint
from simid_jax.inputs.pipeline import Remarks
from simid_jax.runs.sources.base import SPLIT_FLAGS
from simid_jax.runs.sources.prepared import Prepared

_log = logging.getLogger(__name__)


class Folder(Prepared):
    """Files labelled by `--pattern` or `--manifest`."""

    builder_name = "Folder"
    builder_flags = (
        *("source", "pattern", "manifest"),
        *("time_axis", "capture_format", "array_name", "time_unit", "columns"),
    )
    flags = (*builder_flags, "sample_rate", *SPLIT_FLAGS)

    def builder_arguments(self) -> dict[str, Any]:
        return super().builder_arguments() | {"accept_0_2": self.accept_0_2}

    def name(self) -> str:
        return self.builder.root.name

    def table(self) -> Table:
        return _table(self.builder.entries())

    def captures(self, rows: np.ndarray) -> Iterator[Capture]:
        return map(self.builder.capture_of, self.builder.examples(rows))

    def windows(
        self, pipeline: Pipeline, table: Table
    ) -> Iterator[tuple[Windows, Fingerprint] | None]:
        if not (self.builder.has_current_readers() or pipeline.preprocessing.reads_as_0_2):
            for capture in filter(may_be_misread, self.captures(np.unique(table.row))):
                raise InputError(
                    f"an earlier release prepared {capture.name}, perhaps with scrambled antennas, "
                    "or with noise or a label among its channels; put the files back in "
                    f"{self.builder.root}, or accept that reading with "
                    "--set=preprocessing.reads_as_0_2=true"
                )
            _log.warning(
                "An earlier release prepared this data, and its readers let some damaged rows and "
                "columns of phases pass. Put the files back in %s to have them read again.",
                self.builder.root,
            )
        return super().windows(pipeline, table)

    def extents(self, table: Table) -> list[Extent]:
        return [entry.extent() for entry in self.builder.entries()]

    def default_preprocessing(self, keep_phase: bool) -> Preprocessing:
        usual = super().default_preprocessing(keep_phase)
        if self.builder.has_channel_labels():
            return usual
        return dataclasses.replace(usual, selection=AS_FORMERLY_READ)

    def unreadable_in(self, builder: Any) -> list[Omission]:
        unlabelled = [Omission(file, "", "having no labels") for file in builder.unlabelled()]
        return super().unreadable_in(builder) + unlabelled

    def report(self, builder: Any) -> None:
        entries = builder.entries()
        table, packets = _table(entries), [entry.packets for entry in entries]
        _log.info(
            "Found %s recordings of %d to %d packets: %d people, %d actions, %d scenes%s.",
            *(f"{len(table):,}", min(packets), max(packets)),
            *(len(set(column)) for column in (table.person, table.action, table.scene)),
            f", {len(set(table.session))} sessions" if any(table.session) else "",
        )
        Remarks(lost_packets={e.file: e.skipped for e in entries if e.skipped}).log()


def _table(entries: list[Any]) -> Table:
    def column(name: str) -> list[str]:
        return [canonical(getattr(entry, name)) for entry in entries]

    labels = {name: column(name) for name in ("action", "scene", "session", "take")}
    return Table.of(column("person"), origin=[entry.file for entry in entries], **labels)
