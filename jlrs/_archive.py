"""Versioned files of arrays with a JSON header: NumPy's zip format, no pickle, written atomically."""

import json
import os
import pathlib
import uuid
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jlrs._types import AnyArray, Path

VERSIONS = {"fit": 2, "study": 1, "table": 1, "panel": 1}

Json: TypeAlias = str | float | Sequence["Json"] | Mapping[str, "Json"] | None


def write(path: Path, kind: str, header: Mapping[str, Json], arrays: Mapping[str, AnyArray]) -> None:
    """Replace the file in one step, so that a crash leaves the old one whole."""
    path = pathlib.Path(path)
    if not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    text = json.dumps({"format": f"jlrs {kind}", "version": VERSIONS[kind], **header})
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            # NumPy's stubs fear that one of the arrays is named allow_pickle.
            np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)  # type: ignore[arg-type]
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path, kind: str, *others: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays. A damaged, foreign or newer file raises `ValueError`."""
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            header = json.loads(arrays.pop("header").tobytes())
            found, version = header["format"], int(header["version"])
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            OSError,
            ValueError,
            KeyError,
            TypeError,
            AttributeError,
        ):
            raise ValueError(f"{path} is not a jlrs {kind} file, or is truncated or damaged.") from None
    if found not in [f"jlrs {each}" for each in (kind, *others)]:
        raise ValueError(f"{path} is a {found} file, not a jlrs {kind} file.")
    kind = found.removeprefix("jlrs ")
    if version > VERSIONS[kind]:
        raise ValueError(
            f"{path} has format version {version}, newer than this jlrs reads ({VERSIONS[kind]}): upgrade jlrs."
        )
    return header, arrays
