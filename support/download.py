"""Fetching pretrained files: once, with the size announced, and with advice when there is no network."""

import hashlib
import shutil
import tempfile
import urllib.request
from http.client import HTTPException
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from support.cli import say
from support.errors import UserError, require

COPY_CACHE = "Run this once on a connected machine and copy its ~/.cache/huggingface here"


def from_hub(repo: str, name: str, size: str, advice: str = COPY_CACHE) -> Path:
    cached = try_to_load_from_cache(repo, name)
    if isinstance(cached, str):
        return Path(cached)
    what = f"{name} ({size}) from https://huggingface.co/{repo}"
    say(f"downloading {what}")
    try:
        return Path(hf_hub_download(repo, name))
    except Exception as error:  # the hub client raises its own errors and those of its HTTP library
        raise UserError(f"could not download {what} ({type(error).__name__}). {advice}") from error


def from_url(url: str, size: str, advice: str, checksum: str = "") -> Path:
    path = Path(torch.hub.get_dir()) / "nanorit" / url.rsplit("/", 1)[1]
    if not path.exists():
        say(f"downloading {url} ({size})")
        try:
            with urllib.request.urlopen(url, timeout=15) as response:
                path.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # one for each process
                    with open(scratch := Path(folder) / path.name, "wb") as file:
                        shutil.copyfileobj(response, file)
                    require(not response.length, f"the download of {url} was cut short. Try again")
                    verify(scratch, checksum, url)
                    scratch.replace(path)
        except (OSError, HTTPException) as error:
            raise UserError(f"could not download {url} ({size}): {error}. {advice}") from error
    verify(path, checksum, str(path))
    return path


def verify(path: Path, checksum: str, name: str) -> None:
    """`checksum` is a prefix of the file's SHA-256, or `git:` and its git blob id, or empty if unknown."""
    if checksum:
        data = path.read_bytes()
        blob = "git:" + hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        matches = hashlib.sha256(data).hexdigest().startswith(checksum) or blob.startswith(checksum)
        require(matches, f"{name} is not the published file: its hash should be {checksum}")
