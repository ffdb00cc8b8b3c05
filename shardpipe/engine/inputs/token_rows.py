"""A language model's rows by position: without padding, with the prompt and images in place, a row for each document.

A packed row of the caller's, whose `position_ids` start again, thus becomes several rows here.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch

from shardpipe.engine.assembly import Assembly
from shardpipe.engine.call import Call
from shardpipe.engine.inputs.batch import IGNORED, Batch
from shardpipe.engine.inputs.images import PlacedImages, place_images
from shardpipe.engine.inputs.rows import Rows
from shardpipe.engine.observers.intervention import Intervention
from shardpipe.engine.observers.marks import Mark, is_by_row, moment_of
from shardpipe.partition.probing.output_sites import OutputSites


class TokenRows(Rows):
    """Arrays are [rows, positions], unless a comment says otherwise."""

    def __init__(
        self, call: Call, assembly: Assembly, batch: Batch, output_device: torch.device, *, has_dropout: bool
    ) -> None:
        super().__init__(call, batch.shape[0], output_device, has_dropout=has_dropout)
        self.assembly, self.batch, splice = assembly, batch, batch.splice
        # Each is [rows]: the caller's row, how many of its tokens belong to earlier documents, and this one's tokens.
        self.owners, self.skipped, counts = batch.documents
        self.lengths = counts + splice.length
        positions = np.arange(self.lengths.max())
        self.is_token = positions < self.lengths[:, None]
        tokens = self.skipped[:, None] + np.minimum(positions, (self.lengths - 1).clip(0)[:, None])
        # The column in `splice`, and as in `Splice.sources`. Past a row's end, its last one is repeated.
        if batch.has_holes:
            self.spliced = np.argsort(~splice.mask, axis=1, kind="stable")[self.owners[:, None], tokens]
        else:
            self.spliced = splice.mask.argmax(1)[self.owners, None] + tokens
        self.sources = splice.sources[self.owners[:, None], self.spliced]
        self.columns = np.where(self.is_token, self.sources.clip(-1), -1)  # The caller's, or -1 if it has none.

    def by_position(self, values: np.ndarray, missing: int) -> np.ndarray:
        """An array in the caller's rows and columns, with `missing` at the prompt and past each row's end."""
        return np.where(self.columns >= 0, values[self.owners[:, None], self.columns.clip(0)], missing)

    def places(self, columns: np.ndarray, width: int) -> np.ndarray:
        """Where `columns` are in a flattened result that has `width` of them for each of the caller's rows; or -1."""
        return np.where(columns >= 0, self.owners[:, None] * width + columns, -1)

    def label_places(self, labels: np.ndarray) -> np.ndarray:
        """The place in `labels`, flattened, of the label that each position predicts; or -1."""
        columns = self.columns
        if not self.batch.labels_are_shifted:
            columns = np.concatenate([columns[:, 1:], np.full_like(columns[:, :1], -1)], 1)
            # As in the unsplit model, a document's last token predicts the label on the next one's first.
            followed = np.flatnonzero(self.owners[1:] == self.owners[:-1])
            columns[followed, self.lengths[followed] - 1] = self.columns[followed + 1, 0]
        places = self.places(columns, labels.shape[1])
        return np.where(labels.ravel()[places] == IGNORED, -1, places)

    def selected(self, where: np.ndarray) -> np.ndarray:
        """An observer's `where`, by position. It selects none of the new tokens of `generate`."""
        where = where if self.call.loop is None else where[self.call.loop.callers_rows]
        return self.by_position(np.pad(where, ((0, 0), (0, max(self.batch.shape[1] - where.shape[1], 0)))), 0) > 0

    @cached_property
    def marks(self) -> list[Mark]:
        """One for each observer whose `where` makes rows differ."""
        marks = []
        for each in self.call.observers:
            by_row = is_by_row(each, self.call, torch.is_grad_enabled())
            if each.where is not None and (by_row or isinstance(each, Intervention)):
                moment = min(moment_of(site, self.assembly) for site in each.sites)
                marks.append(Mark(self.selected(each.where), moment, by_row))
        return marks

    @cached_property
    def offsets(self) -> np.ndarray:
        """[rows]: the `position_ids` of position 0."""
        if self.batch.positions is None:
            return np.zeros_like(self.lengths)
        return self.by_position(self.batch.positions, 0)[:, 0]

    @cached_property
    def images(self) -> PlacedImages | None:
        """For stages. The first use runs probes, and may raise `Unsplittable`."""
        return place_images(self.assembly, self.batch)

    @cached_property
    def recorded_keywords(self) -> dict[str, object]:
        """Those that ask for outputs which stages can collect. The model makes a loss of its routers' logits."""
        names = ["output_hidden_states"] if self.call.keeps_graph else []
        names += [] if self.call.backbone is None else ["output_router_logits"]
        return {name: self.batch.keywords[name] for name in names if name in self.batch.keywords}

    @cached_property
    def output_sites(self) -> OutputSites | str | None:
        """Where stages find the tensors of the model's output, such as hidden states; or why they cannot."""
        if not self.recorded_keywords and self.call.backbone is None:
            return None
        return self.assembly.probes.output_sites(self.call.backbone, self.recorded_keywords)

    def contents(self) -> Mapping[str, object]:
        batch = self.batch
        return {
            "`input_ids`": batch.ids,
            "`inputs_embeds`": batch.embeds,
            "`attention_mask`": batch.real,
            "`position_ids`": batch.positions,
            "`labels`": batch.labels,
            "`labels_are_shifted`": batch.labels_are_shifted,
            "the prompt": batch.prompt,
            "`prompt_at`": batch.splice.at,
            "`prompt_index`": batch.splice.index,
            "`prefix`": batch.past_length,
            "`where`": np.concatenate([[0], *(np.append(tokens, others) for tokens, *others in self.marks)]),
            "`logits_to_keep`": batch.kept,
            **super().contents(),
        }
