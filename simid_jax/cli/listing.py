"""`list` and `remove`, which need no model and no JAX."""

from simid_jax.cli import options as own
from simid_jax.cli.answers import Answer
from simid_jax.cli.flags import Flags
from simid_jax.cli.options import required
from simid_jax.deploy.gallery_file import GalleryFile
from simid_jax.report.tables import aligned


def people_answer(people: dict[str, int], done: str | None = None) -> Answer:
    """Everyone and their numbers of recordings. After a change, the text says only what was `done`."""
    document = [{"person": person, "recordings": count} for person, count in people.items()]
    if done:
        return Answer(document, f"{done}. People in the gallery: {len(people)}.")
    return Answer(document, aligned([("Person", "Recordings"), *people.items()]))


def _file(flags: Flags) -> GalleryFile:
    return GalleryFile(required("gallery", flags(own.GalleryPath).gallery))


def list_people(flags: Flags, files: list[str]) -> Answer:
    """`simid list`."""
    return people_answer(_file(flags).read().counts())


def remove(flags: Flags, files: list[str]) -> Answer:
    """`simid remove`."""
    person, file = required("person", flags(own.Person).person), _file(flags)
    file.remove(person)
    return people_answer(file.read().counts(), f"Removed {person}")
