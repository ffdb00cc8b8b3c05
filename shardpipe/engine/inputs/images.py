"""Which tokens of which rows a call's images stand at, and what follows from that for the tree and the stages."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardpipe.compat.vision import (
    GRID,
    PIXELS,
    TOKEN_TYPES,
    has_image_positions,
    image_positions,
    image_token,
    is_for_images,
)
from shardpipe.engine.assembly import Assembly, random_settings
from shardpipe.engine.inputs.batch import Batch
from shardpipe.engine.inputs.integers import read_integers
from shardpipe.engine.runtime.frames import upload
from shardpipe.engine.runtime.transfer import arrive
from shardpipe.partition.model.images import Images
from shardpipe.partition.probing.image_trials import ImageFindings, ImageSize


class Unsplittable(Exception):  # Not an error: it is the reason why the call takes the direct path.
    pass


class Span(NamedTuple):
    """The positions of an image, or of several that touch. No micro-batch begins or ends inside one."""

    row: int
    start: int
    stop: int
    images: range
    ids: tuple[int, ...]
    saved_bytes: int


@dataclass(frozen=True)
class PlacedImages:
    images: Images
    spans: list[Span]
    token: int
    types: list[str]  # The keywords that tell image tokens from text.
    found: ImageFindings

    @cached_property
    def by_row(self) -> dict[int, list[Span]]:
        result: dict[int, list[Span]] = {}
        for span in self.spans:
            result.setdefault(span.row, []).append(span)
        return result

    @property
    def need_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(x.requires_grad for x in self.images.tensors.values())

    def least_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """Of rows that have `lengths` positions: to one past their last image, which is then never cut."""
        least = np.zeros_like(lengths)
        for span in self.spans:
            least[span.row] = span.stop + 1
        return np.minimum(least, lengths)

    def mark(self, keys: np.ndarray, lengths: np.ndarray) -> None:
        """Make the key of each span's first token say what the span holds. Rows then part there, or after the span."""
        numbers: dict[object, int] = {}
        lowest = int(keys.max()) + 1
        for span in self.spans:
            content: object = span
            if not self.need_gradient and span.stop < lengths[span.row]:
                content = span.ids, *(self.images.digest(image, with_pixels=True) for image in span.images)
            keys[span.row, span.start] = lowest + numbers.setdefault(content, len(numbers))

    def within(self, rows: np.ndarray, start: int, stop: int) -> list[int]:
        """The images of these rows at these positions."""
        spans = (span for row in rows for span in self.by_row.get(int(row), ()) if start <= span.start < stop)
        return [image for span in spans for image in span.images]

    def positions(self, assembly: Assembly, ids: np.ndarray) -> np.ndarray | None:
        """[axes, rows, positions] if images move them. `ids` are by position, and padded with text.

        Row by row, since some models number the images through the whole batch.
        """
        model, result = assembly.anatomy.model, None
        grids = {name: x.cpu() for name, x in self.images.tensors.items() if not x.is_floating_point()}
        for row in self.by_row if has_image_positions(model) else ():
            own_ids, images = torch.from_numpy(ids[row : row + 1]), self.within(np.array([row]), 0, ids.shape[1])
            inputs = self.images.keywords(images, lambda name, index: grids[name][index], grids)
            inputs |= {"input_ids": own_ids, **dict.fromkeys(self.types, (own_ids == self.token).long())}
            own = image_positions(model, inputs).numpy()
            result = np.tile(np.arange(ids.shape[1]), (len(own), len(ids), 1)) if result is None else result
            result[:, row] = own[:, 0]
        return result


def image_keywords(assembly: Assembly, batch: Batch) -> list[str]:
    """Those of the call's keywords that a processor makes for images."""
    model = assembly.anatomy.model
    return [name for name, x in batch.keywords.items() if isinstance(x, Tensor) and is_for_images(model, name)]


def place_images(assembly: Assembly, batch: Batch) -> PlacedImages | None:
    """None if the call has none, and its token types, if any, change nothing. May raise `Unsplittable`."""
    given = {name: x for name in image_keywords(assembly, batch) if isinstance(x := batch.keywords[name], Tensor)}
    if not given:
        return None
    token, types = image_token(assembly.anatomy.model), [name for name in TOKEN_TYPES if name in given]
    if batch.ids is None or batch.positions is not None or token is None:
        raise Unsplittable(f"`{min(given)}` is given together with `inputs_embeds` or `position_ids`")
    is_image = (batch.ids == token) & batch.real
    for name in types:
        if (read_integers(name, given.pop(name), batch.shape) != is_image)[batch.real].any():
            raise Unsplittable(f"`{name}` marks other tokens than those of images")
    if not given and not is_image.any():
        _check(assembly.probes.with_images({}, (), types))
        return None
    _check_tower(assembly)
    images = Images.of(given, batch.shape[0]) if PIXELS in given else None
    if images is None:
        raise Unsplittable(f"`{min(given or types)}` cannot be taken apart into images")
    spans = _spans(batch, is_image, _matching_sizes(assembly, images, is_image.sum(1)))
    if not spans:
        raise Unsplittable("`pixel_values` hold no image")
    found = assembly.probes.with_images(_keywords(assembly, images, spans[0].images), spans[0].ids, types)
    return PlacedImages(images, spans, token, types, _check(found))


@contextmanager
def naming_rows(assembly: Assembly, batch: Batch | None, keywords: Mapping[str, object]) -> Iterator[None]:
    """Around the model's own forward, whose error for a wrong count of image tokens names no row."""
    try:
        yield
    except (ValueError, RuntimeError, IndexError) as error:
        model = assembly.anatomy.model
        tensors = {name: x for name, x in keywords.items() if isinstance(x, Tensor) and name not in TOKEN_TYPES}
        given = {name: x for name, x in tensors.items() if is_for_images(model, name)}
        if isinstance(error, torch.OutOfMemoryError) or batch is None or batch.ids is None or PIXELS not in given:
            raise
        if (images := Images.of(given, batch.shape[0])) is not None and not any("video" in name for name in tensors):
            with suppress(Unsplittable):
                _matching_sizes(assembly, images, ((batch.ids == image_token(model)) & batch.real).sum(1))
        raise


def _matching_sizes(assembly: Assembly, images: Images, counts: np.ndarray) -> list[ImageSize]:
    """Raises unless the images make `counts`, each row's image tokens."""
    sizes = _sizes(assembly, images, by_patches=GRID in images.tensors)
    totals, edges = counts.cumsum(), _edges(sizes)
    if GRID in images.tensors and (totals[-1] != edges[-1] or not np.isin(totals, edges).all()):
        sizes = _sizes(assembly, images, by_patches=False)  # Some models add tokens to each line of patches.
    _check_counts(counts, _edges(sizes), images.owners(len(counts)))
    return sizes


def _check(found: ImageFindings) -> ImageFindings:
    if found.objection:
        raise Unsplittable(f"with a processor's inputs, {found.objection}")
    return found


def _check_tower(assembly: Assembly) -> None:
    if not assembly.has_whole_model:
        raise Unsplittable("it has images")
    for name in assembly.anatomy.towers:
        for module in assembly.anatomy.module(name).modules():
            if module.training and any(vars(module)[setting] for setting in random_settings(module)):
                raise Unsplittable(f"dropout is active in {name}, whose masks cannot be tied to rows")


def _keywords(assembly: Assembly, images: Images, which: range) -> Mapping[str, Tensor]:
    def take(name: str, index: np.ndarray) -> Tensor:
        x = images.tensors[name].detach()
        return arrive(x.index_select(0, upload(index, x.device)), assembly.devices[0])

    return images.keywords(which, take)


def _sizes(assembly: Assembly, images: Images, *, by_patches: bool) -> list[ImageSize]:
    """One image of each form is measured. With `by_patches` all are of one form, and grow with their patches."""

    def measured(form: object, image: int) -> tuple[ImageSize, int]:
        if form not in known:
            found = assembly.probes.measure(_keywords(assembly, images, range(image, image + 1)))
            if isinstance(found, str):
                raise Unsplittable(f"its images cannot be encoded one by one: {found}")
            known[form] = found, int(images.sizes[image])
        return known[form]

    known, sizes = assembly.probes.image_sizes, []
    for image, patches in enumerate(images.sizes.tolist()):
        size, per = measured(GRID if by_patches else images.digest(image, with_pixels=False), image)
        sizes.append(ImageSize(size.tokens * patches // per, size.saved_bytes * patches // per))
    return sizes


def _edges(sizes: list[ImageSize]) -> np.ndarray:
    return np.cumsum([0, *(size.tokens for size in sizes)])


def _spans(batch: Batch, is_image: np.ndarray, sizes: list[ImageSize]) -> list[Span]:
    assert batch.ids is not None
    edges = _edges(sizes)
    rows, columns = np.nonzero(is_image)
    splice, spans = batch.splice, list[Span]()
    firsts = splice.mask.argmax(1)
    for image, size in enumerate(sizes):
        row, first, last = int(rows[edges[image]]), columns[edges[image]], columns[edges[image + 1] - 1]
        start, stop = (splice.places[row, [first, last]] - firsts[row] + [0, 1]).tolist()
        if stop - start != last + 1 - first:
            raise ValueError(
                f"`prompt_at` is {splice.at[row]} for row {row}, which is among the tokens of an image: "
                "put the prompt before or after them."
            )
        span = Span(
            row, start, stop, range(image, image + 1), tuple(batch.ids[row, first : last + 1]), size.saved_bytes
        )
        if spans and (spans[-1].row, spans[-1].stop) == (row, start):
            before = spans.pop()
            images, saved = range(before.images.start, image + 1), before.saved_bytes + span.saved_bytes
            span = Span(row, before.start, stop, images, before.ids + span.ids, saved)
        spans.append(span)
    return spans


def _check_counts(counts: np.ndarray, edges: np.ndarray, owners: np.ndarray | None) -> None:
    """`counts` are each row's image tokens, and `edges` the running sum of the tokens that the images make."""
    totals, remedy = counts.cumsum(), "pass the processor's output as it is, and do not truncate its rows."
    if owners is not None:
        made = np.bincount(owners, np.diff(edges), len(counts)).astype(np.int64)
        for row in np.flatnonzero(made != counts)[:1]:
            have = f"its images make {made[row]}, where one of zeros counts as padding"
            raise ValueError(f"row {row} has {counts[row]} image tokens, but {have}: {remedy}")
    for row in np.flatnonzero(~np.isin(totals, edges))[:1]:
        left = np.diff(edges[edges >= totals[row] - counts[row]]).tolist()
        have = f"the next images make {', '.join(map(str, left[:8]))}" if left else "no image is left for it"
        raise ValueError(f"row {row} has {counts[row]} image tokens, but {have}: {remedy}")
    if totals[-1] < edges[-1]:
        raise ValueError(
            f"{(edges > totals[-1]).sum()} of the {len(edges) - 1} images are left over after the last row, row "
            f"{len(counts) - 1}, so a row has too few image tokens (they have {counts[:16].tolist()}): {remedy}"
        )
