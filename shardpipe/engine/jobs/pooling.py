"""A classifier on the direct path. Its forward pools by the pad id alone, and so may pick a row's padding."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shardpipe.engine.inputs.classified_rows import ClassifiedRows
from shardpipe.engine.observers.observer import Act, Observer
from shardpipe.engine.runtime.frames import Frame, upload
from shardpipe.partition.model.sites import Site
from shardpipe.partition.model.tasks import pad_id


class Pooling(Observer):
    """Puts each row's scores in all of its columns, so that any column which the model picks is right."""

    def __init__(self, rows: ClassifiedRows, *, is_whole: bool) -> None:
        """Unless the batch runs whole, rows run without their padding."""
        self._anatomy = anatomy = rows.assembly.anatomy
        if pad_id(anatomy.model) is None and rows.count > 1:
            raise ValueError(
                "this call needs the model's own forward, which takes several rows only if it has a pad id: "
                "set `model.config.pad_token_id`."
            )
        self.sites = [Site(anatomy.head or "")]
        self._columns = rows.spliced[rows.owners, rows.scored] if is_whole else rows.scored

    def modules(self, model: nn.Module) -> Mapping[Site, nn.Module]:
        return super().modules(self._anatomy.model)

    def begin(self, rows: int, output_device: torch.device) -> Act:
        return self._spread

    def _spread(self, frame: Frame, site: Site, scores: object) -> Tensor:
        assert isinstance(scores, Tensor)
        columns = upload(self._columns[frame.rows], scores.device)
        return scores[torch.arange(len(scores), device=scores.device), columns][:, None].expand_as(scores)
