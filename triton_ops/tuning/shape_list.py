"""A list of shapes: a text file with one call a line, which runs append to and people edit."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from triton_ops.tuning import overrides
from triton_ops.tuning.notation import quoted
from triton_ops.tuning.store import lock_beside

_HEADING = "# One call a line, as the arguments of `triton-ops tune`. Tune them all with --from.\n"
_START_OF_CALL = re.compile(r"\w+\s+(--\S.*)?--shape\b", re.IGNORECASE)


def read_calls(path: Path, parse: Callable[[str], list[Any]]) -> list[Any]:
    """Raises a ValueError that names the file and the line."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it in that encoding") from None
    calls = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            calls += parse(_without_comment(line)) if _without_comment(line) else []
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not calls:
        raise ValueError(f"{path} lists no calls")
    return calls


def _without_comment(line: str) -> str:
    return line.partition("#")[0].strip()


@contextlib.contextmanager
def record_shapes(file: str | os.PathLike[str]) -> Iterator[None]:
    """Lists the calls made inside the block, for `triton-ops tune --from FILE`.

    Each new call is appended at once, so a run that dies loses none. Lines already in the file stay, and several
    processes may share it. A file that holds anything but such a list is refused. Calls on CPU and meta tensors count
    too.
    """
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"record_shapes: file must be a path, not {type(file).__name__}")
    recorder = _Recorder(path := Path(file).expanduser().absolute())
    try:
        if path.is_file():
            _check_is_list(path, file)
        recorder.append(None)
    except OSError as error:
        raise type(error)(f"record_shapes: cannot write file {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"record_shapes: file {file} exists and is not UTF-8 text") from None
    with overrides.listening(recorder.hear):
        yield


def _check_is_list(path: Path, shown: object) -> None:
    """A line that was typed wrongly is left for `tune` to name, as long as it looks like a call or has our heading."""
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line == _HEADING:
                return
            if (text := _without_comment(line)) and not _START_OF_CALL.match(text):
                raise ValueError(
                    f"record_shapes: file {shown} exists and is no list of calls: line {number} is {quoted(text)}. "
                    "Name a new file, such as shapes.txt"
                )


class _Recorder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: set[str] = set()
        self._bytes_read = 0
        self._ends_a_line = True

    def hear(self, call: Any) -> None:
        """A full disk must not end a training run."""
        try:
            if str(call) not in self._lines:
                self.append(str(call))
        except (OSError, UnicodeDecodeError) as error:
            warnings.warn(f"record_shapes: cannot add to {self._path}: {error}", stacklevel=1)

    def append(self, line: str | None) -> None:
        """Takes in what others have added first, so that each call is listed once."""
        with self._path.open("a+b", buffering=0) as file, lock_beside(self._path):
            file.seek(self._bytes_read)
            if added := file.readall().decode("utf-8-sig"):
                self._lines.update(map(_without_comment, added.splitlines()))
                self._ends_a_line = added.endswith("\n")
            self._bytes_read = file.tell()
            if self._bytes_read == 0:
                file.write(_HEADING.encode())
            if line and line not in self._lines:
                file.write(("" if self._ends_a_line else "\n").encode() + f"{line}\n".encode())
