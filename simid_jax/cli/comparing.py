"""`compare`."""

import logging

from simid_jax.cli.answers import Answer
from simid_jax.cli.flags import Flags
from simid_jax.cli.options import Destination, output_file
from simid_jax.options import FigureOptions
from simid_jax.report import comparison, studies
from simid_jax.report.tables import aligned

_log = logging.getLogger(__name__)


def compare(flags: Flags, files: list[str]) -> Answer:
    """`simid compare`."""
    if out := flags(Destination).out:
        studies.table_format(output_file(out, []))
    found = comparison.compare(files)
    if out:
        plot = studies.write_comparison(found, out, flags(FigureOptions).figures)
        _log.info("Wrote %s and %s", out, plot)
    return Answer(found, f"{studies.caption(found)}\n\n{aligned(studies.comparison_rows(found))}")
