"""Fetching pretrained files: once, with the size announced, and with advice when there is no network."""

import hashlib
import json
import shutil
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
from huggingface_hub import constants
from torch import Tensor
from tqdm import tqdm

from support import pth
from support.cli import STDERR, say
from support.errors import UserError, require
from support.files import (
    atomic,
    locked,
    read_tensors,
    require_space,
    scratch_folder,
    write_json,
    write_tensors,
)

COPY_CACHE = "Run this once on a connected machine and copy its ~/.cache/huggingface here"
MAKE_ROOM = "Free some, or set HF_HOME to a folder on another disk"
TIMEOUT = 30  # seconds without a reply
CONNECTIONS = 4
RETRIES = 2


@contextmanager
def downloading(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the Hub's client raises its own errors and those of its HTTP library
        cause = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
        raise UserError(f"could not download {what}: {cause}. {advice}") from error


def in_hub_cache(repo: str, name: str, revision: str | None = None) -> Path | None:
    found = hub.try_to_load_from_cache(repo, name, revision=revision)
    return Path(found) if isinstance(found, str) else None


def from_hub(repo: str, name: str, size: str, advice: str = COPY_CACHE, revision: str | None = None) -> Path:
    if cached := in_hub_cache(repo, name, revision):
        return cached
    what = f"{name} ({size}) from https://huggingface.co/{repo}"
    say(f"downloading {what}")
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 10**6)  # more overflows httpx2's timer
    with downloading(what, advice):
        return Path(hub.hf_hub_download(repo, name, revision=revision))


def hub_folder() -> Path:
    """Where the Hub's client lets other programs keep what they make of its files."""
    return Path(constants.HF_ASSETS_CACHE, "nanorit")


class RangesIgnored(UserError):
    pass


class Remote:
    """One set of weights in a file from torch.save on the Hub. Nothing else of that file is downloaded."""

    def __init__(self, repo: str, name: str, entry: str | None = None) -> None:
        self.repo = repo
        self.name = name
        self.entry = entry
        self.what = f"{name} from https://huggingface.co/{repo}"
        self.folder = hub_folder() / repo / name
        self.kept = self.folder / f"{entry or 'weights'}.safetensors"
        self.parts = self.kept.with_suffix(".parts")  # each tensor as it arrives, until all have
        self.record = self.folder / "source.json"  # so that all parts and sets come from one revision

    def source(self) -> dict[str, Any]:
        return json.loads(self.record.read_text()) if self.record.exists() else {}

    def local(self) -> Path | None:
        """What an earlier download kept, or else the whole file in the Hub's cache."""
        if self.kept.exists():
            return self.kept
        recorded = in_hub_cache(self.repo, self.name, self.source().get("revision"))
        return recorded or in_hub_cache(self.repo, self.name)

    def bytes_begun(self) -> int:
        """What an earlier try left, which this one reuses or replaces."""
        files = *self.parts.glob("*"), *scratch_folder(self.kept).glob("*")
        return sum(path.stat().st_size for path in files)

    def load(self, advice: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The weights, and the flags that were saved with them."""
        if not self.local():
            with locked(self.folder, wait=True), downloading(self.what, advice):
                self.download(advice)
        path = self.local() or self.kept
        if path == self.kept:
            tensors, record = read_tensors(path)
            return tensors, record["flags"]
        return pth.load(path, self.entry)

    def download(self, advice: str) -> None:
        if not self.record.exists():
            found = hub.get_hf_file_metadata(hub.hf_hub_url(self.repo, self.name), timeout=TIMEOUT)
            require(found.commit_hash and found.size, f"the server gave no revision for {self.what}")
            write_json(self.record, {"revision": found.commit_hash, "bytes": found.size})
        if self.local():  # another process may have been quicker
            return
        source = self.source()
        try:
            file = pth.File(self.what, partial(self.read, source), source["bytes"])
        except RangesIgnored:
            require_space({Path(constants.HF_HUB_CACHE): source["bytes"]}, MAKE_ROOM)
            size = f"all {source['bytes'] / 1e9:.1f} GB, since the server sends no parts"
            from_hub(self.repo, self.name, size, advice, source["revision"])
            return
        say(f"downloading {self.entry or 'the weights'} of {self.what}, at revision {source['revision'][:7]}")
        write_tensors(self.kept, self.fetch(file), source | {"flags": file.flags()})
        shutil.rmtree(self.parts)

    def read(self, source: dict[str, Any], start: int, stop: int) -> bytes:
        url = hub.hf_hub_url(self.repo, self.name, revision=source["revision"])
        span = f"{start}-{stop - 1}"
        headers = hub.utils.build_hf_headers() | {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        with hub.utils.http_stream_backoff("GET", url, headers=headers, timeout=TIMEOUT) as reply:
            gone = f"{self.what} is no longer at the revision that was begun. Delete {self.folder}"
            require(reply.status_code != 404, gone)
            reply.raise_for_status()
            if reply.status_code == 200:
                raise RangesIgnored(f"the server sent all of {self.what} in place of a part. Try again")
            asked_for = reply.headers.get("Content-Range") == f"bytes {span}/{source['bytes']}"
            data = reply.read() if asked_for else b""
        require(len(data) == stop - start, f"the server sent a short or wrong part of {self.what}. Try again")
        return data

    def fetch(self, file: pth.File) -> dict[str, Tensor]:
        wanted = file.select(self.entry)
        records = dict.fromkeys(stored.record for stored in wanted.values())
        total = sum(file.records[record].file_size for record in records)
        require_space({self.folder: 2 * total - self.bytes_begun()}, MAKE_ROOM)  # parts, and the result
        self.parts.mkdir(exist_ok=True)

        def part(record: str) -> Path:
            return self.parts / str(file.records[record].header_offset)

        def download_part(record: str) -> int:
            raw = file.raw(record)
            size = len(file.checked(record, raw))
            part(record).write_bytes(raw)
            return size

        def fetch_part(record: str) -> int:
            with suppress(FileNotFoundError, UserError):  # a kill may have cut it short
                return len(file.checked(record, part(record).read_bytes()))
            for _ in range(RETRIES):
                with suppress(Exception):  # of hundreds of requests, one may well be dropped
                    return download_part(record)
            return download_part(record)

        bar = tqdm(total=total, unit="B", unit_scale=True, file=STDERR, mininterval=2)
        # Unlike an executor's, this pool's threads do not keep Ctrl-C waiting on a stalled connection.
        with (
            bar,
            ThreadPool(CONNECTIONS) as pool,
            downloading(self.what, "The same command fetches the rest"),
        ):
            for size in pool.imap_unordered(fetch_part, records):
                bar.update(size)
        return {key: file.tensor(stored, part(stored.record).read_bytes()) for key, stored in wanted.items()}


def from_url(url: str, size: str, advice: str, checksum: str) -> Path:
    path = Path(torch.hub.get_dir()) / "nanorit" / url.rsplit("/", 1)[1]
    if not path.exists():
        with locked(path.parent, wait=True):  # one process downloads, and the others find its file
            if not path.exists():
                with atomic(path) as scratch:
                    fetch(url, size, advice, scratch)
                    verify(scratch, checksum, url)
    verify(path, checksum, str(path))
    return path


def fetch(url: str, size: str, advice: str, path: Path) -> None:
    say(f"downloading {url} ({size})", any_process=True)
    with downloading(f"{url} ({size})", advice):
        response = urllib.request.urlopen(url, timeout=15)
        with response, open(path, "wb") as file:
            with tqdm.wrapattr(response, "read", response.length, file=STDERR, mininterval=2) as counted:
                shutil.copyfileobj(counted, file)
            require(not response.length, f"the download of {url} was cut short. Try again")


def verify(path: Path, checksum: str, name: str) -> None:
    """`checksum` is a prefix of the file's SHA-256, or `git:` and its git blob id."""
    is_blob = checksum.startswith("git:")
    start = hashlib.sha1(b"blob %d\0" % path.stat().st_size) if is_blob else hashlib.sha256()
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, lambda: start).hexdigest()
    matches = digest.startswith(checksum.removeprefix("git:"))
    require(matches, f"{name} is not the published file: its hash should be {checksum}")
