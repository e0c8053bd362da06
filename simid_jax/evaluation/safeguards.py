"""What a test found in its data that could pass for a person, and what it did about that."""

from typing import TypedDict

from simid_jax.data.confounding import Confounded
from simid_jax.inputs.equalising import Equalised


class Safeguards(TypedDict, total=False):
    """Each key is present only where there is something to say."""

    confounded: Confounded
    equalised: Equalised
    shared_packets: int
    """How many recordings were left out for sharing packets with another."""
