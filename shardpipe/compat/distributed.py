"""What `torch.distributed` has no public way to tell."""

from datetime import timedelta

import torch.distributed as dist
from torch.distributed.constants import default_pg_nccl_timeout, default_pg_timeout


def read_job_timeout() -> tuple[timedelta, bool]:
    """That of `init_process_group`, which new groups do not inherit, and whether it differs from the default."""
    world = dist.distributed_c10d._get_default_group()
    timeout = world._get_backend(world._device_types[0]).options._timeout
    return timeout, timeout != (default_pg_nccl_timeout if dist.get_backend() == "nccl" else default_pg_timeout)
