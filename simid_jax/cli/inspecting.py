"""`inspect`, which needs no JAX."""

from pathlib import Path

import numpy as np

from simid_jax.captures import read_capture
from simid_jax.captures.channels import as_text
from simid_jax.cli.answers import Answer
from simid_jax.cli.flags import Flags
from simid_jax.cli.options import Destination, output_file
from simid_jax.inputs.preprocessing import check_signal
from simid_jax.options import CaptureOptions
from simid_jax.report.plots import figure_format, plot_capture
from simid_jax.signal.windows import elapsed, packet_rate


def inspect(flags: Flags, files: list[str]) -> Answer:
    """`simid inspect`."""
    plot = output_file(flags(Destination).out or f"{Path(files[0]).name}.png", files)
    figure_format(plot)
    capture = read_capture(files[0], flags(CaptureOptions), report=False)
    check_signal(capture.csi, capture.name)
    rate = None if capture.timestamps is None else packet_rate(capture.timestamps)
    seconds = elapsed(capture.timestamps) if rate and capture.timestamps is not None else None
    if seconds is None and (stated := flags(CaptureOptions).sample_rate):
        seconds = np.arange(len(capture.csi)) / stated
    amplitude = np.abs(capture.csi) if np.iscomplexobj(capture.csi) else capture.csi
    plot_capture(amplitude, seconds, plot, files[0])
    document = {
        "file": files[0],
        "format": capture.format,
        "packets": capture.packets,
        "skipped": capture.skipped,
        "other_layout": capture.other_layout,
        "samples": len(capture.csi),
        "channels": capture.csi.shape[1],
        "labels": as_text(tuple(capture.channels)) if capture.channels else None,
        "complex": bool(np.iscomplexobj(capture.csi)),
        "packet_rate": rate,
        "plot": plot,
    }
    shown = document | {"packet_rate": f"{rate:.1f} Hz" if rate else "unknown"}
    shown["labels"] = document["labels"] or "none"
    return Answer(document, "\n".join(f"{name:13}{value}" for name, value in shown.items()))
