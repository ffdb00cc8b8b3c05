"""Which accelerator a rank takes. Only the notes of the other ranks are made up."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

from shardpipe.engine.ranks import communicator

pytestmark = pytest.mark.virtual


@pytest.mark.parametrize(
    ("hosts", "current", "expected"),
    [
        ("aaaa", [0, 0, 0, 0], 3),
        ("aabb", [0, 0, 0, 0], 1),
        ("aaaa", [3, 2, 1, 0], 0),  # The user's own choice.
        ("abcd", [2, 2, 2, 2], 2),
    ],
)
def test_ranks_of_a_host_that_are_all_on_one_device_move_to_their_own(hosts, current, expected):
    def exchange(_communicator, note):
        return [[note[0] if host == hosts[3] else host, index] for host, index in zip(hosts, current, strict=True)]

    mesh = mock.Mock(DeviceMesh, device_type="vgpu", mesh_dim_names=("pp",), mesh=torch.arange(4), size=lambda: 4)
    dist = mock.MagicMock(get_rank=lambda: 3, get_world_size=lambda: 4)
    with (
        torch.accelerator.device_index(current[3]),
        mock.patch.object(communicator, "dist", dist),
        mock.patch.object(communicator, "read_job_timeout", return_value=(timedelta(minutes=30), False)),
        mock.patch.object(communicator.Communicator, "_exchange", exchange),
    ):
        assert communicator.Communicator(mesh).device == torch.device("vgpu", expected)
        assert torch.accelerator.current_device_index() == expected
