"""All that a tuning run needs to continue, in one safetensors file."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardpipe.prompts.atomic import write_atomically
from shardpipe.prompts.evaluation import Evaluation

VERSION = 1
_METADATA_KEY = "shardpipe_checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    """A run after `len(losses)` steps. Batches and learning rates follow from the step, so no generator is saved."""

    settings: dict[str, Any]
    prompt: Tensor
    exp_avg: Tensor  # Adam's two moments
    exp_avg_sq: Tensor
    losses: list[float]
    before: Evaluation | None
    signature: list[float] | None = None  # the model's losses on a few fixed tokens

    def save(self, path: Path) -> None:
        tensors = {
            "prompt": self.prompt,
            "exp_avg": self.exp_avg,
            "exp_avg_sq": self.exp_avg_sq,
            "losses": torch.tensor(self.losses, dtype=torch.float64),
        }
        before = self.before and asdict(self.before)
        header = {"version": VERSION, "settings": self.settings, "before": before, "signature": self.signature}
        write_atomically(path, safetensors.torch.save(tensors, metadata={_METADATA_KEY: json.dumps(header)}))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safe_open(path, framework="pt") as file:
                header = json.loads((file.metadata() or {})[_METADATA_KEY])
            if header["version"] > VERSION:
                raise ValueError(f"{path} has format version {header['version']}: upgrade shardpipe to resume it.")
            tensors = safetensors.torch.load(path.read_bytes())
            return cls(
                settings=header["settings"],
                prompt=tensors["prompt"],
                exp_avg=tensors["exp_avg"],
                exp_avg_sq=tensors["exp_avg_sq"],
                losses=tensors["losses"].tolist(),
                before=header["before"] and Evaluation(**header["before"]),
                signature=header.get("signature"),
            )
        except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged or not a checkpoint ({error}): --overwrite starts again.") from error

    def check_model(self, signature: list[float]) -> None:
        """Other hardware rounds otherwise, and in half precision a logit may lie on a grid of 0.5."""
        tolerance = 1.0 if self.settings["dtype"] in ("bfloat16", "float16") else 0.01
        if any(abs(now - then) > tolerance for now, then in zip(signature, self.signature or signature, strict=True)):
            raise ValueError(
                f"cannot resume: the model gives other results than {self.settings['model']!r} did, so its weights or "
                "its adapter differ. Restore them, or start a run in another --out."
            )

    def check_settings(self, settings: dict[str, Any]) -> None:
        """Raise, naming each difference, unless this run has the settings that the checkpoint's had."""
        differences = [
            f"{name.replace('_', '-')} was {saved!r} and is now {settings.get(name)!r}"
            for name, saved in self.settings.items()
            if settings.get(name) != saved
        ]
        if differences:
            raise ValueError(f"cannot resume: {'; '.join(differences)}. Restore that, or start a run in another --out.")
