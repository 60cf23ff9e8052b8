"""Write a file whole or not at all."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import RunError


@contextmanager
def whole_file(path: Path, suffixes: str, overwrite: bool = True) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which takes its place if the block ends well."""
    if path.suffix.lower() not in suffixes.split():
        raise RunError(f"{path} must end in one of {suffixes}")
    if path.is_dir() or path.exists() and not overwrite:
        raise RunError(f"{path} exists already; choose another name, or remove it")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-")
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None
    with scratch as folder:
        partial = Path(folder, "file" + path.suffix.lower())
        try:
            yield partial
            partial.replace(path)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
                raise
            raise RunError(f"cannot write {path}: {error.strerror}") from None
