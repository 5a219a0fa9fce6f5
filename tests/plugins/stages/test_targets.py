"""What a language model is to learn is the same after ``pack`` as after ``pad``."""

import collections

import numpy as np
import pytest

import feedline as fl
from tests.support import assert_same, whole

pytestmark = pytest.mark.usefixtures("silent")


def targets(rows):
    """Each with the token before it."""
    batch = whole(rows.apply("causal_labels"))
    is_learnt = batch["labels"][:, 1:] != -100
    pairs = batch["input_ids"][:, :-1][is_learnt], batch["labels"][:, 1:][is_learnt]
    return collections.Counter(zip(*(each.tolist() for each in pairs), strict=True))


@pytest.mark.parametrize("length", [101, 256, 2048])
def test_a_real_chat_table(data, length):
    path = data / "tabular" / "hf" / "chat_dataset_tokenized_sequence.parquet"
    chats = fl.source("table", path=path)
    padded = targets(chats.apply("pad", field=["input_ids", "labels", "attention_mask"], value=2))
    assert padded.total() == 16_445
    assert targets(chats.pack("input_ids", length, pad=2).shuffle()) == padded


def chats(*lengths, **further):
    tokens = [np.arange(1, length + 1) + 100 * number for number, length in enumerate(lengths)]
    columns = {"input_ids": tokens, "labels": [np.where(t % 100 > 2, t, -100) for t in tokens]}
    return fl.source("arrays", data=columns | {n: [*map(f, tokens)] for n, f in further.items()})


def test_pack_carries_what_has_a_value_for_each_token():
    further = {
        "weights": lambda tokens: tokens / 2,
        "tags": lambda tokens: np.where(tokens % 2, tokens, -100),
        "vectors": lambda tokens: np.ones((len(tokens), 3), np.float32),
        "attention_mask": np.ones_like,
        "position_ids": np.zeros_like,
        "embedding": lambda tokens: np.ones(3),
        "text": str,
        "score": len,
    }
    row = chats(3, 4, **further).pack("input_ids", 9, pad=77)[0]
    assert [*row] == [
        *("input_ids", "labels", "weights", "tags", "vectors", "position_ids", "document_ids")
    ]
    assert_same(row["weights"][:7], row["input_ids"][:7] / 2)
    assert [row[name][-1] for name in ("input_ids", "labels", "weights", "tags")] == [
        77,
        -100,
        0,
        -100,
    ]
    assert chats(3, **further).pack("input_ids", 4, pad={"weights": 9})[0]["weights"][-1] == 9


def test_renamed_labels_still_hide_the_prompt():
    row = chats(4).apply("rename", labels="y").pack("input_ids", 5).apply("causal_labels")[0]
    assert "labels" not in row
    assert row["y"].tolist() == [-100, -100, 3, 4, -100]


def test_what_pack_would_lose_is_refused():
    with pytest.raises(fl.UsageError, match="'labels' is not as long"):
        chats(3, 4, labels=lambda tokens: tokens[:2]).pack("input_ids", 8)
    with pytest.raises(fl.UsageError, match="padded already"):
        chats(3, 4, attention_mask=lambda tokens: tokens % 100 < 4).pack("input_ids", 8)
    assert "labels" not in chats(3, 4, labels=len).pack("input_ids", 8)[0]


@pytest.mark.parametrize("dtype", [bool, np.int64])
def test_a_mask_that_hides_the_prompt_of_a_cut_document_is_refused(dtype, tmp_path, silent):
    flags = [(np.arange(length) >= 2).astype(dtype) for length in (4, 12, 5)]
    data = fl.source([{"input_ids": np.arange(len(each)) + 2, "learnt": each} for each in flags])
    for cut in (data.pack("input_ids", 8), data.pack("input_ids", 8).write(tmp_path)):
        with pytest.raises(fl.UsageError, match="'learnt' hides prompts.*too_long="):
            cut.apply("causal_labels", mask="learnt")
        assert len(whole(cut.apply("causal_labels"))["labels"]) == 3
    for length, too_long, count in ((12, None, 15), (8, "drop", 5), (8, "cut", 14)):
        rows = data.pack("input_ids", length, too_long=too_long)
        assert (whole(rows.apply("causal_labels", mask="learnt"))["labels"] >= 0).sum() == count


def test_a_document_that_is_too_long():
    data = chats(4, 12, 5)
    with pytest.raises(fl.UsageError, match="1 documents.*up to 12 tokens.*too_long="):
        data.pack("input_ids", 8)
    padded = data.apply("pad", field=["input_ids", "labels"], length=8, truncate=True)
    assert targets(data.pack("input_ids", 8, too_long="truncate")) == targets(padded)
    assert targets(data.pack("input_ids", 8, too_long="drop")) == targets(padded.subset([0, 2]))
    assert targets(data.pack("input_ids", 8, too_long="cut")).total() == 2 + 9 + 3
    with pytest.raises(fl.UsageError, match="every document is longer"):
        data.pack("input_ids", 3, too_long="drop")
    rare = fl.concat([chats(*[9] * 99, labels=np.copy), chats(9)])
    with pytest.raises(fl.UsageError, match="too_long="):
        rare.pack("input_ids", 8)
    assert len(data.pack("input_ids", 8, whole=False)) == 3
    assert len(chats(4, 12, 5, labels=np.copy).pack("input_ids", 8)) == 3


@pytest.mark.parametrize("dtype", ["int64", "uint16"])
def test_labels_are_filled_with_no_class(dtype):
    data = chats(2, 3, labels=lambda tokens: tokens.astype(dtype), loss_mask=np.ones_like)
    names = ["input_ids", "labels", "loss_mask"]
    padded = data.apply("pad", field=names, value=7, length=4)
    for row in (padded[0], next(iter(padded.loader(1))), data.pack(names, 6, pad=7)[0]):
        assert [np.ravel(row[name])[-1] for name in names] == [7, -100, 0]
    renamed = data.apply("rename", labels="y").apply("pad", field="y", length=4, axis=[0])
    assert renamed[0]["y"].tolist() == [1, 2, -100, -100]
    for value in (0, {"labels": 0}):
        assert data.apply("pad", field="labels", length=4, value=value)[0]["labels"][-1] == 0


def test_pad_takes_a_masks_no_data_value():
    data = fl.source([{"image": np.ones((1, 2, 2)), "mask": np.ones((2, 2), "u1")}])
    data = data.with_meta(nodata={"mask": 255})
    padded = data.apply("pad", field=["image", "mask"], length=3, axis=[-2, -1])[0]
    assert (padded["image"][0, -1, -1], padded["mask"][-1, -1]) == (0, 255)


def learnt(labels):
    return labels[labels != -100].tolist()


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("groups", [[["chosen", "rejected"]], [["chosen"], ["rejected"]]])
def test_both_answers_get_their_own_labels(side, groups):
    data = fl.source([{"chosen": np.arange(1, 7), "rejected": np.arange(1, 4)}])
    for fields in groups:
        data = data.apply("pad", field=fields, length=8, attention_mask=True, side=side)
    assert (data[0]["attention_mask"].sum(), data[0]["rejected_attention_mask"].sum()) == (6, 3)
    chosen = data.apply("causal_labels", field="chosen")
    with pytest.raises(fl.UsageError, match="labels='rejected_labels'"):
        chosen.apply("causal_labels", field="rejected")[0]
    both = chosen.apply("causal_labels", field="rejected", labels="rejected_labels")[0]
    assert (learnt(both["labels"]), learnt(both["rejected_labels"])) == ([2, 3, 4, 5, 6], [2, 3])


def test_answers_that_have_labels_keep_their_prompts_hidden():
    row = {"chosen_input_ids": [5, 5, 6, 7], "chosen_labels": [-100, -100, 6, 7]}
    row |= {"rejected_input_ids": [5, 5, 8], "rejected_labels": [-100, -100, 8]}
    data = fl.source([row]).apply("pad", field=[*row], length=6, value=9, attention_mask=True)
    for name in ("chosen", "rejected"):
        data = data.apply("causal_labels", field=f"{name}_input_ids")
    assert (learnt(data[0]["chosen_labels"]), learnt(data[0]["rejected_labels"])) == ([6, 7], [8])
