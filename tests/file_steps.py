"""Take steps on files in the working directory, and write down what came of each and what the folder then holds.

Usage: python file_steps.py STEPS_AS_JSON OUTPUT
"""

import ctypes
import json
import mmap
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path


def write(path, mode, data):
    with path.open(mode) as file:
        file.write(data)


def save_atomically(path, _):
    (draft := Path(f"{path}.tmp")).write_bytes(b"new")
    draft.replace(path)


def write_from_c(path, _):
    libc = ctypes.CDLL(None)
    if (file := libc.creat(bytes(path), 0o644)) >= 0:
        libc.write(file, b"from C", 6)
        libc.close(file)
    return file >= 0


def write_by_memory_map(path, _):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[0] = ord("!")


def remove_by_descriptor(path, _):
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.unlink(path.name, dir_fd=folder)
    finally:
        os.close(folder)


def write_from_inside(folder, path):
    os.chdir(folder)
    try:
        Path(path.name).write_bytes(b"inside")
        return os.path.relpath(Path.cwd(), ROOT), sorted(each.name for each in Path("..").iterdir())
    finally:
        os.chdir(ROOT)


def add_to_database(*_):
    with closing(sqlite3.connect("runs.db")) as database, database:
        database.execute("insert into runs values (1)")
        return database.execute("select count(*) from runs").fetchone()


def shell(line):
    return lambda *paths: subprocess.run(["sh", "-c", line, "sh", *paths], check=False, capture_output=True).returncode


STEPS = {
    "overwrite": lambda path, _: write(path, "wb", b"new"),
    "append": lambda path, _: write(path, "ab", b"more"),
    "edit": lambda path, _: write(path, "r+b", b"X"),
    "create": lambda path, _: write(path, "xb", b"first"),
    "truncate": lambda path, _: os.truncate(path, 2),
    "save atomically": save_atomically,
    "write from C": write_from_c,
    "write by memory map": write_by_memory_map,
    "write from inside": write_from_inside,
    "add to database": add_to_database,
    "chmod": lambda path, _: path.chmod(0o700) if path.is_file() else None,
    "touch": lambda path, _: path.touch(),
    "mkdir": lambda path, _: path.mkdir(parents=True),
    "unlink": lambda path, _: path.unlink(),
    "remove by descriptor": remove_by_descriptor,
    "rmdir": lambda path, _: path.rmdir(),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "rename": lambda path, other: str(path.rename(other)),
    "move": lambda path, other: str(shutil.move(path, other)),
    "copy": lambda path, other: str(shutil.copy2(path, other)),
    "symlink": lambda path, other: path.symlink_to(other.name),
    "> file": shell('echo new > "$1"'),
    "rm -rf": shell('rm -rf "$1"'),
    "mv": shell('mv "$1" "$2"'),
    "cp -r": shell('cp -r "$1" "$2"'),
    "sed -i": shell('sed -i s/old/new/ "$1"'),
    "find -delete": shell('find "$1" -name "*.pt" -delete'),
    "tar": shell('tar cf - "$1" | tar xf - -C "$2"'),
}


def attempt(name, *paths):
    try:
        return STEPS[name](*map(Path, paths))
    except (OSError, ValueError):  # which of two causes is named first differs between file systems
        return "failed"


def state_of(path):
    if path.is_symlink():
        return f"link to {path.readlink()}"
    if path.is_dir():
        return {each.name: state_of(each) for each in path.iterdir()}
    return path.stat().st_mode, path.read_bytes().hex()


if __name__ == "__main__":
    ROOT = Path.cwd()
    outcomes = [attempt(*step) for step in json.loads(sys.argv[1])]
    Path(sys.argv[2]).write_text(json.dumps([outcomes, state_of(ROOT)]))
