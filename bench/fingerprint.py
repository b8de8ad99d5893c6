"""Shows whether two commits launch the same plans and the same sm_90 code. Needs no GPU.

    python bench/fingerprint.py OLD [NEW]    # commits; NEW is the working tree by default

Each commit records its own fingerprint, with its own copy of `fingerprint_record.py`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
_MOST_SHOWN = 20


def fingerprint_of(commit: str | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        tree, output = Path(folder) if commit else ROOT, Path(folder) / "fingerprint.json"
        if commit:
            archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        # Only the shipped configs count, and the kernels must be compiled.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_OPS_")}
        environment |= {"PYTHONPATH": str(tree), "XDG_CACHE_HOME": folder, "TRITON_INTERPRET": "0"}
        subprocess.run([sys.executable, tree / "bench" / "fingerprint_record.py", output], env=environment, check=True)
        return json.loads(output.read_text())


def report(old: dict[str, Any], new: dict[str, Any], most: int | None = _MOST_SHOWN) -> bool:
    """Whether they are the same."""
    is_same = True
    for part in ("plans", "code"):
        names = old[part] | new[part]
        changed = [name for name in names if old[part].get(name) != new[part].get(name)]
        print(f"{part.capitalize()}: {len(names) - len(changed)} of {len(names)} are the same")
        for name in changed[:most]:
            print(f"  {'new' if name not in old[part] else 'gone' if name not in new[part] else 'changed'}: {name}")
        is_same &= not changed
    print(f"Lines of kernels that no compiled launch reaches: {', '.join(new['unreached']) or 'none'}")
    return is_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    parser.add_argument("--all", action="store_true", help=f"list every difference, not only {_MOST_SHOWN}")
    arguments = parser.parse_args()
    old, new = fingerprint_of(arguments.old), fingerprint_of(arguments.new)
    sys.exit(not report(old, new, None if arguments.all else _MOST_SHOWN))


if __name__ == "__main__":
    main()
