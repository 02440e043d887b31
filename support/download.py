"""Fetching pretrained files: once, with the size announced, and with advice when there is no network."""

import hashlib
import shutil
import urllib.request
from http.client import HTTPException
from pathlib import Path

import torch
from filelock import FileLock
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from tqdm import tqdm

from support.cli import STDERR, say
from support.errors import UserError, require
from support.files import atomic

COPY_CACHE = "Run this once on a connected machine and copy its ~/.cache/huggingface here"


def in_hub_cache(repo: str, name: str) -> Path | None:
    found = try_to_load_from_cache(repo, name)
    return Path(found) if isinstance(found, str) else None


def from_hub(repo: str, name: str, size: str, advice: str = COPY_CACHE) -> Path:
    if cached := in_hub_cache(repo, name):
        return cached
    what = f"{name} ({size}) from https://huggingface.co/{repo}"
    say(f"downloading {what}")
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 10**6)  # more overflows httpx2's timer
    try:
        return Path(hf_hub_download(repo, name))
    except Exception as error:  # the hub client raises its own errors and those of its HTTP library
        raise UserError(f"could not download {what} ({type(error).__name__}). {advice}") from error


def from_url(url: str, size: str, advice: str, checksum: str) -> Path:
    path = Path(torch.hub.get_dir()) / "nanorit" / url.rsplit("/", 1)[1]
    if not path.exists():
        with FileLock(f"{path}.lock"):  # one process downloads, and the others find its file
            if not path.exists():
                with atomic(path) as scratch:
                    fetch(url, size, advice, scratch)
                    verify(scratch, checksum, url)
    verify(path, checksum, str(path))
    return path


def fetch(url: str, size: str, advice: str, path: Path) -> None:
    say(f"downloading {url} ({size})", any_process=True)
    try:
        with urllib.request.urlopen(url, timeout=15) as response, open(path, "wb") as file:
            with tqdm.wrapattr(response, "read", response.length, file=STDERR, mininterval=2) as counted:
                shutil.copyfileobj(counted, file)
            require(not response.length, f"the download of {url} was cut short. Try again")
    except (OSError, HTTPException) as error:
        raise UserError(f"could not download {url} ({size}): {error}. {advice}") from error


def verify(path: Path, checksum: str, name: str) -> None:
    """`checksum` is a prefix of the file's SHA-256, or `git:` and its git blob id."""
    is_blob = checksum.startswith("git:")
    start = hashlib.sha1(b"blob %d\0" % path.stat().st_size) if is_blob else hashlib.sha256()
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, lambda: start).hexdigest()
    matches = digest.startswith(checksum.removeprefix("git:"))
    require(matches, f"{name} is not the published file: its hash should be {checksum}")
