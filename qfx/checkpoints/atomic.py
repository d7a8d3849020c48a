"""Replaces a checkpoint's files atomically, and preserves the other files in its directory.

Files are written to the subdirectory `_STAGING`. Renaming it to `_PENDING` commits the save. The files are then moved
to the parent directory by the same call or, if that is interrupted, by the next save or load.
"""

import contextlib
import functools
import json
import operator
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from ..errors import QfxError

_STAGING, _PENDING, _LOCK = ".qfx-staging", ".qfx-pending", ".qfx-lock"
_FILE_LIST = ".names"
# transformers' names for weight files, shards and indices. The groups capture the variant.
_WEIGHT_FILE_PATTERN = re.compile(
    r"model(\.[^/]+?)?(?:-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index(\.[^/]+)?\.json"
)
_SHARD_PATTERN = re.compile(r"-\d{5}-of-\d{5}\.safetensors$")
_ACL_ATTRIBUTE = "system.posix_acl_access"


@contextlib.contextmanager
def write_atomically(directory: Path) -> Iterator[Path]:
    """Yields an empty directory. On success, its files replace same-named files and old weights in `directory`."""
    staging = directory / _STAGING
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with _lock_directory(directory):
            _recover_pending_save(directory)
            shutil.rmtree(staging, ignore_errors=True)  # left by a save that was killed
            try:
                staging.mkdir()
                yield staging
                _commit_staging(directory)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
            _move_pending_files(directory)
    except (OSError, SafetensorError) as error:
        raise QfxError(f"cannot save to {directory}: {error}") from error


def finish_interrupted_save(directory: Path) -> bool:
    """Completes a save that was interrupted after its commit. Returns whether there was one."""
    if not (directory / _PENDING).is_dir():
        return False
    try:
        with _lock_directory(directory):
            _recover_pending_save(directory)
    except OSError as error:
        raise QfxError(f"cannot move an interrupted save from {directory / _PENDING} to its parent: {error}") from error
    return True


def find_replaced_weights(directory: Path, new_names: Collection[str]) -> list[Path]:
    """Returns the weight files in `directory` that a save of `new_names` overwrites or deletes.

    Those of other variants stay, and so do shards that no index lists, which belong to another checkpoint.
    """
    variants = set(map(get_variant, new_names)) - {None}
    old_names = {name for name in os.listdir(directory) if get_variant(name) in variants}
    names = {name for name in old_names if name in new_names or not _SHARD_PATTERN.search(name)}
    for index_name in [name for name in names if _is_index(name)]:
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):  # corrupt
            names |= old_names.intersection(json.loads((directory / index_name).read_bytes())["weight_map"].values())
    return [directory / name for name in sorted(names) if not (directory / name).is_dir()]


def get_variant(file_name: str) -> str | None:
    """Returns a weight file's variant, such as ".fp16" or "" for the default, and None for any other file."""
    match = _WEIGHT_FILE_PATTERN.fullmatch(file_name)
    return match and (match[1] or match[2] or "")


def _recover_pending_save(directory: Path) -> None:
    file_list = directory / _PENDING / _FILE_LIST
    if file_list.exists():
        new_names = file_list.read_text(encoding="utf-8").splitlines()
        for path in (*find_replaced_weights(directory, new_names), *map(directory.joinpath, new_names)):
            if path.exists() and path.stat().st_mtime_ns > file_list.stat().st_mtime_ns:
                raise QfxError(
                    f"{path} is newer than the interrupted save in {file_list.parent}, which would replace it; "
                    "remove either that directory or the newer file"
                )
    _move_pending_files(directory)


def _commit_staging(directory: Path) -> None:
    staging = directory / _STAGING
    names = _list_files(staging)
    for name in names:
        if (directory / name).is_dir():
            raise IsADirectoryError(f"{directory / name} is a directory")
        for parent in map(directory.joinpath, Path(name).parents):
            if os.path.lexists(parent) and not parent.is_dir():
                raise NotADirectoryError(f"{parent} is not a directory")
    (staging / _FILE_LIST).write_text("\n".join(names), encoding="utf-8")
    # safetensors creates files with mode 0600. Apply the umask instead, unless the replaced files are more private.
    replaced_paths = filter(Path.exists, (*find_replaced_weights(directory, names), *map(directory.joinpath, names)))
    replaced_modes = [path.stat().st_mode | 0o600 for path in replaced_paths] or [0o666]
    weight_mode = (staging / _FILE_LIST).stat().st_mode & functools.reduce(operator.or_, replaced_modes) & 0o666
    for name in (*names, _FILE_LIST):
        _sync_path(staging / name)  # first, since the file may become read-only
        if (directory / name).exists() and name != _FILE_LIST:
            _copy_permissions(directory / name, staging / name)
        elif get_variant(name) is not None:
            (staging / name).chmod(weight_mode)
    for subdirectory, _, _ in os.walk(staging):
        _sync_path(Path(subdirectory))
    staging.rename(directory / _PENDING)
    _sync_path(directory)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copies the mode and, as far as this process and file system allow, the group, the owner and the ACL."""
    status = source.stat()
    for owner in ((-1, status.st_gid), (status.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(destination, *owner)
    shutil.copymode(source, destination)
    if hasattr(os, "getxattr"):
        with contextlib.suppress(OSError):
            os.setxattr(destination, _ACL_ATTRIBUTE, os.getxattr(source, _ACL_ATTRIBUTE))


def _move_pending_files(directory: Path) -> None:
    """Moves the committed files to `directory`, and deletes the rest of the checkpoint that they replace. Idempotent.

    A symbolic link is replaced or deleted itself. Its target, which other directories may share, is never written.
    """
    pending = directory / _PENDING
    if (pending / _FILE_LIST).exists():
        new_names = (pending / _FILE_LIST).read_text(encoding="utf-8").splitlines()
        stale_paths = [path for path in find_replaced_weights(directory, new_names) if path.name not in new_names]
        # An old index is deleted or replaced last: after an interruption, it still identifies the remaining shards.
        names = _list_files(pending)
        index_names = [name for name in names if _is_index(name) and (directory / name).exists()]
        _move_files([name for name in names if name not in index_names], pending, directory)
        for path in sorted(stale_paths, key=lambda path: _is_index(path.name)):
            path.unlink()
        _move_files(index_names, pending, directory)
        for parent in {(directory / name).parent for name in new_names}:
            _sync_path(parent)
    if pending.exists():
        shutil.rmtree(pending)


def _move_files(names: list[str], source: Path, destination: Path) -> None:
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(destination / name)


def _is_index(file_name: str) -> bool:
    return file_name.endswith(".json") and get_variant(file_name) is not None


def _list_files(directory: Path) -> list[str]:
    """Returns the relative paths of the files in `directory` and its subdirectories, without `_FILE_LIST`."""
    paths = (Path(parent, name) for parent, _, names in os.walk(directory) for name in names)
    return sorted({path.relative_to(directory).as_posix() for path in paths} - {_FILE_LIST})


def _sync_path(path: Path) -> None:
    if os.name == "posix" or path.is_file():  # Windows cannot open a directory
        descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    with FileLock(directory / _LOCK):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # a waiting FileLock detects the unlink and creates a new file
                (directory / _LOCK).unlink()
