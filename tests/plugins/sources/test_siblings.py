"""What is named like a held-out split agrees with the training data beside it."""

import pytest
from PIL import Image

import feedline as fl
from tests.support import put

pytestmark = pytest.mark.usefixtures("silent")


def folder(path, *classes):
    for name in classes:
        (path / name).mkdir(parents=True)
        Image.new("RGB", (2, 2), len(name)).save(path / name / "0.png")
    return fl.source("image_folder", path=path)


def labels(data):
    return data.column("label").tolist()


@pytest.mark.parametrize(
    ("train", "other"),
    [
        ("train", "val"),
        ("Training", "Testing"),
        ("train2017", "val2017"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train/images", "valid/images"),
    ],
)
def test_folders(train, other, tmp_path):
    trained = folder(tmp_path / train, "bee", "cat", "dog")
    held_out = folder(tmp_path / other, "ant", "bee", "dog")
    assert (labels(trained), labels(held_out)) == ([0, 1, 2], [3, 0, 2])
    assert held_out.meta["class_to_idx"] == trained.meta["class_to_idx"] | {"ant": 3}


def test_folders_that_have_nothing_to_do_with_the_training_one(tmp_path):
    alone = folder(tmp_path / "val", "cat", "dog").shuffle().loader(1).state_dict()
    folder(tmp_path / "train", "ant", "bee", "dog")
    fl.source("image_folder", path=tmp_path / "val").shuffle().loader(1).load_state_dict(alone)
    assert labels(folder(tmp_path / "test", "eel", "fox")) == [0, 1]
    assert labels(folder(tmp_path / "contest", "dog")) == [0]
    assert labels(folder(tmp_path / "testing", "images")) == [-1]
    (tmp_path / "testing" / "images" / "0.png").rename(tmp_path / "testing" / "0.png")
    (tmp_path / "testing" / "images").rmdir()
    assert labels(folder(tmp_path / "testing")) == [-1]
    own = fl.source("image_folder", path=tmp_path / "val", classes=["dog", "cat"])
    assert labels(own) == [1, 0]


def test_folders_whose_classes_look_alike(tmp_path):
    with pytest.raises(fl.UsageError, match=r"classes=\['A', 'a'\]"):
        folder(tmp_path / "letters", "a", "A")
    assert labels(fl.source("image_folder", path=tmp_path / "letters", classes=["A", "a"])) == [
        0,
        1,
    ]
    folder(tmp_path / "train", "cat", "dog")
    with pytest.raises(fl.UsageError, match="'cat' and another 'Cat'"):
        folder(tmp_path / "val", "Cat", "Dog")


@pytest.mark.parametrize(
    ("trained", "other", "opened"),
    [
        (["train.csv"], ["test.csv"], "test.csv"),
        (["pets_train.csv"], ["pets_dev.csv"], "pets_dev.csv"),
        (["train/labels.csv"], ["val/labels.csv"], "val"),
        (["train/a.csv", "train/b.csv"], ["val/c.csv"], "val"),
        (["train/a.csv", "train/b.csv"], ["val/a.csv", "val/b.csv"], "val/*.csv"),
        (["train-0-of-2.csv", "train-1-of-2.csv"], ["test-0-of-1.csv"], "test-*.csv"),
    ],
)
def test_tables(trained, other, opened, tmp_path):
    for number, name in enumerate(trained):
        kinds = ["ant", "bee", "cat"][number :: len(trained)]
        put(tmp_path / name, "x,kind\n" + "".join(f"1,{kind}\n" for kind in kinds))
    for name in other:
        put(tmp_path / name, "x,kind\n1,ant\n2,cat\n")
    data = fl.source("table", path=tmp_path / opened, label="kind")
    assert labels(data) == [0, 2] * len(other)


def test_a_table_with_classes_that_look_alike(tmp_path):
    path = put(tmp_path / "a.csv", "x,kind\n1,red fox\n2,red  fox\n")
    with pytest.raises(fl.UsageError, match="classes="):
        fl.source("table", path=path, label="kind")
    assert labels(fl.source("table", path=path, label="kind", classes=["red fox", "red  fox"])) == [
        0,
        1,
    ]


def words(path, **arguments):
    return fl.source("word_position", path=path, seq_len=2, **arguments)


@pytest.mark.parametrize("name", ["{}.txt", "wiki.{}.tokens", "{}/a.txt"])
def test_text(name, tmp_path):
    train = words(put(tmp_path / name.format("train"), "the cat sat on the mat"), eos="</s>")
    valid = words(put(tmp_path / name.format("valid"), "mat on a cat"), eos="</s>")
    assert valid.meta == train.meta
    assert [train.meta["vocab"][each] for each in valid.column("word1").ravel()] == [
        *("mat", "on", "<unk>", "cat")
    ]
    assert len(fl.concat([train, valid]).column("word1")) == 5


def test_texts_with_their_own_words_are_not_combined(tmp_path):
    one, other = (put(tmp_path / f"{n}.txt", text) for n, text in enumerate(["a b c", "c d e"]))
    with pytest.raises(fl.UsageError, match="other vocabularies"):
        fl.concat([words(one), words(other)])[0]
    vocab = [*"abcde"]
    assert fl.concat([words(one, vocab=vocab), words(other, vocab=vocab)])[1]["word1"][0] == 2


def test_a_vocabulary_of_another_text(tmp_path):
    path = put(tmp_path / "a.txt", "THE CAT SAT ON THE MAT")
    with pytest.raises(fl.UsageError, match="letter case"):
        words(path, vocab=["<unk>", "the", "cat", "sat"])
    assert len(words(path, vocab=["<unk>", "THE", "CAT", *"abcdef"])) == 2


@pytest.mark.parametrize(
    ("trained", "numbers"), [("-1 0 1 2", [2, 3]), ("1 2 a b c", [0, 1]), ("0 1 5", [1, 2])]
)
def test_whole_numbers_follow_a_training_table_that_renumbers_them(trained, numbers, tmp_path):
    put(tmp_path / "train.csv", "t,y\n" + "".join(f"x,{each}\n" for each in trained.split()))
    path = put(tmp_path / "test.csv", "t,y\nx,1\nx,2\n")
    assert labels(fl.source("table", path=path, label="y")) == numbers


def test_a_split_without_rows_has_no_classes(tmp_path):
    put(tmp_path / "train.csv", "t,y\na,c\nb,d\n"), put(tmp_path / "test.csv", "t,y\n")
    assert labels(fl.source("table", path=tmp_path, split="train", label="y")) == [0, 1]


def test_a_dev_folder_is_validation_and_never_renumbers_training(tmp_path):
    folder(tmp_path / "train", "bee", "cat"), folder(tmp_path / "dev", "cat")
    assert labels(fl.source("image_folder", path=tmp_path, split="valid")) == [1]
    folder(tmp_path / "dev", "ant")
    assert labels(fl.source("image_folder", path=tmp_path, split="train")) == [0, 1]
