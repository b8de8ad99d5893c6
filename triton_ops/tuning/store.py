"""One file of stored configs, FOLDER/GPU/OP.json: reading it, and adding to it safely."""

import dataclasses
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from triton_ops.core.gpu import Gpu, model_named, words_in
from triton_ops.tuning.calls import KeyReader, problem_of, space_of
from triton_ops.tuning.notation import quoted
from triton_ops.tuning.space import Key, encode

FORMAT_VERSION = 1

# What each field of the file, and of an entry, must be. Every number is above 0.
_Kind = tuple[str, tuple[type, ...]]
_TEXT, _COUNT, _TIME = ("text", (str,)), ("a whole number above 0", (int,)), ("a number above 0", (float, int))
_FILE_FIELDS: dict[str, _Kind] = {
    "gpu": _TEXT,
    "multiprocessors": _COUNT,
    "architecture": _TEXT,
    "entries": ("a list", (list,)),
}
_ENTRY_FIELDS: dict[str, _Kind] = {
    "call": _TEXT,
    "config": ("an object or null", (dict, type(None))),
    "us": _TIME,
    "noise_us": _TIME,
    "default_us": ("a number above 0, or null", (float, int, type(None))),
    "complete": ("true or false", (bool,)),
    "triton": _TEXT,
    "revision": _COUNT,
}


class StoreError(Exception):
    """A file that cannot be read or written. The message names it."""


@dataclass(frozen=True)
class Entry:
    call: str
    config: Any  # None where the heuristic's config was as fast as any
    us: float
    noise_us: float
    default_us: float | None  # None where the heuristic's config failed
    complete: bool  # False where a time budget cut the search short
    triton: str
    revision: int


@dataclass(frozen=True)
class Contents:
    gpu: Gpu | None
    entries: dict[Key, Entry]
    faults: list[str]  # one for each entry that is damaged or illegal


def folder_name(gpu_name: str) -> str:
    return "-".join(words_in(gpu_name))


def path_in(folder: Path, gpu_name: str, op: str) -> Path:
    return folder / folder_name(gpu_name) / f"{op}.json"


def read(path: Path) -> Contents:
    """A file that does not exist holds no entries."""
    document = read_document(path)
    if not document:
        return Contents(None, {}, [] if document is None else ["the file is empty"])
    entries, faults = {}, []
    for number, fields in enumerate(document["entries"], 1):
        try:
            key, entry = decode(fields, path.stem)
            entries[key] = entry
        except ValueError as error:
            faults.append(f"entry {number}: {error}")
    return Contents(_gpu_in(document), entries, faults)


def read_gpu(path: Path) -> Gpu | None:
    document = read_document(path)
    return _gpu_in(document) if document else None


def _gpu_in(document: dict[str, Any]) -> Gpu:
    """Earlier releases wrote no architecture."""
    model = model_named(document["gpu"])
    architecture = document.get("architecture", "").strip().lower() or model.architecture
    return model._replace(multiprocessors=document["multiprocessors"], architecture=architecture)


def check_writable(path: Path) -> None:
    """Fails where `save` would, so that no sweep is run in vain."""
    read_document(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock_beside(path):
            draft_of(path).touch()
            draft_of(path).unlink()
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror}") from None


def save(path: Path, gpu: Gpu, entry: Entry) -> None:
    """Replaces the entry with the same key, and keeps all else as it is, damaged entries too."""
    fields = {**dataclasses.asdict(entry), "config": encode(entry.config)}
    key, _ = decode(fields, path.stem)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock_beside(path):
            header = {"format_version": FORMAT_VERSION, "gpu": gpu.name, "multiprocessors": gpu.multiprocessors}
            document: dict[str, Any] = read_document(path) or header | {"architecture": gpu.architecture}
            key_of = KeyReader(path.stem)
            others = [each for each in document.pop("entries", []) if _key_or_none(each, key_of) != key]
            with draft_of(path).open("w", encoding="utf-8") as draft:
                draft.write(_as_text(document, [*others, fields]))
                draft.flush()
                os.fsync(draft.fileno())
            draft_of(path).replace(path.resolve())
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror}") from None


def lock_beside(path: Path) -> FileLock:
    """The system releases this lock when its holder dies. Anyone may take it, so that a team can share a folder."""
    return FileLock(path.resolve().with_name(f".{path.name}.lock"), mode=0o666)


def draft_of(path: Path) -> Path:
    """A file has one writer at a time, so one name serves, and a kill leaves no pile of them."""
    return path.resolve().with_name(f".{path.name}.draft")


def _as_text(header: dict[str, Any], entries: list[Any]) -> str:
    """Writes one entry a line, in the order of their sizes, so that a diff shows just what changed."""
    lines = sorted(map(json.dumps, entries), key=lambda line: re.sub("[0-9]+", lambda match: match[0].zfill(18), line))
    head = "".join(f" {json.dumps(name)}: {json.dumps(value)},\n" for name, value in header.items())
    return "{\n" + head + ' "entries": [\n  ' + ",\n  ".join(lines) + "\n ]\n}\n"


def read_document(path: Path) -> dict[str, Any] | None:
    """Returns None for no file, and {} for an empty one, in which there is nothing to lose."""
    try:
        text = path.read_bytes()
        if not text.strip():
            return {}
        document = json.loads(text)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise StoreError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise StoreError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict) or type(document.get("format_version")) is not int:
        raise StoreError(f"{path} is not a file of configs: it has no whole number as its format_version")
    if document["format_version"] != FORMAT_VERSION:
        raise StoreError(f"{path} has format {document['format_version']}, and this triton-ops reads {FORMAT_VERSION}")
    if fault := _fault_in({"architecture": ""} | document, _FILE_FIELDS):
        raise StoreError(f"{path} is damaged: {fault}")
    return document


def _fault_in(fields: dict[str, Any], kinds: dict[str, _Kind]) -> str | None:
    for name, (description, types) in kinds.items():
        if name not in fields:
            return f"its {name} is missing"
        value = fields[name]
        if type(value) not in types or (type(value) in (int, float) and not 0 < value < 2**63):
            return f"its {name} must be {description}, not {json.dumps(value)[:60]}"
    return None


def check_fields(fields: Any) -> None:
    """The quick part of `decode`."""
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    if fault := _fault_in(fields, _ENTRY_FIELDS):
        raise ValueError(fault)


def decode(fields: Any, op: str) -> tuple[Key, Entry]:
    check_fields(fields)
    space = space_of(op)
    problem, config = problem_of(fields["call"], op), space.decode(fields["config"])
    if config and (reason := space.why_illegal(config, problem)):
        raise ValueError(f"the config is illegal for {quoted(fields['call'])}: {reason}")
    return space.key_of(problem), Entry(**{name: fields[name] for name in _ENTRY_FIELDS} | {"config": config})


def _key_or_none(fields: Any, key_of: KeyReader) -> Key | None:
    try:
        return key_of(str(fields["call"]))
    except (ValueError, TypeError, KeyError):
        return None
