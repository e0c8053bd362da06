"""The commands that use a finished run."""

import io
from typing import Any

import numpy as np

from simid_jax import devices
from simid_jax.cli import options as own
from simid_jax.cli.flags import Flags
from simid_jax.cli.options import output_file, required
from simid_jax.deploy import export as exporting
from simid_jax.deploy import torch_import
from simid_jax.deploy.gallery import Gallery
from simid_jax.deploy.model import TrainedModel, load
from simid_jax.deploy.run_folder import CONFIG, MODEL
from simid_jax.files import write_atomically
from simid_jax.options import CaptureOptions
from simid_jax.report.tables import aligned

Answer = tuple[Any, str]


def _model(flags: Flags) -> TrainedModel:
    devices.use_compilation_cache()
    return load(required("workdir", flags(own.Run).workdir))


def _gallery(flags: Flags) -> Gallery:
    path = required("gallery", flags(own.GalleryFile).gallery)
    return Gallery(_model(flags), path)


def _out(flags: Flags, files: list[str]) -> str:
    run = [f"{flags(own.Run).workdir}/{name}" for name in (CONFIG, MODEL)]
    return output_file(required("out", flags(own.Destination).out), files + run)


def embed(flags: Flags, files: list[str]) -> Answer:
    out, content = _out(flags, files), io.BytesIO()
    embeddings = _model(flags).embed_recordings(files, flags(CaptureOptions))
    np.save(content, embeddings)
    write_atomically(out, content.getvalue())
    return {"out": out, "shape": embeddings.shape}, f"Wrote {embeddings.shape} embeddings to {out}"


def _people(gallery: Gallery) -> Answer:
    people = gallery.people()
    document = [{"person": person, "recordings": count} for person, count in people.items()]
    return document, aligned([("Person", "Recordings"), *people.items()])


def list_people(flags: Flags, files: list[str]) -> Answer:
    return _people(_gallery(flags))


def enroll(flags: Flags, files: list[str]) -> Answer:
    person, gallery = required("person", flags(own.Person).person), _gallery(flags)
    gallery.enroll(person, files, flags(CaptureOptions))
    people = _people(gallery)[0]
    return people, f"Enrolled {person}. People in the gallery: {len(people)}."


def remove(flags: Flags, files: list[str]) -> Answer:
    person, gallery = required("person", flags(own.Person).person), _gallery(flags)
    gallery.remove(person)
    people = _people(gallery)[0]
    return people, f"Removed {person}. People in the gallery: {len(people)}."


def identify(flags: Flags, files: list[str]) -> Answer:
    answers = _gallery(flags).identify(files, flags(CaptureOptions), **vars(flags(own.Decision)))
    document, rows = [], [("File", "Person", "Score", "Candidates")]
    for file, answer in zip(files, answers, strict=True):
        candidates = [candidate._asdict() for candidate in answer.candidates]
        document.append({"file": file} | answer._asdict() | {"candidates": candidates})
        ranked = ", ".join(f"{person} ({score:.3g})" for person, score in answer.candidates)
        rows.append((file, answer.person or "(unknown)", f"{answer.score:.3g}", ranked))
    return document, aligned(rows)


def import_checkpoint(flags: Flags, files: list[str]) -> Answer:
    options, workdir = flags(own.Checkpoint), required("workdir", flags(own.Run).workdir)
    checkpoint = required("checkpoint", options.checkpoint)
    model = torch_import.import_checkpoint(checkpoint, workdir, options.scorer).model
    document = {"workdir": workdir, "method": model.method, "encoder": model.encoder}
    return document, f"Imported {model.encoder} ({model.method}) into {workdir}"


def export(flags: Flags, files: list[str]) -> Answer:
    out, kind = _out(flags, files), required("format", flags(own.Format).format)
    model = _model(flags)
    write = exporting.to_stablehlo if kind == "stablehlo" else exporting.to_safetensors
    write_atomically(out, write(model))
    shape = model.preprocessing.shape
    return {
        "out": out,
        "format": kind,
        "input_shape": shape,
    }, f"Wrote {out}, for windows of {shape}"
