"""Run by test_trainer on one process and on two, with the same total batch. Prints JSON."""

import json
import os
import sys

import numpy as np
import torch
import transformers

import feedline as fl

RANKS = int(os.environ.get("WORLD_SIZE", 1))


class Classifier(torch.nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def classifying(size):
    return Classifier(4, 2), fl.source("gaussian", size=size, shape=4)


def predicting_tokens(size):
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    rng = np.random.default_rng(0)
    documents = [rng.integers(16, size=rng.integers(2, 9)) for _ in range(size)]
    padded = fl.source("arrays", data={"input_ids": documents}).apply(
        "pad", field="input_ids", attention_mask=True
    )
    return transformers.LlamaForCausalLM(config), padded.apply("causal_labels")


def run(build, size, accumulation):
    torch.manual_seed(0)
    model, data = build(size)
    args = transformers.TrainingArguments(
        sys.argv[1], per_device_train_batch_size=4 // RANKS, per_device_eval_batch_size=4 // RANKS,
        gradient_accumulation_steps=accumulation, num_train_epochs=2, learning_rate=0.1,
        optim="sgd", max_grad_norm=0, save_strategy="no", logging_steps=1, use_cpu=True,
        disable_tqdm=True,
    )  # fmt: skip
    trainer = fl.make_trainer(model, args, train_dataset=data.shuffle())
    trainer.train()
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    predicted = trainer.predict(data)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    scores = predicted.predictions.reshape(size, -1)[:, :2].ravel().tolist()
    return [*logged, predicted.metrics["test_loss"], *scores, *weights]


if __name__ == "__main__":
    # The last step has one row, so that rank 1 has filler, or three, so that the ranks differ.
    results = [
        run(build, size, accumulation)
        for build in (classifying, predicting_tokens)
        for size, accumulation in [(9, 1), (11, 1), (13, 2)]
    ]
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(results), flush=True)
    if RANKS > 1:
        torch.distributed.barrier()
    os._exit(0)
