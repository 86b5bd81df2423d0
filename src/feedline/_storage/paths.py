"""Turns a reader's `paths` argument into files, by one rule for every folder and pattern."""

from __future__ import annotations

import difflib
import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any

from feedline._storage.compression import open_unpacked
from feedline._storage.file_names import (
    Kind,
    data_names,
    doubtful_folder,
    has_suffix,
    is_litter,
    is_set_aside,
    likely_copies,
    shard_problem,
    suffix_of,
    two_splits,
    unlike_tokens,
)
from feedline._storage.files import File, Files, listed, local_file
from feedline._storage.listing import (
    URL,
    Listing,
    add_remote,
    asked,
    info_of,
    local_path,
    open_url,
    reading,
    walk,
)
from feedline._storage.ranges import Spool, remote_stamp
from feedline._storage.tasks import AT_ONCE, concurrently
from feedline.errors import DataError, PlanError, redacted

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_STORE = re.compile(r"(https?|s3a?|gs|gcs|abfs|az)://(?!.*::)")
_PATTERN = re.compile(r"[*?[]")
_QUERY = re.compile(r"^(https?://[^?]*)\?.*", re.DOTALL)
_CHAIN = re.compile(r"((?:\w*cache::)*)((?:\[.*?\]|.)*?)(::.*)?$", re.DOTALL)
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)(?:\.\.([1-9]\d*))?|([^{}]*,[^{}]*))\}")
_ANY_OF_SUFFIXES = re.compile(r"\*\.\{[^{}/]*\}[.\w]*$")
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|pre|a )", re.IGNORECASE)
_WEB_PAGE_NAME = re.compile(r"\.[sx]?html?$", re.IGNORECASE)
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", ".metadata.json": "Iceberg"}
_MOST_COMPARED = 256 << 20
_MOST_SAMPLED = 64
_AS_A_LIST = "pass the files as a list"


def resolve_paths(
    paths: Paths,
    step: str,
    *,
    kind: Kind | None = None,
    storage_options: Mapping[str, Any] | None = None,
    recursive: bool = False,
    joins_splits: bool = False,
) -> Files:
    """The files behind a file, a folder, a pattern, an fsspec URL or a list of those.

    `step` is `here("read_x")`. A list keeps its order, and matches are sorted. A file that is
    named is always read. Folders and patterns leave out what is not data of this `kind`, and
    `Files.notes` tells which. They are refused where their files may not be one whole dataset.
    """
    search = _Search(step, kind, storage_options, recursive or kind == "parquet", joins_splits)
    spellings, is_ordered = _spellings(paths, step)
    search.look_up(
        [path for given in spellings if _STORE.match(given) for path in _expanded(given)]
    )
    found = [file for given in spellings for file in search.files_at(given)]
    places = [place_of(file).split("/") for file in found]
    parents = zip(*(place[:-1] for place in places), strict=False)
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, parents)))
    files = Files(
        replace(file, name="/".join(place[shared:]), first_sample=_first_sample(file, number))
        for number, (file, place) in enumerate(zip(found, places, strict=True))
    )
    files.left_out = tuple(search.left_out)
    files.is_listed = is_ordered and not search.has_sorted
    return files


def remote_file(url: str, step: str, storage_options: Mapping[str, Any] | None) -> File | None:
    """The file at exactly this URL, which is no pattern, or None if there is none."""
    with reading(url, step, storage_options):
        filesystem, path = open_url(url, step, storage_options)
        if (info := info_of(filesystem, path)) is None or info["type"] == "directory":
            return None
    search = _Search(step, None, storage_options, False, False, given=url)
    return search._remote_file(filesystem, path, info)


def _first_sample(file: File, number: int) -> str:
    """Not of every file, for opening thousands would hold up the first batch."""
    with suppress(DataError):  # Reading it will tell.
        if file.is_local and number < _MOST_SAMPLED:
            return file.sample()
    return ""


def place_of(file: File) -> str:
    """The location, without what changes when a URL is signed anew."""
    if file.filesystem is None:
        return file.location.replace(os.sep, "/")
    return redacted(_QUERY.sub(r"\1", file.location))


def _spellings(paths: Any, step: str) -> tuple[list[str], bool]:
    """The paths as text, and whether their order is the user's."""
    several = isinstance(paths, Iterable) and not isinstance(paths, (str, bytes, os.PathLike))
    items = list(paths) if several and not hasattr(paths, "read") else [paths]
    for item in items:
        if not isinstance(item, (str, os.PathLike)) or not os.fspath(item):
            raise PlanError(
                f"{step} needs a file, a folder, a glob, a URL or a list of them, but got "
                f"{redacted(repr(item))[:80]}."
            )
    if not items:
        raise PlanError(f"{step} got an empty list of files. Did a glob match nothing?")
    names = [os.fsdecode(item) for item in items]
    # A set's order, and that of `Path.glob`, differs from one process or machine to the next.
    unordered = isinstance(paths, (set, frozenset)) or hasattr(paths, "__next__")
    return sorted(names) if unordered else names, not unordered


def _expanded(path: str) -> Iterator[str]:
    """With `{000..127}` and `{a,b}` spelt out, as a shell does. Braces that are a name stay."""
    if "{" not in path:
        yield path
        return
    if URL.match(path):
        braces = _BRACES.search(_QUERY.sub(r"\1", path))
    else:
        path = local_path(path)
        braces = None if os.path.lexists(path) else _BRACES.search(path, len(_literal_folder(path)))
    if braces is None:
        yield path
        return
    first, last, stride, choices = braces.groups()
    if choices is not None:
        items: Iterable[str] = choices.split(",")
    else:
        width = max((len(end) for end in (first, last) if end.startswith("0")), default=0)
        sign = 1 if int(first) <= int(last) else -1
        numbers = range(int(first), int(last) + sign, sign * int(stride or 1))
        items = (f"{number:0{width}}" for number in numbers)
    seen = set()  # Inner braces are spelt out first, which repeats the outer ones' other choices.
    for item in items:
        for spelt in _expanded(path[: braces.start()] + item + path[braces.end() :]):
            if spelt not in seen:
                seen.add(spelt)
                yield spelt


class _NoMatch(PlanError):
    """In "*.{csv,tsv}", one of the suffixes may have no files."""


@dataclass
class _Search:
    """Finds the files behind one reader's paths, and notes what it left out."""

    step: str
    kind: Kind | None
    storage_options: Mapping[str, Any] | None
    recursive: bool
    joins_splits: bool
    left_out: list[str] = field(default_factory=list)
    has_sorted: bool = False
    given: str = ""
    """The path at hand."""
    known: dict[str, Mapping[str, Any] | None] = field(default_factory=dict)
    """What `look_up` found."""
    spool: Spool = field(default_factory=Spool)

    def look_up(self, urls: list[str]) -> None:
        """Asks about many URLs at once."""
        # fsspec keeps a file system for each thread, and this generator runs on the caller's.
        opened = (open_url(url, self.step, self.storage_options) for url in urls)
        infos = concurrently(lambda pair: info_of(*pair), opened, min(len(urls), 2 * AT_ONCE))
        with closing(infos):
            for url in urls:
                with reading(url, self.step, self.storage_options):
                    self.known[url] = next(infos)

    def files_at(self, given: str) -> list[File]:
        found, failure = [], None
        for path in _expanded(given):
            try:
                found += self._at(path)
            except _NoMatch as error:
                if not _ANY_OF_SUFFIXES.search(given):
                    raise PlanError(str(error)) from None
                failure = error
        if not found:
            raise PlanError(str(failure))
        return found

    def _at(self, path: str) -> list[File]:
        self.given = path
        with reading(path, self.step, self.storage_options):
            return self._remote(path) if URL.match(path) else self._local(local_path(path))

    def _local(self, path: str) -> list[File]:
        if os.path.isdir(path):
            return self._in_folder(walk(path, _absolute(path), deep=self.recursive))
        if os.path.lexists(path):
            return [self._local_file(path)]
        if not _PATTERN.search(path):
            raise self._missing(_near_miss(path))
        literal = _literal_folder(path)
        listing, pattern = Listing(literal, _absolute(literal)), path[len(literal) :].lstrip(os.sep)
        for name in set(glob.glob(pattern, root_dir=literal or None, recursive=True)):
            if not os.path.isdir(os.path.join(literal, name)):
                group = listing.litter if is_litter(name) else listing.files
                group.append(name.replace(os.sep, "/"))
        return self._matching(listing, pattern)

    def _remote(self, url: str) -> list[File]:
        filesystem, path = open_url(url, self.step, self.storage_options)
        info = self.known[url] if url in self.known else info_of(filesystem, path)
        if info is not None:
            if info["type"] == "directory":
                return self._in_folder(walk(redacted(url), path, filesystem, deep=self.recursive))
            return [self._remote_file(filesystem, path, info)]
        if not _PATTERN.search(_QUERY.sub(r"\1", path)):
            raise self._missing("")
        literal = _PATTERN.split(path)[0].rpartition("/")[0]
        listing = Listing(redacted(url), literal, filesystem)
        add_remote(listing, asked(lambda: filesystem.glob(path, detail=True)))
        return self._matching(listing, path[len(literal) :].lstrip("/"))

    def _local_file(self, path: str) -> File:
        if os.path.exists(path) and not os.path.isfile(path):
            raise PlanError(
                f"{self.step} needs a regular file, and {path} is a pipe or a device, "
                "which cannot be read a second time.\n  Save its content to a file first."
            )
        return local_file(path, "", _absolute(path))

    def _remote_file(self, filesystem: Any, path: str, info: Mapping[str, Any]) -> File:
        # A chained URL may have caches before the path, and the archive that holds it after.
        caches, _, outer = _CHAIN.findall(self.given)[0]
        url = caches + (filesystem.fs if caches else filesystem).unstrip_protocol(path) + outer
        if info.get("size") is None:
            raise PlanError(
                f"{self.step} cannot tell the size of {redacted(url)}, so a cut download would "
                "pass for the whole.\n  Download it first."
            )
        size, stamp = int(info["size"]), remote_stamp(info)
        file = File(
            redacted(url), "", size, stamp, path, filesystem=filesystem, url=url, spool=self.spool
        )
        if self.kind is not None and info.get("mimetype") == "text/html":
            self._check_no_web_page(file)
        if os.path.isfile(archive := local_path(outer.removeprefix("::"))):
            whole = self._local_file(archive)
            return replace(file, touched=whole.touched, archive=whole)
        # The members of a tar archive may all have one fixed time.
        is_stamped = bool(stamp) and not (outer and stamp.startswith("mtime"))
        return file if is_stamped else replace(file, nonce=os.urandom(8).hex())

    def _check_no_web_page(self, file: File) -> None:
        """Its content decides, for some servers call any file HTML."""
        if not _WEB_PAGE_NAME.search(place_of(file)) and _WEB_PAGE.match(file.head(256)):
            raise PlanError(
                f"{self.step} got a web page from {file.path}, such as a login page or a list of "
                "files.\n  Pass the URL of the raw file, or for a folder a pattern such as "
                "'folder/*.csv'. To read the page itself, download it first."
            )

    def _file(self, listing: Listing, name: str) -> File:
        if listing.filesystem is None:
            return self._local_file(os.path.join(listing.shown, name))
        path = f"{listing.root}/{name}" if listing.root else name
        return self._remote_file(listing.filesystem, path, listing.infos[name])

    def _in_folder(self, listing: Listing) -> list[File]:
        found = sorted(listing.files + listing.special)
        names = data_names(found, self.kind, in_folder=True)
        folder = listing.shown.rstrip("/")
        if not names:
            others = sorted(listing.folders) + found + sorted(listing.litter)
            advice = f"\n  To read subfolders too, pass {_within(folder, '**')!r}."
            raise PlanError(
                f"{self.step} found no data files in {listing.shown}, which holds "
                + (f"only {listed(others)}." if others else "nothing.")
                + f"\n  To read any of those files, {_AS_A_LIST}." * bool(found)
                + advice * bool(listing.folders)
            )
        if not self.recursive:
            self._check_subfolders(listing, {suffix_of(name) for name in names})
            self.left_out += [f"{name}/" for name in sorted(listing.folders)]
        return self._chosen(listing, names, lambda name: True)

    def _check_subfolders(self, listing: Listing, suffixes: set[str]) -> None:
        for subfolder in sorted(listing.folders):
            if is_set_aside(f"{subfolder}/"):
                continue
            inner: list[str] = []
            with suppress(OSError):  # What cannot be listed is not this user's data.
                inner = walk("", f"{listing.root}/{subfolder}", listing.filesystem).files
            alike = [n for n in inner if suffix_of(n) in suffixes or has_suffix(n, self.kind)]
            if alike := data_names(alike, self.kind, in_folder=True):
                folder = listing.shown.rstrip("/")
                raise PlanError(
                    f"{self.step} found data both in {listing.shown} and in its subfolders, such "
                    f"as {subfolder}/{min(alike)}.\n  Pass {_within(folder, '**')!r} to read "
                    f"those too, or {_within(folder, '*')!r} to leave them out."
                )

    def _matching(self, listing: Listing, pattern: str) -> list[File]:
        found = sorted(listing.files)
        if not found:
            is_relative = listing.filesystem is None and not os.path.isabs(listing.shown)
            where = f" in {os.getcwd()}" * is_relative
            raise _NoMatch(f"{self.step} found no file that matches {self.given!r}{where}.")
        # A pattern such as "*.log" says that its matches are the data.
        names = data_names(found, self.kind, in_folder=False) or found
        if self.kind != "parquet" and (folder := doubtful_folder(found, names)):
            raise PlanError(
                f"{self.step} cannot tell whether {folder}/, which {self.given!r} matches, holds "
                f"data or a backup.\n  Pass a pattern that leaves it out, or {_AS_A_LIST}."
            )
        last = pattern.replace(os.sep, "/").rpartition("/")[2]
        return self._chosen(
            listing, names, lambda name: fnmatchcase(posixpath.basename(name), last)
        )

    def _chosen(
        self, listing: Listing, names: list[str], is_wanted: Callable[[str], bool]
    ) -> list[File]:
        """The files of a folder or a pattern, each once, unless they are not one whole dataset."""
        self.has_sorted = True
        if self.kind is not None:
            self._check_no_table_log(listing)
            names = self._without_copies(listing, self._committed(listing, names))
            if problem := shard_problem(names, is_wanted):
                raise PlanError(
                    f"{self.step} found in {self.given} {problem}.\n"
                    f"  Copy or write the set again. To read what is there, {_AS_A_LIST}."
                )
            if not self.joins_splits and (pair := two_splits(names, self.kind)):
                raise PlanError(
                    f"{self.step} found several splits in {self.given}, such as {pair[0]} and "
                    f"{pair[1]}, and would join them.\n  Pass a pattern or a folder for one "
                    f"split. To join them, {_AS_A_LIST}, or a list of one pattern for each split."
                )
            if self.kind == "tokens" and (pair := unlike_tokens(names)):
                raise PlanError(
                    f"{self.step} found {pair[0]} beside {pair[1]} in {self.given}, and cannot "
                    "tell whether both hold tokens.\n  Pass a pattern that matches only the data. "
                    f"To read both, {_AS_A_LIST}."
                )
        self.left_out += sorted({*listing.files, *listing.special, *listing.litter} - {*names})
        return [self._file(listing, name) for name in names]

    def _check_no_table_log(self, listing: Listing) -> None:
        if self.kind != "parquet":
            return
        names = [*listing.folders, *listing.litter, *listing.files]
        for mark, table in _TABLE_LOGS.items():
            if any(mark in name for name in names) or _holds(listing, mark):
                raise PlanError(
                    f"{self.step} got the folder of a {table} table, whose files may hold rows "
                    "that were deleted or replaced.\n"
                    f"  Pass its current files, as a {table} library lists them."
                )

    def _committed(self, listing: Listing, names: list[str]) -> list[str]:
        """A Spark stream logs the files that it has committed. Failed tasks leave others."""
        if not _holds(listing, "_spark_metadata"):
            return names
        shown, root = (posixpath.join(p, "_spark_metadata") for p in (listing.shown, listing.root))
        log, committed = walk(shown, root, listing.filesystem), set()
        batches = {int(name.split(".")[0]): name for name in log.files if name[0].isdecimal()}
        for number in sorted(batches, reverse=True):
            with self._file(log, batches[number]).open() as stream:
                committed.update(re.findall(r'"path": ?"[^"]*?([^"/]+)"', stream.read().decode()))
            if batches[number].endswith(".compact"):  # It repeats all earlier batches.
                break
        return [name for name in names if posixpath.basename(name) in committed] or names

    def _without_copies(self, listing: Listing, names: list[str]) -> list[str]:
        copies = set()
        if listing.filesystem is None:
            root = os.path.realpath(listing.root)
            places = {os.path.join(root, name): name for name in names}
            links = [path for path, name in places.items() if "/" in name or os.path.islink(path)]
            for link in links:
                if (target := os.path.realpath(link)) != link and target in places:
                    copies.add(places[link])
        budget = _MOST_COMPARED
        for name, original, is_sure in likely_copies([n for n in names if n not in copies]):
            copy, whole = self._file(listing, name), self._file(listing, original)
            budget -= whole.size
            if (budget >= 0 or not is_sure) and _starts_with(whole, copy):
                copies.add(name)
            elif is_sure:
                raise PlanError(
                    f"{self.step} found {name} beside {original} in {self.given}, and cannot tell "
                    "whether it is a copy.\n  Pass a pattern that matches only the data, or "
                    f"remove one. To read both, {_AS_A_LIST}."
                )
        return [name for name in names if name not in copies]

    def _missing(self, hint: str) -> PlanError:
        return PlanError(f"{self.step} found no file or folder {redacted(self.given)!r}.{hint}")


def _holds(listing: Listing, name: str) -> bool:
    path = posixpath.join(listing.root, name)
    if listing.filesystem is None:
        return os.path.isdir(path)
    with suppress(OSError):
        return "://" not in path and bool(listing.filesystem.isdir(path))  # No guess over HTTP.
    return False


def _within(folder: str, pattern: str) -> str:
    inner, mark, outer = folder.partition("::")
    return f"{inner.removesuffix('/')}/{pattern}{mark}{outer}"


def _starts_with(file: File, copy: File) -> bool:
    """Whether a file, unpacked, has all that a copy has."""
    opened = File.open if file.size == copy.size else open_unpacked
    with suppress(DataError), opened(file) as ours, opened(copy) as theirs:
        while piece := theirs.read(1 << 20):
            if ours.read(len(piece)) != piece:
                return False
        return True
    return False


def _absolute(path: str) -> str:
    # `abspath` folds "link/.." as text, which may name another file.
    return os.path.realpath(path) if ".." in path.split(os.sep) else os.path.abspath(path)


def _literal_folder(pattern: str) -> str:
    """The longest start of a pattern that is a folder as it stands, brackets and all."""
    folder = os.path.dirname(pattern)
    while folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return folder


def _near_miss(path: str) -> str:
    folder, name = os.path.split(path)
    siblings = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
    if close := difflib.get_close_matches(name, siblings, 1):
        return f"\n  Did you mean {os.path.join(folder, close[0])!r}?"
    return "" if os.path.isabs(path) else f"\n  The working directory is {os.getcwd()}."
