"""Train a small row-and-column language model, as in LightRNN, and compare it with simpler guesses.

torchrun --nproc-per-node 2 examples/train_lightrnn.py train.txt held-out.txt
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import process_group, report
from torch import nn

import feedline as fl


class RowAndColumnModel(nn.Module):
    """Reads a row and predicts the column, then reads the column and predicts the next row."""

    def __init__(self, side: int, width: int = 160) -> None:
        super().__init__()
        self.rows, self.columns = nn.Embedding(side, width), nn.Embedding(side, width)
        self.memory = nn.LSTM(width, width, batch_first=True)
        self.to_column, self.to_row = nn.Linear(width, side), nn.Linear(width, side)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """The loss of each word: that of its column plus that of the next row."""
        steps = torch.stack([self.rows(batch["input1"]), self.columns(batch["input2"])], dim=2)
        states, _ = self.memory(steps.flatten(1, 2))
        scores = torch.cat([self.to_column(states[:, 0::2]), self.to_row(states[:, 1::2])])
        labels = torch.cat([batch["label1"], batch["label2"]])
        losses = nn.functional.cross_entropy(scores.transpose(1, 2), labels, reduction="none")
        return sum(losses.chunk(2))


def main(train_text: Path, held_out_text: Path, epochs: int) -> None:
    train = fl.source("word_position", path=train_text, eos="</s>")
    meta = train.meta
    held_out = fl.source(
        "word_position", path=held_out_text, eos="</s>", vocab=meta["vocab"], table=meta["table"]
    )

    torch.manual_seed(0)
    network, loader = RowAndColumnModel(meta["side"]), train.shuffle().loader(10)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, epochs * len(loader))
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).mean().backward()
            optimizer.step()
            schedule.step()

    counts = (
        torch.from_numpy(train.column("word2")).flatten().bincount(minlength=meta["vocab_size"])
    )
    unigram = -((counts + 1) / (counts + 1).sum()).log()
    totals = torch.zeros(3, dtype=torch.float64)
    with torch.no_grad():
        for batch in held_out.loader(100):
            losses = network(batch), unigram[batch["word2"]], torch.ones_like(batch["word2"])
            totals += torch.tensor([float(each[batch["__valid__"]].sum()) for each in losses])
    dist.all_reduce(totals)
    ours, theirs = (totals[:2] / totals[2]).exp()
    report(
        f"Held-out perplexity: {ours:.0f}. Unigram: {theirs:.0f}. Uniform: {meta['vocab_size']}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("train_text", type=Path)
    parser.add_argument("held_out_text", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = vars(parser.parse_args())
    with process_group():
        main(**arguments)
