"""Two hosts, as two network namespaces with a torchrun on each: the bytes sent in a step, beside the minimum.

sudo python -m benchmarks.hosts      # needs iproute2
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import click

ADDRESSES = ("10.77.0.1", "10.77.0.2")  # They exist only inside the two namespaces.
ROWS, TOKENS, PROMPT, WIDTH, STEPS = 16, 64, 20, 768, 2


def sent_bytes():
    return int(Path(f"/sys/class/net/{os.environ['GLOO_SOCKET_IFNAME']}/statistics/tx_bytes").read_text())


def on_a_host(folder):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    from benchmarks.peers import dense_batch
    from shardpipe import FastPaths, ShardedModel

    model = ShardedModel.from_pretrained(folder, mesh=init_device_mesh("cpu", (2,), mesh_dim_names=("pp",)))
    embeds, ids = dense_batch(ROWS, TOKENS)
    prompt, hidden_bytes = embeds[0, :PROMPT].clone().requires_grad_(), 4 * WIDTH
    # The minimum: each position's hidden state goes forward and its gradient back, and the other rank is given
    # the gradient of the prompt or the inputs, and the token losses. A row's last token predicts nothing.
    positions = ROWS * (TOKENS - 1)
    works = {
        "gradient to a prompt": ({"input_ids": ids, "prompt_embeds": prompt}, 2 * (positions + PROMPT) + PROMPT),
        "gradient to the inputs": ({"inputs_embeds": embeds.requires_grad_()}, 2 * positions + ROWS * TOKENS),
    }
    for (name, (inputs, vectors)), lends in product(works.items(), (True, False)):
        name, model.fast_paths = name + ("" if lends else ", no lent head"), FastPaths(lend_head=lends)
        model.forward_backward(**inputs, labels=ids)
        dist.barrier()
        before, begin = sent_bytes(), time.perf_counter()
        for _ in range(STEPS):
            model.forward_backward(**inputs, labels=ids)
        dist.barrier()
        seconds, total = (time.perf_counter() - begin) / STEPS, torch.tensor(sent_bytes() - before)
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(json.dumps([name, int(total) / STEPS, vectors * hidden_bytes + 4 * ROWS * TOKENS, seconds]))
    dist.destroy_process_group()


def ip(*words):
    subprocess.run(["ip", *words], check=True)


def two_hosts(stack):
    hosts = [f"shardpipe{os.getpid()}{side}" for side in "ab"]
    for host in hosts:
        ip("netns", "add", host)
        stack.callback(ip, "netns", "delete", host)
    ip("link", "add", "wire", "netns", hosts[0], "type", "veth", "peer", "name", "wire", "netns", hosts[1])
    for host, address in zip(hosts, ADDRESSES, strict=True):
        ip("-n", host, "address", "add", f"{address}/24", "dev", "wire")
        for device in ("lo", "wire"):
            ip("-n", host, "link", "set", device, "up")
    return hosts


@click.command(help=__doc__)
@click.option("--on-a-host", "folder", hidden=True)
def main(folder):
    if folder:
        on_a_host(folder)
        return
    from huggingface_hub import snapshot_download

    from benchmarks import harness

    harness.start()
    folder = snapshot_download(harness.GPT2, allow_patterns=["config.json", "model.safetensors"])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with ExitStack() as stack:
        launchers = []
        for rank, host in enumerate(two_hosts(stack)):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
            torchrun += [f"--node-rank={rank}", f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
            command = ["ip", "netns", "exec", host, *torchrun, "-m", "benchmarks.hosts", "--on-a-host", folder]
            launchers.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
            stack.callback(launchers[-1].terminate)
        outputs = [launcher.communicate(timeout=600)[0] for launcher in launchers]
        if any(launcher.returncode for launcher in launchers):
            raise click.ClickException("a host failed: its error is above.")
    rows = [
        [name, f"{sent / 1e6:.3f}", f"{least / 1e6:.3f}", f"{sent / least:.3f}x", f"{seconds:.2f}"]
        for name, sent, least, seconds in map(json.loads, outputs[0].splitlines())
    ]
    harness.print_table([f"GPT-2, {ROWS} x {TOKENS}", "MB sent, both ways", "Minimum", "Ratio", "Seconds"], rows)


if __name__ == "__main__":
    main()
