"""What ``make demo`` runs: SVRT pictures go to shards, and two ranks train from them."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import feedline as fl

OUT = Path("out/demo")


def train_on_two_ranks(*arguments: object) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = Path(__file__).with_name("train_ddp.py")
    env = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], "OMP_NUM_THREADS": "1", **os.environ}
    subprocess.run([*torchrun, *loopback, script, *map(str, arguments)], env=env, check=True)


def main() -> None:
    print("SVRT problem 2: is the small shape central (label 0) or by the outline (1)?", flush=True)
    source = fl.source("svrt", problem=2, size=10_000)
    shards = source.write(OUT / "shards", samples_per_shard=2_500, overwrite=True)
    preview = [sys.executable, "-m", "feedline", "preview", OUT / "shards", "-o", OUT / "sheet.png"]
    print(f"Wrote {len(shards):,} samples to {OUT}/shards.", flush=True)
    subprocess.run(preview, check=True)

    loader = shards.shuffle().loader(256)
    list(loader)  # The first pass loads the kernels.
    began = time.perf_counter()
    count = sum(len(batch["label"]) for batch in loader)
    rate = count / (time.perf_counter() - began)
    print(f"The loader alone reads {rate:,.0f} shuffled samples a second.", flush=True)

    train_on_two_ranks(OUT / "shards", "--epochs=2")


if __name__ == "__main__":
    main()
