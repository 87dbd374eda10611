"""Versioned files of arrays with a JSON header: NumPy's zip format, no pickle, written atomically."""

import json
import os
import pathlib
import shutil
import uuid
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from jlrs._jax.types import AnyArray, Path

VERSIONS = {"fit": 3, "study": 1, "table": 2, "panel": 2}

Json: TypeAlias = str | float | Sequence["Json"] | Mapping[str, "Json"] | None


def write(path: Path, kind: str, header: Mapping[str, Json], arrays: Mapping[str, AnyArray]) -> None:
    """Replace the file in one step, so that a crash leaves the old one whole. Its permissions are kept."""
    path = pathlib.Path(path).expanduser().resolve()  # a link stays, and what it points to is replaced
    if not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    text = json.dumps({"format": f"jlrs {kind}", "version": VERSIONS[kind], **header})
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            # NumPy's stubs fear that one of the arrays is named allow_pickle.
            np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)  # type: ignore[arg-type]
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path, kind: str, *others: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays. A damaged, foreign or newer file raises `ValueError`."""
    with open(pathlib.Path(path).expanduser(), "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                damaged, arrays = cast(zipfile.ZipFile, archive.zip).testzip(), dict(archive)
            # No checksum covers the directory, where damage can hide arrays. The file's last record counts them.
            file.seek(-12, os.SEEK_END)
            if damaged or int.from_bytes(file.read(2), "little") != min(len(arrays), 0xFFFF):
                raise zipfile.BadZipFile
            header = json.loads(arrays.pop("header").tobytes())
            found, version = header["format"], int(header["version"])
        except MemoryError:
            raise
        except Exception:  # zipfile, zlib and NumPy raise a dozen kinds between them
            raise ValueError(f"{path} is not a jlrs {kind} file, or is truncated or damaged.") from None
    if found not in [f"jlrs {each}" for each in (kind, *others)]:
        raise ValueError(f"{path} is a {found} file, not a jlrs {kind} file.")
    kind = found.removeprefix("jlrs ")
    if version > VERSIONS[kind]:
        raise ValueError(
            f"{path} has format version {version}, newer than this jlrs reads ({VERSIONS[kind]}): upgrade jlrs."
        )
    return header, arrays
