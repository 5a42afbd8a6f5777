"""Bring `.venv` up to date for one of the files in `requirements/`. The Makefile calls this first.

`lowest` has an environment of its own, `.venv-lowest`, with the oldest releases that pyproject.toml allows.
Calls that overlap take turns, and one that is interrupted is finished by the next.
"""

import fcntl
import hashlib
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / (".venv-lowest" if sys.argv[1:] == ["lowest"] else ".venv")


def main(group: str) -> None:
    if sys.version_info < (3, 14):
        sys.exit("batchspool needs Python 3.14 or later. Name one: make PYTHON=python3.14 ...")
    inputs = [ROOT / "pyproject.toml", *sorted((ROOT / "requirements").glob("*.txt"))]
    wanted = hashlib.sha256(b"".join([bytes(ROOT), *map(Path.read_bytes, inputs)])).hexdigest()
    created, installed = VENV / "created", VENV / f"installed-{group}"
    with (ROOT / ".venv.lock").open("a") as lock:
        if holds(installed, wanted):
            return
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Waiting for another make to finish setting up .venv", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        if holds(installed, wanted):
            return
        print(f"Installing requirements/{group}.txt into {VENV.name}", file=sys.stderr)
        pip = [VENV / "bin" / "python", "-m", "pip", "install", "--quiet"]
        # pip cannot mend a package that it was killed in the middle of, so start again then.
        if not holds(created, str(ROOT)):
            run([sys.executable, "-m", "venv", "--clear", VENV], lock.fileno())
        created.unlink(missing_ok=True)
        wishes = ROOT / "requirements" / f"{group}.txt"
        pins = write_floors() if group == "lowest" else wishes.with_stem("pins")
        run([*pip, "-c", pins, "-r", wishes], lock.fileno())
        if (alone := wishes.with_stem(f"{group}-no-deps")).exists():
            run([*pip, "--no-deps", "-r", alone], lock.fileno())
        created.write_text(str(ROOT))
        installed.write_text(wanted)


def write_floors() -> Path:
    """Return a file that pins every dependency at its declared minimum."""
    import tomllib  # Here, so that an old Python gets as far as the message.

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    floors = VENV / "floors.txt"
    floors.write_text("".join(f"{line.replace('>=', '==')}\n" for group in groups for line in group))
    return floors


def holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_text() == text and (VENV / "bin" / "python").exists()


def run(command: list[str | Path], lock: int) -> None:
    # The child inherits the lock, so that nobody else starts while an orphaned pip is still at work.
    if code := subprocess.call(command, cwd=ROOT, pass_fds=[lock]):
        sys.exit(code)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    main(sys.argv[1])
