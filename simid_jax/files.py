"""Writes that a crash cannot leave half done, on local disks and `gs://` buckets."""

import json
import os
import re
import uuid
from typing import Any

from etils import epath

from simid_jax.errors import InputError


def is_remote(path: epath.PathLike) -> bool:
    """Whether a path is in a bucket."""
    return "://" in str(path)


def absolute(path: epath.PathLike) -> epath.Path:
    """A path that does not depend on the current folder or the user's home."""
    return epath.Path(path if is_remote(path) else os.path.abspath(os.path.expanduser(path)))


def write_atomically(path: epath.PathLike, content: bytes, private: bool = False) -> None:
    """Replaces `path` with `content`, whole or not at all. Only its owner can read a private file."""
    if is_remote(path):
        epath.Path(path).write_bytes(content)  # An object appears only once it is complete.
        return
    target = epath.Path(os.path.realpath(path))
    partial = target.parent / f".{target.name}.{uuid.uuid4().hex}.partial"
    try:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600 if private else 0o666)
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: epath.Path, name: str | None = None) -> None:
    """Removes what killed writes of one file, or of any, left. Hold the writers' lock."""
    if is_remote(folder):
        return
    pattern = rf"\.{re.escape(name) if name else '.+'}\.[0-9a-f]{{32}}\.partial"
    for path in folder.iterdir():
        if re.fullmatch(pattern, path.name):
            path.unlink(missing_ok=True)


def write_json(path: epath.PathLike, document: Any) -> None:
    """Writes a JSON document atomically."""
    write_atomically(path, (json.dumps(document, indent=1, allow_nan=False) + "\n").encode())


def read_json(path: epath.Path) -> Any:
    """Reads a JSON document, or says that it is damaged."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error


def check_format(path: epath.PathLike, version: object, newest: int) -> None:
    """Refuses a file of another program, or of a later release."""
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by simid-jax")
    if version > newest:
        raise InputError(f"{path} has format version {version}; upgrade simid-jax to open it")
