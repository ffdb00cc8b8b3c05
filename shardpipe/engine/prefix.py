"""`Prefix`: a context's state, kept on the stages from one call to the next."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from shardpipe.engine.inputs.past import Past
from shardpipe.partition.files import replacing
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.model.provenance import Provenance
from shardpipe.partition.model.stage_cache import Entry, Held

FORMAT, VERSION = "shardpipe prefix", 1
_FILE = "prefix.safetensors"


class Prefix(nn.Module):
    """What `model.prefill` returns: each layer's keys and values, or recurrent state, for one context.

    Pass it as `prefix=`. It is frozen until you call `requires_grad_()`. In half precision, call `float()` too.
    `len(prefix)` is its number of tokens.
    """

    last: nn.Parameter  # The embedding of its last token.
    _entries: list[Entry]
    _ids: Sequence[int]
    _provenance: Provenance
    _is_whole: bool

    def __init__(self) -> None:
        raise TypeError("a Prefix comes from `model.prefill` or `Prefix.from_pretrained`.")

    @classmethod
    def _of(cls, past: Past, provenance: Provenance, *, is_whole: bool = True) -> "Prefix":
        assert past.last is not None
        prefix = cls.__new__(cls)
        nn.Module.__init__(prefix)
        prefix._entries, prefix._ids = list(past.state), past.ids
        prefix._provenance, prefix._is_whole = provenance, is_whole
        prefix.last = nn.Parameter(past.last, requires_grad=False)
        for entry, x in past.state.items():
            if x.is_floating_point():
                prefix.register_parameter(_name_of(entry), nn.Parameter(x, requires_grad=False))
            else:
                prefix.register_buffer(_name_of(entry), x)
        return prefix

    def __len__(self) -> int:
        return len(self._ids)

    def _for_call(self, anatomy: Anatomy) -> Past:
        """One that is trained is no longer what the model computed, so weights that train beside it may change."""
        if any(x.requires_grad for x in self.parameters()):
            self._provenance.exempt_trainable(anatomy)
        if change := self._provenance.change_in(anatomy):
            raise ValueError(f"`prefix` is stale, because {change}: call `model.prefill` again.")
        state = {entry: getattr(self, _name_of(entry)) for entry in self._entries}
        return Past(state, len(self) - 1, self.last, self._ids)

    def save_pretrained(self, directory: str | os.PathLike[str]) -> None:
        """Write `prefix.safetensors`. A failed save leaves an earlier file whole.

        Args:
            directory: The folder, which is made if it is missing.
        """
        if not self._is_whole:
            raise ValueError(
                "each rank has only its own stage's part of this prefix: make it in one process to save it."
            )
        tensors = self.state_dict() | {f"weights/{name}": x for name, x in self._provenance.samples.items()}
        made, entries = self._provenance, [(entry.held.name, entry.layer, entry.which) for entry in self._entries]
        model = [made.kind, made.dtype, made.adapters, sorted(made.exempt)]
        fields = {"ids": self._ids, "model": model, "entries": entries}
        metadata = {"format": FORMAT, "version": str(VERSION), "fields": json.dumps(fields)}
        Path(directory).mkdir(parents=True, exist_ok=True)
        with replacing(Path(directory, _FILE)) as draft:
            save_file({name: x.to("cpu", copy=True).contiguous() for name, x in tensors.items()}, draft, metadata)

    @classmethod
    def from_pretrained(cls, directory: str | os.PathLike[str]) -> "Prefix":
        """Read a prefix onto the CPU, frozen. It works with any split of the model that it was made for.

        Args:
            directory: A folder that `save_pretrained` wrote.
        """
        path = Path(directory, _FILE)
        try:
            with safe_open(path, "pt") as file:
                metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if (metadata.get("format"), metadata.get("version")) != (FORMAT, str(VERSION)):
                raise ValueError(f'it is not a "{FORMAT}" of version {VERSION}')
            return cls._of(*_read(json.loads(metadata["fields"]), tensors))
        except (SafetensorError, ValueError, KeyError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise ValueError(f"{path} cannot be read as a prefix: {cause}. Save it again.") from error


def _name_of(entry: Entry) -> str:
    return f"{entry.held.name.lower()}_{entry.layer}" + (f"_{entry.which}" if entry.which else "")


def _read(fields: dict[str, object], tensors: dict[str, Tensor]) -> tuple[Past, Provenance]:
    match fields:
        case {"ids": list(ids), "model": [str(kind), str(dtype), str(adapters), list(exempt)], "entries": list(rows)}:
            entries = [Entry(Held[held], layer, which) for held, layer, which in rows]
            samples = {name.removeprefix("weights/"): x for name, x in tensors.items() if name.startswith("weights/")}
            state = {entry: tensors[_name_of(entry)] for entry in entries}
            made = Provenance(kind, dtype, adapters, samples, set(exempt))
            return Past(state, len(ids) - 1, tensors["last"], ids), made
    raise ValueError("its fields are damaged")
