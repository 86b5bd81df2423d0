"""What names tell about the files of a folder: which are data, copies, shards or splits."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import permutations
from typing import Literal

Kind = Literal["csv", "jsonl", "parquet", "tfrecord", "tar", "numpy", "idx", "text", "tokens"]

_LITTER = re.compile(
    r"\..*|~\$.*|.*\.crc|.*_\$folder\$|_SUCCESS|_metadata|_common_metadata|_temporary"
    r"|_(started|committed)_\w+|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini|lost\+found"
    r"|@eaDir|\$RECYCLE\.BIN|System Volume Information|Icon\r|.*:Zone\.Identifier",
    re.DOTALL,
)
_PACKING = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|zz|zlib|zip)$", re.IGNORECASE)

# The patterns from here to `_ASIDE` are for names in lower case, without a packing suffix.
_SUFFIXES: dict[Kind, str] = {
    "csv": r"\.(csv|tsv|psv)",
    "jsonl": r"\.(jsonl|ndjson|jsonlines)",
    "parquet": r"\.(parquet|parq|pqt?)",
    "tfrecord": r"\.(tfrecords?|tfrec|records?)",
    "tar": r"\.(tar|tgz|tbz2?|txz|tzst)",
    "numpy": r"\.np[yz]",
    "idx": r"\.idx|idx\d-\w+",
}
_SHARED_SUFFIXES: dict[Kind, str] = {"text": r"\.te?xt", "tokens": r"\.(bin|npy)"}
"""Files of other kinds have these too."""
_HAS_SUFFIX = {kind: re.compile(suffix) for kind, suffix in (_SUFFIXES | _SHARED_SUFFIXES).items()}
_ANY_SUFFIX = re.compile(f"({'|'.join(f'(?P<{k}>{s})' for k, s in _SUFFIXES.items())})$")
_BACKUP = re.compile(
    r"(~|^#.*#|\.(bak|backup|bkp|old|orig|swp|tmp|crdownload|partial|inprogress)"
    r"|\.[a-z]+\.(part|download|incomplete|(bak|backup|old|orig)[-_.\d]+)|\._copying_)$"
)
_NOT_DATA = re.compile(
    r"^(readme|licen[cs]e|copying|notice|changelog|citation|(md5|sha\d*|check)sums?)(\.txt)?$"
    r"|^_?(success|done|failed|complete|finished|ready)$|^dataset_(infos?|dict)\.json$"
    r"|\.(md|rst|html?|pdf|docx?|xlsx?|py|ipynb|sh|r|sql|ya?ml|toml|ini|cfg|lock|done|names"
    r"|md5|sha\d*|sig|dvc|aria2|index|tfindex|tfrecord_idx|pbtxt|pkl|pickle|pth?|h5|arrow|feather"
    r"|db|sqlite|jpe?g|png|gif|bmp|tiff?|webp|svg|wav|mp[34]|flac)$"
)
_BESIDE_TOKENS = re.compile(r"\.(model|bpe|vocab|tiktoken|metadata|loss)$|tokeni[sz]er\.bin$")
_TEXT = re.compile(r"\.(txt|json|xml|log|out|err)$")
_RARELY_DATA = re.compile(
    r"\.(log(\.\d+)?|xml)$|^(slurm-.*|nohup)\.out$|^(notes?|description|info|requirements)\.txt$"
    r"|^std(out|err)$"
    r"|(^|[._-])(meta(data)?|info|config|schema|state|stats|index|manifest|features)\.json$"
)
_ASIDE = re.compile(r"_[^=]*|backups?|bak|.*\.(bak|backup|orig)|.*~")
"""Of a folder. Spark, Hive and pyarrow too leave out those that start with an underscore."""

_COPY_MARK = re.compile(
    r"^copy of |([ _.-]+(copy( ?\(?\d+\)?)?|backup|bak|old|orig)|(?P<count> ?\(\d+\)))(?=\.\w+$)",
    re.IGNORECASE,
)
_SHARD = re.compile(r"(?<!\d)(\d{1,9})[-_.]?of[-_.]?(\d{1,9})(?!\d)(-[0-9a-f]{16})?")
_SPLIT = re.compile(
    r"(?<![a-z])(?:(train(?:ing)?)|(test(?:ing)?|t10k)"
    r"|(val(?:id(?:ation)?)?)|(dev)|(eval(?:uation)?))"
)
_TRAIN, _VALIDATION, _DEV = 1, 3, 4
"""Their groups in `_SPLIT`."""
_SPLIT_WORD = re.compile(_SPLIT.pattern + r"(?:[-_]?set)?(?![a-z])")
_PLAIN_STEM = re.compile(r"(shard|part|chunk|data)*")
_NUMBERING = re.compile(r"\..*|[0-9a-f]{16,}|\d+[-_]?of[-_]?\d+|[\d_-]")


def is_litter(relative_path: str) -> bool:
    """Whether a name, or a folder on the way to it, is hidden or is a tool's by-product."""
    parts = relative_path.replace(os.sep, "/").split("/")
    return any(part not in (".", "..") and is_litter_name(part) for part in parts)


is_litter_name = _LITTER.fullmatch
is_packed = _PACKING.search


def composed(name: str) -> str:
    """macOS may store "é" as two characters, where other systems store one."""
    return unicodedata.normalize("NFC", name)


def _plain(name: str) -> str:
    return _PACKING.sub("", name.rpartition("/")[2].lower())


def suffix_of(name: str) -> str:
    return os.path.splitext(_plain(name))[1]


def has_suffix(name: str, kind: Kind | None) -> bool:
    return kind is not None and _HAS_SUFFIX[kind].search(_plain(name)) is not None


def is_set_aside(name: str) -> bool:
    """Whether it is a backup or an unfinished file, or lies in a folder for such."""
    folders = name.lower().split("/")[:-1]
    return bool(_BACKUP.search(_plain(name))) or any(map(_ASIDE.fullmatch, folders))


def doubtful_folder(names: Sequence[str], kept: Sequence[str]) -> str | None:
    """A folder such as backup/ that may be one of several alike, as no data lies beside it."""
    known, parents = set(kept), {name.rpartition("/")[0] for name in kept}
    for name in set(names) - known:
        parts = name.split("/")
        for at, part in enumerate(parts[:-1]):
            original = "/".join(parts[:at] + parts[at + 1 :])
            if _ASIDE.fullmatch(part.lower()):
                if original not in known and "/".join(parts[:at]) not in parents:
                    return "/".join(parts[: at + 1])
                break
    return None


def data_names(names: Sequence[str], kind: Kind | None, *, in_folder: bool) -> list[str]:
    """Those that may be data. A name that tells nothing stays, so that no rows are lost unseen."""
    kept = [name for name in names if not is_set_aside(name) and _may_be(name, kind, in_folder)]
    if any(has_suffix(name, kind) for name in kept):
        return [name for name in kept if not _RARELY_DATA.search(_plain(name))]
    return kept


def _may_be(name: str, kind: Kind | None, in_folder: bool) -> bool:
    plain = _plain(name)
    if kind is None or (kind == "text" and not in_folder):  # Source code and web pages are text.
        return True
    if _NOT_DATA.search(plain):
        return False
    if kind == "tokens" and _BESIDE_TOKENS.search(plain):
        return False
    if kind in _SHARED_SUFFIXES and _HAS_SUFFIX[kind].fullmatch(suffix_of(name)):
        return True
    if suffix := _ANY_SUFFIX.search(plain):
        return suffix.groupdict().get(kind) is not None
    if _TEXT.search(plain):
        return kind == "jsonl" or (kind == "csv" and not plain.endswith(".json"))
    if in_folder and kind in ("parquet", "tar", "numpy"):
        # Hive writes Parquet files without a suffix.
        return has_suffix(name, kind) or (kind == "parquet" and "." not in name.rpartition("/")[2])
    return True


def unlike_tokens(names: Sequence[str]) -> list[str]:
    """Two names whose suffixes differ by more than a number. Any bytes would pass for tokens."""
    kinds = {
        has_suffix(name, "tokens") or suffix_of(name).rstrip(".0123456789"): name for name in names
    }
    return sorted(kinds.values())[:2] if len(kinds) > 1 else []


def likely_copies(names: Sequence[str]) -> Iterator[tuple[str, str, bool]]:
    """Each name that reads as a packed or renamed copy, with the name of its original.

    The flag is false for a name such as "sales (1).csv", which browsers also give to other data.
    """
    originals: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (_unpacked(name) != name, len(name))):
        folder, slash, base = name.rpartition("/")
        unpacked = _unpacked(base)
        mark = _COPY_MARK.search(unpacked)
        original = originals.get(folder + slash + unpacked)
        if original is not None:
            yield name, original, True
        elif mark and (original := originals.get(folder + slash + _COPY_MARK.sub("", unpacked))):
            yield name, original, mark["count"] is None
        else:
            originals[folder + slash + unpacked] = name
            stem = folder + slash + os.path.splitext(unpacked)[0]
            if _ANY_SUFFIX.search(unpacked):
                originals.setdefault(stem, name)  # For "sales.zip" beside "sales.csv".


def _unpacked(name: str) -> str:
    return re.sub(r"\.tgz$", ".tar", _PACKING.sub("", name))


def shard_problem(names: Sequence[str], is_wanted: Callable[[str], bool]) -> str | None:
    """What is wrong with names such as "train-00002-of-00004", if anything.

    `is_wanted` tells whether a name would have been found, for a pattern may pick some shards.
    """
    sets = defaultdict[tuple[str, str, int], dict[int, str]](dict)
    for name in names:
        folder, slash, base = name.rpartition("/")
        if (shard := _SHARD.search(base)) and int(shard[1]) <= int(shard[2]):
            stem = _PACKING.sub("", _SHARD.sub("*", base, 1))
            sets[folder + slash, stem, int(shard[2])][int(shard[1])] = base
    anywhere = defaultdict[tuple[str, int], list[int]](list)
    for (_, stem, total), shards in sets.items():
        anywhere[stem, total] += shards
    firsts: dict[tuple[str, str], str] = {}
    for (folder, stem, total), shards in sets.items():
        base = next(iter(shards.values()))
        shard = _SHARD.search(base)
        assert shard is not None
        is_padded = len(shard[1]) == len(shard[2]) > 2
        if not is_padded and (len(shards) == 1 or total >= 1000):  # As in "top_10_of_2024".
            continue
        if (other := firsts.setdefault((folder, stem), base)) != base:
            return f"shards of two different sets, such as {folder}{other} and {folder}{base}"
        spread = anywhere[stem, total]
        if len(shards) >= total or len(set(spread)) == len(spread) >= total:
            continue
        first = int(total in shards)
        for number in range(first, first + min(total, 100_000)):
            missing = f"{base[: shard.start(1)]}{number:0{len(shard[1])}}{base[shard.end(1) :]}"
            if number not in shards and is_wanted(folder + missing):
                return f"only {len(shards):,} of {total:,} shards: {folder}{missing} is missing"
    return None


def two_splits(names: Sequence[str], kind: Kind) -> list[str]:
    """Two names that are of different splits, such as train-0 and test-0."""
    seen = defaultdict[tuple[str, str], dict[int | None, str]](dict)
    lowered = {  # As in KDDTrain.
        name: re.sub("(?<=[A-Za-z])(?=[A-Z][a-z])", "_", name).lower() for name in names
    }
    for name, lower in lowered.items():
        for word in _SPLIT.finditer(lower):
            before = lower[: word.start()]
            if kind == "parquet" and before.endswith("="):  # It becomes a column.
                continue
            splits = seen[before, _NUMBERING.sub("", lower[word.end() :].partition("/")[0])]
            splits.setdefault(word.lastindex, name)
            if len(splits) == 2:
                return list(splits.values())
    return _unlike_splits(lowered, kind)


def _unlike_splits(lowered: dict[str, str], kind: Kind) -> list[str]:
    """For names that differ in more than a split's word, which may then mean something else."""
    groups = defaultdict[frozenset[int | None], list[str]](list)
    for name, lower in lowered.items():
        found = _SPLIT_WORD.finditer(re.sub("=[^/]*", "", lower) if kind == "parquet" else lower)
        groups[frozenset(word.lastindex for word in found)].append(name)
    unnamed, is_tokens = groups.pop(frozenset(), []), kind == "tokens"

    def is_plain(name: str) -> bool:
        return bool(_PLAIN_STEM.fullmatch(_NUMBERING.sub("", _SPLIT_WORD.sub("", lowered[name]))))

    def is_sure(name: str, words: frozenset[int | None]) -> bool:
        """Unlike test_tube, val_owt and owt_test_5M can hardly mean anything but a split."""
        if words == {_DEV}:  # As in web_dev.
            return is_plain(name)
        rest = _SPLIT_WORD.split(lowered[name])[-1]
        return _VALIDATION in words or not _NUMBERING.sub("", re.sub(r"\d[kmbt]\b", "", rest))

    for one, other in permutations(groups, 2) if is_tokens or not unnamed else ():
        ours, theirs = groups[one][0], groups[other][0]
        is_held_out = _TRAIN in one and (is_plain(ours) or is_sure(theirs, other))
        if not one & other and (is_tokens or is_held_out):
            return [ours, theirs]
    for words, named in groups.items() if unnamed and (is_tokens or is_plain(unnamed[0])) else ():
        for name in () if _TRAIN in words else named:
            if is_sure(name, words) if is_tokens else is_plain(name):
                return [unnamed[0], name]
    return []
