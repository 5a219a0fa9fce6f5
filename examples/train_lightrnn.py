"""Train a row-and-column language model in rounds, as LightRNN does, with a new table for each.

torchrun --nproc-per-node 2 examples/train_lightrnn.py train.txt held-out.txt
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from ranks import process_group, report
from torch import Tensor, nn
from word_table import cells_of, reallocated

import feedline as fl

TRACKS = 20


class RowAndColumnModel(nn.Module):
    """Reads a word's column and predicts the next word's row, then reads that for its column."""

    def __init__(self, side: int, width: int = 160) -> None:
        super().__init__()
        self.rows, self.columns = nn.Embedding(side, width), nn.Embedding(side, width)
        self.memory = nn.LSTM(width, width, batch_first=True)
        self.to_column, self.to_row = nn.Linear(width, side), nn.Linear(width, side)

    def forward(self, batch: dict[str, Tensor], state: Any) -> tuple[Tensor, Any]:
        """For each target, the loss of every row and of every column, as N×length×2×side."""
        steps = torch.stack([self.columns(batch["input2"]), self.rows(batch["label2"])], dim=2)
        outputs, state = self.memory(steps.flatten(1, 2), state)
        scores = torch.stack([self.to_row(outputs[:, 0::2]), self.to_column(outputs[:, 1::2])], 2)
        return -scores.log_softmax(-1), state


def one_epoch(model: nn.Module, loader: fl.Loader) -> Iterator[tuple[Tensor, Tensor]]:
    """The real targets of each batch, and their losses. Each row's state goes on to the next."""
    state = None
    for batch in loader:
        losses, state = model(batch, state)
        state = tuple(each.detach() for each in state)
        is_real = batch["mask"] & batch["__valid__"][:, None]
        yield batch["word2"][is_real], losses[is_real]


def train(network: nn.Module, loader: fl.Loader, cells: Tensor, epochs: int) -> None:
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, epochs * len(loader))
    for _ in range(epochs):
        for words, losses in one_epoch(model, loader):
            optimizer.zero_grad()
            (losses.gather(2, cells[words, :, None]).sum() / max(len(words), 1)).backward()
            optimizer.step()
            schedule.step()


@torch.no_grad()
def gathered(network: nn.Module, loader: fl.Loader, meta: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Over all ranks, each word's summed losses, and how often it was a target."""
    costs = torch.zeros(meta["vocab_size"], 2, meta["side"], dtype=torch.float64)
    counts = torch.zeros(meta["vocab_size"], dtype=torch.int64)
    for words, losses in one_epoch(network, loader):
        costs.index_add_(0, words, losses.double())
        counts += words.bincount(minlength=len(counts))
    dist.all_reduce(costs)
    dist.all_reduce(counts)
    return costs, counts


def main(train_text: Path, held_out_text: Path, rounds: int, epochs: int) -> None:
    settings = {"eos": "</s>", "across_lines": True, "tail": "pad"}
    meta = fl.source("word_position", path=train_text, **settings).meta

    def loader_of(path: Path, table: Tensor) -> fl.Loader:
        words = {"vocab": meta["vocab"], "table": table.numpy()}
        text = fl.source("word_position", path=path, **settings, **words)
        rows = TRACKS // dist.get_world_size()
        return text.tracks(rows * dist.get_world_size()).loader(rows, tail="pad")

    torch.manual_seed(0)
    network, table = RowAndColumnModel(meta["side"]), torch.tensor(meta["table"])
    for number in range(1, rounds + 1):
        cells, loader = cells_of(table), loader_of(train_text, table)
        train(network, loader, cells, epochs)
        losses, scored = gathered(network, loader_of(held_out_text, table), meta)
        perplexity = (losses.gather(2, cells[..., None]).sum() / scored.sum()).exp()
        costs, counts = gathered(network, loader, meta)
        # Every rank has the same costs, and so finds the same table.
        table, old = reallocated(table, costs), table
        moved = (cells_of(table) != cells_of(old)).any(1).sum()
        report(
            f"Round {number}: perplexity {perplexity:.0f} on {scored.sum():,} held-out tokens. "
            f"{moved:,} words move."
        )
    unigram = -((counts + 1) / (counts + 1).sum()).log()
    report(f"Unigram: {((unigram * scored).sum() / scored.sum()).exp():.0f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("train_text", type=Path)
    parser.add_argument("held_out_text", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=2, help="in each round")
    arguments = vars(parser.parse_args())
    with process_group():
        main(**arguments)
