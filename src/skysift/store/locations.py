"""Turn a path or a URL into the folder that it names."""

import os
import re

from skysift.config.options import PathLike
from skysift.store.folder import Folder
from skysift.store.local_folder import LocalFolder
from skysift.store.remote_folder import RemoteFolder


def folder_at(location: PathLike) -> Folder:
    """The folder at a path or URL. A path is made absolute, since workers may start elsewhere."""
    text = re.sub(r"^(file|local)://", "", os.fspath(location))
    if "://" in text:
        return RemoteFolder(text.rstrip("/"))
    return LocalFolder(os.path.realpath(os.path.expanduser(text)))
