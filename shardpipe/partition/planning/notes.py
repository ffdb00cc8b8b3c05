"""What a plan says about the limits of its own figures."""

import math
from collections.abc import Iterator

from shardpipe.compat.quantizers import is_quantized
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.planning.plan import Step
from shardpipe.partition.planning.tracing import Trace
from shardpipe.partition.weights.quantized_formats import stored_quantization


def caveats(anatomy: Anatomy, trace: Trace, step: Step, demand: Demand, why_direct: str | None) -> Iterator[str]:
    if trace.failure:
        yield f"The blocks could not be traced ({trace.failure}), so activations are guessed from the weights."
    if stored_quantization(anatomy.model.config) and not any(map(is_quantized, anatomy.model.modules())):
        yield "The checkpoint is quantized, but is counted at its unpacked size."
    generated = step.prompt_length + step.seq_len + step.new_tokens - 1 if step.new_tokens else 0
    if max(*demand.tree.lengths, generated) > (anatomy.max_positions or math.inf):
        yield f"The model has only {anatomy.max_positions} positions, so it cannot run rows this long."
    if why_direct:
        yield f"Calls take the direct path, for which these figures do not hold, because {why_direct}."
    elif step.new_tokens and not trace.takes_cache and not trace.failure:
        yield "`generate` is expected to take the direct path, for which these figures do not hold."
    if demand.more_rows:
        yield f"The figures are scaled up from a layout of {step.batch_size - demand.more_rows:,} rows."
