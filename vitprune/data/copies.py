"""Near copies of images: the same picture, saved again in another format, quality or size.

A perceptual hash proposes the pairs. It also joins images that only look alike, so thumbnails decide.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import imagehash
import numpy as np
from PIL import Image

SIDE = 32
MAX_DIFFERENT_BITS = 10
# The thumbnails' root mean square difference, over their contrast.
MAX_DIFFERENCE = 0.08
# A difference of the mean colours, in levels of 255.
MAX_TINT = 3
# A hash near those of more images than this tells nothing, and only the nearest of them are compared.
MAX_COMPARED = 16
# More different versions than this are no saved copies of one picture, but frames of a fixed camera.
MAX_VERSIONS = 8


@dataclass(frozen=True, slots=True)
class Signature:
    """An image's perceptual hash, its grey thumbnail and its mean colour."""

    phash: int
    thumbnail: bytes
    colour: tuple[int, ...]

    @classmethod
    def of(cls, image: Image.Image) -> "Signature":
        opaque = image.convert("RGBA") if image.mode == "P" else image
        small = opaque.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=3)
        grey, colour = small.convert("L"), np.asarray(small).mean(axis=(0, 1)).round().astype(int)
        return cls(int(str(imagehash.phash(grey)), 16), grey.tobytes(), tuple(colour.tolist()))

    def matches(self, other: "Signature") -> bool:
        own, others = (np.frombuffer(each.thumbnail, np.uint8).astype(np.float32) for each in (self, other))
        is_tinted = np.abs(np.subtract(self.colour, other.colour)).max() > MAX_TINT
        return bool(not is_tinted and (own - others).std() < MAX_DIFFERENCE * own.std())


def originals(signatures: Sequence[Signature | None], class_ids: Sequence[str | None]) -> list[int]:
    """For each image, the index of the earliest that it is a copy of; else its own.

    An image without a signature, or without any contrast, is no copy. Nor are images of two classes, as a
    faulty part may differ from a sound one in a few pixels.
    """
    found = list(range(len(signatures)))
    hashes, firsts = np.empty(len(found), np.uint64), list[tuple[int, Signature]]()
    for index, signature in enumerate(signatures):
        if signature is None:
            continue
        distances = np.bitwise_count(hashes[: len(firsts)] ^ np.uint64(signature.phash))
        near = np.flatnonzero(distances <= MAX_DIFFERENT_BITS)
        for place in near[distances[near].argsort(kind="stable")[:MAX_COMPARED]]:
            first, other = firsts[place]
            if len({class_ids[index], class_ids[first]} - {None}) < 2 and signature.matches(other):
                found[index] = first
                break
        else:
            hashes[len(firsts)] = signature.phash
            firsts.append((index, signature))
    versions = Counter(first for first, _ in set(zip(found, signatures, strict=True)))
    return [first if versions[first] <= MAX_VERSIONS else index for index, first in enumerate(found)]
