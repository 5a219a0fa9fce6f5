"""Packed and padded rows, as a real transformers model takes them."""

import numpy as np
import pytest
import torch

import feedline as fl
from tests.support import assert_same, whole

RNG = np.random.default_rng(0)
TOKENS = [RNG.integers(1, 50, size).astype(np.uint16) for size in (5, 9, 2, 1, 14, 7, 7, 3)]


def documents(tokens=TOKENS, **columns):
    return fl.source("arrays", data={"input_ids": tokens, **columns})


@pytest.fixture(scope="module", params=["eager", "sdpa"])
def model(request):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = LlamaConfig(
        vocab_size=50, num_attention_heads=2, attn_implementation=request.param, **sizes
    )
    return LlamaForCausalLM(config).eval().requires_grad_(False)


def alone(model, tokens):
    tokens = torch.as_tensor(tokens).long()[None]
    return model(input_ids=tokens, labels=tokens)


def mean_loss(model, pieces):
    scored = [piece for piece in pieces if len(piece) > 1]
    total = sum(alone(model, piece).loss * (len(piece) - 1) for piece in scored)
    return total / sum(len(piece) - 1 for piece in scored)


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_packed_row_has_the_logits_and_loss_of_its_documents(model, is_whole):
    (batch,) = documents().pack("input_ids", 13, is_whole).apply("causal_labels").loader(9)
    given = {name: batch[name] for name in ("input_ids", "position_ids", "labels")}
    output, pieces = model(**given, use_cache=False), []
    for logits, tokens, ids in zip(
        output.logits, batch["input_ids"], batch["document_ids"], strict=True
    ):
        for number in range(ids.max() + 1):
            pieces.append(tokens[ids == number])
            torch.testing.assert_close(logits[ids == number], alone(model, pieces[-1]).logits[0])
    torch.testing.assert_close(output.loss, mean_loss(model, pieces))
    assert not torch.allclose(model(input_ids=batch["input_ids"]).logits, output.logits, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"attention_mask": True}, {"side": "left"}])
def test_padded_rows_have_the_loss_of_their_documents(model, options):
    (batch,) = (
        documents().apply("pad", field="input_ids", **options).apply("causal_labels").loader(8)
    )
    given = {
        name: batch[name] for name in ("input_ids", "attention_mask", "labels") if name in batch
    }
    torch.testing.assert_close(model(**given).loss, mean_loss(model, TOKENS))


def test_labels_are_those_of_the_flattening_collator():
    from transformers import DataCollatorWithFlattening

    tokens = [[5, 6, 7], [8, 9]]
    theirs = DataCollatorWithFlattening(return_tensors="np")([{"input_ids": t} for t in tokens])
    ours = whole(documents(tokens).pack("input_ids", 5).apply("causal_labels"))
    for name in ("input_ids", "position_ids", "labels"):
        assert_same(ours[name], theirs[name])


def test_a_mask_or_earlier_labels_leave_prompts_out():
    data = documents([[5, 6, 7], [8, 9]], answer=[[0, 0, 1], [1, 1]])
    masked = data.pack(["input_ids", "answer"], 6).apply("causal_labels", mask="answer")
    labelled = data.apply("causal_labels", mask="answer")
    assert [each["labels"].tolist() for each in labelled] == [[-100, -100, 7], [-100, 9]]
    for rows in (masked, labelled.pack(["input_ids", "labels"], 6).apply("causal_labels")):
        assert rows[0]["labels"].tolist() == [-100, -100, 7, -100, 9, -100]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [None, 6])
@pytest.mark.parametrize("axis", [0, 1])
def test_pad_on_either_side(side, length, axis):
    tokens = [row[None] for row in TOKENS] if axis else TOKENS
    options = {"length": length, "side": side, "axis": axis, "value": 77, "truncate": True}
    padded = documents(tokens).apply("pad", field="input_ids", attention_mask=True, **options)
    for first, batch in zip(range(0, 8, 3), padded.loader(3), strict=True):
        rows = [row[:length] for row in TOKENS[first : first + 3]]
        gaps = [(length or max(map(len, rows))) - len(row) for row in rows]
        widths = [(gap, 0) if side == "left" else (0, gap) for gap in gaps]
        expected = np.stack(
            [np.pad(r, w, constant_values=77) for r, w in zip(rows, widths, strict=True)]
        )
        assert_same(batch["input_ids"].numpy(), expected[:, None] if axis else expected)
        assert_same(batch["attention_mask"].numpy(), (expected != 77).astype(np.int64))


def test_what_would_give_wrong_labels_is_refused():
    unmasked = documents().apply("pad", field="input_ids", side="left", attention_mask=False)
    with pytest.raises(fl.UsageError, match="attention_mask=True"):
        unmasked.apply("causal_labels")
    partly = documents(answer=TOKENS).apply("pad", field="input_ids", length=20)
    with pytest.raises(fl.SampleError, match="Pack or pad them together"):
        partly.apply("causal_labels", mask="answer")[0]
    with pytest.raises(fl.SampleError, match="whole numbers"):
        documents([[0.5, 1]]).apply("causal_labels")[0]
