"""Pairs each image of a folder with its mask, by name."""

import posixpath
import re
from collections import defaultdict

from feedline._formats.class_folders import composed
from feedline._ops.combining.name_pairs import name_keys
from feedline._storage.files import listed
from feedline._storage.listing import Listing
from feedline.errors import PlanError

_MASK_SUFFIX = re.compile(r"[-_. ](masks?|seg|segmentation|labels?|gt)$")


def _stem(name: str) -> str:
    return composed(posixpath.splitext(name)[0])


def set_masks_apart(images: Listing, masks: Listing) -> None:
    """Where one folder lies in the other, or is the other, leaves each file in one listing."""
    if images.filesystem is not masks.filesystem:
        return
    if images.root == masks.root:
        masks.files = [name for name in masks.files if _MASK_SUFFIX.search(_stem(name).lower())]
        images.files = sorted(set(images.files).difference(masks.files))
    for outer, inner in ((images, masks), (masks, images)):
        if inner.root.startswith(f"{outer.root}/"):
            prefix = f"{inner.root.removeprefix(f'{outer.root}/')}/"
            outer.files = [name for name in outer.files if not name.startswith(prefix)]
            outer.folders = [name for name in outer.folders if not f"{name}/".startswith(prefix)]


def paired_masks(
    names: list[str], mask_names: list[str], images: Listing, masks: Listing, step: str
) -> list[str]:
    """The mask of each image. Masks lie in the same subfolders as their images, or in none."""
    is_flat = not any("/" in name for name in mask_names)
    exact, by_key = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    stems = [_stem(posixpath.basename(name) if is_flat else name) for name in names]
    keys = {stem.lower() for stem in stems}
    for name in mask_names:
        stem = _stem(name)
        # Where an image is itself called "cat_mask", so is its mask.
        suffix = None if stem.lower() in keys else _MASK_SUFFIX.search(stem.lower())
        stem = stem[: -len(suffix[0])] if suffix else stem
        exact[stem].append(name)
        by_key[stem.lower()].append(name)
    found = [exact.get(stem) or by_key.get(stem.lower(), []) for stem in stems]
    if not any(found) and min(len(names), len(mask_names)) > 1:  # As img_17 and seg_17.
        for name, key in zip(mask_names, name_keys(mask_names), strict=True):
            by_key[key].append(name)
        found = [by_key.get(key, []) for key in name_keys(names)]
    if alone := [name for name, partners in zip(names, found, strict=True) if not partners]:
        stem = posixpath.splitext(alone[0])[0]
        raise PlanError(
            f"{step} found no mask in {masks.shown} for {listed(alone)}. It looked for a name "
            f"such as {stem}.png or {stem}_mask.png, among {listed(mask_names) or 'no images'}.\n"
            "  Add the masks, or leave out their images with exclude=."
        )
    image_of: dict[str, str] = {}
    for name, (mask, *more) in zip(names, found, strict=True):
        if more or image_of.setdefault(mask, name) != name:
            doubt = f"{mask} or {more[0]} is the mask of {name}" if more else ""
            raise PlanError(
                f"{step} cannot tell whether "
                f"{doubt or f'{mask} is the mask of {image_of[mask]} or of {name}'}.\n"
                "  Remove one, or leave it out with exclude=."
            )
    if unused := [name for name in mask_names if name not in image_of]:
        raise PlanError(
            f"{step} found no image in {images.shown} for the masks {listed(unused)}.\n"
            "  Add the images, or leave out the masks with exclude=. To take only some of the "
            "masks, list the pairs in a table, and use load_files."
        )
    return list(image_of)
