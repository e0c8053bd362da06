"""What a run stores, in every format that was ever released."""

from simid_jax.storage.config import RunConfig
from simid_jax.storage.run_folder import RunFolder
from simid_jax.storage.trained import Seen, Trained

__all__ = ["RunConfig", "RunFolder", "Seen", "Trained"]
