import io

import numpy as np
import pytest
from PIL import Image
from torchvision.transforms import v2

import feedline as fl
from feedline.pipelines.loader.fetching import fields_read
from tests.support import assert_same, numbered, put, whole

IMAGES = np.random.default_rng(0).integers(0, 256, (40, 3, 24, 24), np.uint8)


def pictures():
    return numbered(40, image=IMAGES)


def cropped(view):
    return view.apply("random_crop", size=8).apply("flip")


def alike(left, right):
    return sum(np.array_equal(a, b) for a, b in zip(left, right, strict=True))


@pytest.mark.parametrize("order", [lambda p: p, lambda p: p.shuffle(), lambda p: p.balance()])
def test_views_differ_and_the_other_fields_come_once(order):
    batch = whole(order(pictures()).views({"a": cropped, "b": cropped}))
    assert batch.keys() == {"id", "label", "a_image", "b_image"}
    assert alike(batch["a_image"], batch["b_image"]) < 2
    for number, *crops in zip(batch["id"], batch["a_image"], batch["b_image"], strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(IMAGES[number], (3, 8, 8))
        for crop in crops:
            assert any((windows == c).all(axis=(3, 4, 5)).any() for c in (crop, crop[..., ::-1]))


def test_a_view_keeps_its_draws_when_others_are_added_and_is_drawn_afresh_in_repeats():
    one, two = (pictures().views(dict.fromkeys(names, cropped)) for names in ("b", "ab"))
    assert_same(one.column("b_image"), two.column("b_image"))
    for repeated in (one.repeat_each(2), fl.concat([one, one]), one.repeat(2)):
        assert len({each.tobytes() for each in repeated.column("b_image")}) == 80
    reseeded = pictures().views({"b": cropped}, seed=1)
    assert alike(one.column("b_image"), reseeded.column("b_image")) < 2


def test_each_file_is_read_and_decoded_once(tmp_path):
    decoded = []

    def decode(data):
        decoded.append(data)
        return np.load(io.BytesIO(data))

    pictures().write(tmp_path)
    data = fl.open(tmp_path, decode={"npy": decode}).views(dict.fromkeys("abc", cropped))
    decoded.clear()
    assert (len(data.column("label")), decoded) == (40, [])
    whole(data)
    assert len(decoded) == 40


def test_masks_and_boxes_follow_their_view():
    mask = np.zeros((40, 24, 24), np.uint8)
    mask[:, 6:18, 4:15] = 1
    boxes = np.tile([[4.0, 6, 15, 18]], (40, 1, 1))
    data = numbered(40, image=mask[:, None] * 200, mask=mask, boxes=boxes)
    branch = [{"name": "random_crop", "size": 16}, "flip"]
    views = data.with_meta(kinds={"boxes": "boxes"}).views({"a": branch, "b": branch})
    assert not views.meta.get("kinds")
    for sample in views:
        for name in "ab":
            rows, columns = np.nonzero(own := sample[f"{name}_mask"])
            assert_same(sample[f"{name}_image"][0], own * 200)
            hull = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            assert sample[f"{name}_boxes"].tolist() == [hull]
    with pytest.raises(fl.UsageError, match="would leave"):
        whole(views.apply("flip", field="a_image"))


def test_functions_show_what_they_write_and_spoil_no_other_view():
    def darken(sample):
        sample["image"] //= 2
        return sample

    branches = {
        "dark": lambda v: v.map(darken),
        "torch": v2.RandomCrop(8),
        "raw": [],
    }
    batch = whole(pictures().views(branches))
    assert batch.keys() == {"id", "label", "image", "dark_image", "torch_image"}
    assert_same([batch["image"], batch["dark_image"]], [IMAGES, IMAGES // 2])
    rare = pictures().views({"a": lambda v: v.map(lambda s: s | {"id": min(s["id"], 38)})})
    with pytest.raises(fl.UsageError, match=r"writes=\['id'\]"):
        whole(rare)


def test_renamed_fields_are_copies_and_columns_are_found():
    data = pictures().views({"a": [{"name": "rename", "label": "y"}], "b": []})
    batch = whole(data)
    assert not np.shares_memory(batch["a_y"], batch["label"])
    assert_same(data.column("a_y"), pictures().column("label"))
    assert whole(data.apply("select", fields="a_y")).keys() == {"a_y"}


def test_views_survive_shards_and_leave_other_files_untouched(tmp_path):
    Image.new("RGB", (9, 9), "teal").save(file := io.BytesIO(), "JPEG")
    data = numbered(40, image=IMAGES, photo=[fl.Encoded("jpg", file.getvalue())] * 40)
    views = data.with_meta(kinds={"photo": "fixed"}).repeat(2).views({"a": cropped, "b": cropped})
    shards = views.write(tmp_path)
    assert_same(whole(shards), whole(views))
    assert file.getvalue() in next(tmp_path.glob("*.tar")).read_bytes()
    train, valid = (set(each.column("id")) for each in shards.split({"a": 0.5, "b": 0.5}).values())
    assert not train & valid


def test_statistics_come_from_the_training_part():
    def measured(part):
        inside = part.views({"a": lambda v: cropped(v).apply("normalize")})
        after = part.views({"a": cropped}).apply("normalize", field="a_image")
        return [each.fields["a_image"].figures for each in (inside, after)]

    train, valid = map(measured, pictures().split({"train": 0.7, "valid": 0.3}).values())
    assert train == valid
    assert all(train)


def test_a_recipe_has_views_and_batches(tmp_path):
    recipe = """
    source = { name = "gaussian", size = 12, as_image = true }
    [[stages]]
    name = "batch"
    by = "label"
    size = 4
    [[stages]]
    name = "views"
    branches.a = [{ name = "random_crop", size = 8 }, "flip"]
    branches.b = [{ name = "random_crop", size = 8 }, "flip"]
    """
    data = fl.source("gaussian", size=12, as_image=True).batch("label", size=4)
    expected = data.views({"a": cropped, "b": cropped})
    assert_same(whole(fl.load(put(tmp_path / "a.toml", recipe))), whole(expected))


def test_a_failure_names_its_sample_and_is_skipped():
    images = [*IMAGES[:30], IMAGES[30, :, :4], *IMAGES[31:]]
    data = numbered(40, image=images).views({"a": ["flip"], "b": cropped})
    with pytest.raises(fl.SampleError, match="sample 30 of arrays"):
        whole(data)
    with pytest.warns(fl.FeedlineWarning, match="Skipped"):
        (batch,) = data.loader(40, on_error="skip")
    assert np.flatnonzero(~batch["__valid__"].numpy()).tolist() == [30]


@pytest.mark.parametrize(
    ("branches", "message"),
    [
        ([cropped], "takes a dict"),
        ({"a": "flip"}, "list of stages"),
        ({"a": lambda view: None}, "from pipeline to pipeline"),
        ({"a": lambda view: view.shuffle()}, "only add stages"),
        ({"a": lambda view: cropped(pictures())}, "only add stages"),
        ({"a": lambda view: view.apply("mixup", classes=3)}, "only add stages"),
        ({"old": cropped}, "two fields named 'old_image'"),
    ],
)
def test_refusals(branches, message):
    with pytest.raises(fl.UsageError, match=message):
        numbered(40, image=IMAGES, old_image=np.arange(40)).views(branches)[0]


def test_join_refuses_the_same_draws_for_one_field_and_no_others():
    data = fl.source("arrays", data={"image": IMAGES, "mask": IMAGES[:, 0]})

    def only(part, field, name):
        return part.apply("select", fields=field).apply("rename", **{field: name})

    first = only(cropped(data), "image", "a")
    with pytest.raises(fl.UsageError, match=r"'a' and 'b'.*views\(\).*seed="):
        fl.join([first, only(cropped(data), "image", "b")])
    pair = whole(fl.join([first, only(cropped(data), "mask", "b")]))
    assert_same(pair["a"][:, 0], pair["b"])
    other = only(data.apply("random_crop", size=8, seed=1).apply("flip"), "image", "b")
    assert alike(*whole(fl.join([first, other])).values()) < 2
    noisy = data.map(lambda sample, rng: sample | {"noise": rng.random()})
    assert len(fl.join([only(noisy, "image", "a"), only(noisy, "image", "b")])) == 40


def test_stages_in_a_view_count_as_those_outside_do():
    judged = pictures().apply("flip").redraw(lambda sample: True)
    repeats = whole(judged.views({"a": cropped}).repeat_each(2))["a_image"]
    assert alike(repeats[::2], repeats[1::2]) < 4
    late = pictures().views({"a": [{"name": "normalize", "on_device": True}]})
    with pytest.warns(fl.FeedlineWarning, match="runs on the host"):
        late.loader(2)


def test_a_store_is_asked_for_the_fields_that_views_are_made_from():
    data = pictures().views({"a": cropped}).apply("select", fields=["a_image"])
    (fields,) = fields_read(data._node).values()
    assert "image" in fields
