"""From embeddings to a name or "stranger", whatever the amount of evidence on either side."""

from simid_jax.identification.calibration import Calibration
from simid_jax.identification.evidence import Embedded, Evidence, Space
from simid_jax.identification.identifier import FALSE_ACCEPT_RATE, Identifier

__all__ = ["FALSE_ACCEPT_RATE", "Calibration", "Embedded", "Evidence", "Identifier", "Space"]
