"""All that a tuning run needs to continue, in one safetensors file."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NotRequired, Self, TypedDict

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardpipe.prompts.atomic import write_atomically
from shardpipe.prompts.evaluation import Evaluation

VERSION = 3  # 2 added the checksum, and 3 the digests of the model and `reading`
READING = 2  # of a data file. For 1, see `data/first_reading.py`.
_METADATA_KEY = "shardpipe_checkpoint"
_ZEROS_IN_A_ROW = 4  # A trained value may be zero by chance, but not so many neighbours.
_IF_ABSENT = {"prompt_at": "start", "system": None}


class Settings(TypedDict):
    """What a resumed run must have in common with the one that was saved. Stages change only rounding."""

    model: str
    dtype: str
    data: str  # a digest of the examples
    eval: str | None
    prompt_length: int
    steps: int
    batch_size: int
    lr: float
    seed: int
    init_text: str | None
    chat: bool
    eos: bool
    # Each of these is there only if the run uses it.
    prompt_at: NotRequired[str]
    system: NotRequired[str]
    chat_template: NotRequired[str]  # a digest
    date: NotRequired[str]  # what the chat template was told. A resumed run takes it over.


@dataclass(frozen=True)
class Checkpoint:
    """A run after `len(losses)` steps. Batches and learning rates follow from the step, so no generator is saved."""

    settings: Settings
    prompt: Tensor
    exp_avg: Tensor  # Adam's two moments
    exp_avg_sq: Tensor
    losses: list[float]
    before: Evaluation | None
    signature: list[float] | None = None  # the model's losses on a few fixed tokens
    weights: str | None = None  # a digest of those that are not quantized
    other_state: str | None = None  # a digest of quantized weights and of buffers
    reading: int = READING  # the one by which `settings` names the data

    def save(self, path: Path) -> None:
        write_atomically(path, self.to_bytes())

    def to_bytes(self) -> bytes:
        tensors = {
            "prompt": self.prompt,
            "exp_avg": self.exp_avg,
            "exp_avg_sq": self.exp_avg_sq,
            "losses": torch.tensor(self.losses, dtype=torch.float64),
        }
        before = self.before and asdict(self.before)
        header = {"version": VERSION, "settings": self.settings, "before": before, "signature": self.signature}
        header |= {"weights": self.weights, "other_state": self.other_state, "reading": self.reading}
        header["sha256"] = _checksum(header, tensors)
        return safetensors.torch.save(tensors, metadata={_METADATA_KEY: json.dumps(header)})

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safe_open(path, framework="pt") as file:
                header = json.loads((file.metadata() or {})[_METADATA_KEY])
            if header["version"] > VERSION:
                raise ValueError(f"{path} has format version {header['version']}: upgrade shardpipe to resume it.")
            tensors = safetensors.torch.load(path.read_bytes())
            saved = cls(
                settings=header["settings"],
                prompt=tensors["prompt"],
                exp_avg=tensors["exp_avg"],
                exp_avg_sq=tensors["exp_avg_sq"],
                losses=tensors["losses"].tolist(),
                before=header["before"] and Evaluation(**header["before"]),
                signature=header.get("signature"),
                weights=header.get("weights"),
                other_state=header.get("other_state"),
                reading=header.get("reading", 1),
            )
            if header["version"] == 1 and "sha256" not in header:
                damage = saved._visible_damage()
            else:
                damage = None if header.pop("sha256") == _checksum(header, tensors) else "its checksum does not match"
        except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise _damaged(path, str(error)) from error
        if damage:
            raise _damaged(path, damage)
        return saved

    def _visible_damage(self) -> str | None:
        """What no run can have saved, for a file without a checksum."""
        prompt, mean, square = tensors = self.prompt, self.exp_avg, self.exp_avg_sq
        shape = (self.settings["prompt_length"], *prompt.shape[-1:])
        if any(each.shape != shape or each.dtype != torch.float32 for each in tensors):
            return "its tensors do not have the prompt's shape"
        if len(self.losses) > self.settings["steps"] or not all(0 <= loss < torch.inf for loss in self.losses):
            return "it holds impossible losses"
        if not all(each.isfinite().all() for each in tensors) or (square < 0).any():
            return "it holds impossible values"
        # A step moves every value of the prompt, and Adam's moments are zero together, until the square underflows.
        zeroed = (prompt == 0) | ((mean == 0) & (square > 0)) | ((square == 0) & (mean.abs() > 1e-15))
        if self.losses and b"\1" * _ZEROS_IN_A_ROW in zeroed.numpy().tobytes():
            return "a part of it is zeroed"
        return None

    def check_model(self, signature: list[float], weights: str | None, other_state: str | None) -> None:
        """The losses show what the digest cannot, such as an adapter that is switched off."""
        if self.other_state not in (None, other_state) and self.weights == weights:
            raise ValueError(
                f"cannot resume: the quantized weights or the buffers of {self.settings['model']!r} have changed. "
                "Restore them, or start a run in another --out. A model that is quantized as it loads may get other "
                "values on another kind of device."
            )
        # Other hardware rounds otherwise, and in half precision a logit may lie on a grid of 0.5.
        tolerance = 1.0 if self.settings["dtype"] in ("bfloat16", "float16") else 0.01
        gaps = (abs(now - then) for now, then in zip(signature, self.signature or signature, strict=True))
        if self.weights not in (None, weights) or any(gap > tolerance for gap in gaps):
            raise ValueError(
                f"cannot resume: the model gives other results than {self.settings['model']!r} did, so its weights or "
                "its adapter differ. Restore them, or start a run in another --out."
            )

    def check_settings(self, settings: Settings) -> None:
        """Raise, naming each difference, unless this run has the settings that the checkpoint's had."""
        now = {**_IF_ABSENT, **settings}
        differences = [
            f"{name.replace('_', '-')} was {saved!r} and is now {now.get(name)!r}"
            for name, saved in {**_IF_ABSENT, **self.settings}.items()
            if now.get(name) != saved and name != "date"
        ]
        if differences:
            raise ValueError(f"cannot resume: {'; '.join(differences)}. Restore that, or start a run in another --out.")


def _checksum(header: Mapping[str, object], tensors: Mapping[str, Tensor]) -> str:
    hashed = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        hashed.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hashed.update(tensor.flatten().view(torch.uint8).numpy().tobytes() if tensor.numel() else b"")
    return hashed.hexdigest()


def _damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is damaged or not a checkpoint ({cause}): --overwrite starts again.")
