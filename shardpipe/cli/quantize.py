"""The values of --quantize."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from shardpipe.cli.options import ModelFlags
from shardpipe.cli.stored import stored_config

if TYPE_CHECKING:
    from transformers.utils.quantization_config import QuantizationConfigMixin


def quantization_config(model: str, flags: ModelFlags) -> "QuantizationConfigMixin | None":
    """int8 is torchao's, of the weights alone. With bitsandbytes' a row's result would depend on the other rows."""
    if (name := flags["quantize"]) is None:
        return None
    extra = "bitsandbytes" if name == "nf4" else "torchao"
    if not find_spec(extra):
        raise ImportError(f"--quantize {name} needs {extra}: run `pip install 'shardpipe[{extra}]'`.")
    from transformers import BitsAndBytesConfig, TorchAoConfig

    if name == "nf4":
        dtype = flags["dtype"] or getattr(stored_config(model), "dtype", None)  # Or the products would be in fp32.
        return BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    from torchao.quantization import Int8WeightOnlyConfig

    return TorchAoConfig(Int8WeightOnlyConfig())
