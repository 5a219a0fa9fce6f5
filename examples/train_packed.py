"""Tokenise questions and answers into shards, and train a small language model on packed rows.

torchrun --nproc-per-node 2 examples/train_packed.py gsm8k_test.jsonl shards/gsm8k

It needs transformers. Without --tokenizer, it learns a byte-level BPE from the text itself.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from ranks import process_group, report
from transformers import AutoTokenizer, GPT2Tokenizer, LlamaConfig, LlamaForCausalLM

import feedline as fl


def write_tokens(table: Path, shards: Path, tokenizer_name: str | None) -> None:
    pairs = fl.source("table", path=table)
    if tokenizer_name:
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    else:
        texts = [pairs.column("question"), pairs.column("answer")]
        tokenizer = GPT2Tokenizer().train_new_from_iterator(texts, 2000, show_progress=False)

    def tokenised(sample: dict[str, Any]) -> dict[str, Any]:
        question = tokenizer.encode(sample["question"] + "\n")
        answer = tokenizer.encode(sample["answer"], add_special_tokens=False)
        tokens = np.array([*question, *answer, tokenizer.eos_token_id], np.int32)
        return {"input_ids": tokens, "is_answer": np.arange(len(tokens)) >= len(question)}

    pairs.map(tokenised).with_meta(vocab_size=len(tokenizer)).write(shards)


def main(table: Path, shards: Path, tokenizer: str | None, length: int, epochs: int) -> None:
    if dist.get_rank() == 0:
        write_tokens(table, shards, tokenizer)
    dist.barrier()
    documents = fl.open(shards)
    rows = documents.pack(["input_ids", "is_answer"], length, too_long="drop").shuffle()
    loader = rows.apply("causal_labels", mask="is_answer").loader(4)

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=documents.meta["vocab_size"], num_attention_heads=2, **sizes)
    model = torch.nn.parallel.DistributedDataParallel(LlamaForCausalLM(config))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for epoch in range(epochs):
        tokens = torch.zeros((), dtype=torch.int64)
        for batch in loader:
            inputs = {name: batch[name] for name in ("input_ids", "position_ids", "labels")}
            # With a cache or an attention mask, the documents of a row would see each other.
            loss = model(**inputs, use_cache=False).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            tokens += (batch["document_ids"][batch["__valid__"]] >= 0).sum()
        dist.all_reduce(tokens)
        report(
            f"Epoch {epoch}: {tokens:,} tokens in {len(rows):,} rows, "
            f"{tokens / (len(rows) * length):.1%} full. Last loss {loss:.2f}."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", type=Path, help="with the columns question and answer")
    parser.add_argument("shards", type=Path)
    parser.add_argument("--tokenizer", help="a folder, or a name such as openai-community/gpt2")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--epochs", type=int, default=2)
    arguments = vars(parser.parse_args())
    with process_group():
        main(**arguments)
