"""``make_trainer``, against transformers' own Trainer. Its order is tested in test_frameworks."""

import json

import numpy as np
import pytest
import torch
import transformers

import feedline as fl
from tests.support import JOBS, assert_same, python, torchrun
from tests.support.jobs.trainer_losses import Classifier

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument")

DATA = fl.source("gaussian", size=11, shape=4)


def model():
    torch.manual_seed(0)
    return Classifier(4, 2)


@pytest.fixture
def arguments(tmp_path):
    def make(batch_size=4, **more):
        sizes = {f"per_device_{use}_batch_size": batch_size for use in ("train", "eval")}
        usual = {"num_train_epochs": 2, "save_steps": 2, "learning_rate": 0.1, "disable_tqdm": True}
        return transformers.TrainingArguments(tmp_path, use_cpu=True, **sizes | usual | more)

    return make


@pytest.mark.slow
def test_two_processes_have_the_losses_and_weights_of_one(tmp_path):
    job = JOBS / "trainer_losses.py"
    one, two = (
        json.loads(done.stdout.splitlines()[-1])
        for done in (python(job, tmp_path), torchrun(2, job, tmp_path))
    )
    assert len(one) == 6
    for alone, together in zip(one, two, strict=True):
        np.testing.assert_allclose(together, alone, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize(
    "more", [{}, {"dataloader_drop_last": True}, {"gradient_accumulation_steps": 2}]
)
def test_it_trains_as_the_plain_trainer_does(more, arguments):
    args = arguments(train_sampling_strategy="sequential", **more)
    data = DATA.map(lambda sample: sample | {"label": np.uint8(sample["label"]), "name": "text"})
    ours = fl.make_trainer(model(), args, train_dataset=data)
    theirs = transformers.Trainer(model(), args, train_dataset=list(DATA))
    assert ours.train().training_loss == theirs.train().training_loss
    assert torch.equal(ours.model.weight, theirs.model.weight)


def test_an_evaluation_is_that_of_all_rows_at_once(arguments):
    seen = []

    def in_batches(prediction, compute_result):
        seen.append((len(prediction.label_ids), compute_result))
        return {}

    batch = {name: torch.tensor(column) for name, column in DATA.read(range(11)).items()}
    expected = model()(batch["x"], batch["label"])["loss"].item()
    sets = {"ours": DATA, "theirs": list(DATA)}
    trainer = fl.make_trainer(
        model(), arguments(batch_eval_metrics=True), eval_dataset=sets, compute_metrics=in_batches
    )
    metrics = trainer.evaluate()
    assert metrics["eval_ours_loss"] == pytest.approx(expected) == metrics["eval_theirs_loss"]
    assert seen == [(4, False), (4, False), (3, True)] * 2


def test_a_subclass_and_a_collator_are_used(arguments):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return super().compute_loss(model, inputs) * 0 + inputs["x"].sum()

    def collate(samples):
        assert set(samples[0]) == {"x", "label"}
        firsts = torch.stack([sample["x"][:1].expand(4) for sample in samples])
        return {"x": firsts, "labels": torch.zeros(len(samples), dtype=torch.int64)}

    ragged = {"x": [np.ones(n, np.float32) for n in (1, 2, 3)], "label": [0] * 3, "id": [0] * 3}
    given = {"train_dataset": fl.source("arrays", data=ragged).shuffle(), "trainer_class": Own}
    trainer = fl.make_trainer(model(), arguments(), data_collator=collate, **given)
    assert isinstance(trainer, Own)
    assert trainer.train().training_loss == pytest.approx(12, rel=1e-3)
    with pytest.raises(fl.UsageError, match="'x' differ in shape.*data_collator"):
        fl.make_trainer(model(), arguments(), **given).train()


def test_packed_documents_do_not_see_each_other_even_with_a_tokenizer(arguments):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"-": 0}, "-"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="-")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        vocab_size=16, num_attention_heads=1, initializer_range=1.0, **sizes
    )
    llama, rng = transformers.LlamaForCausalLM(config), np.random.default_rng(0)
    documents = fl.source(
        "arrays", data={"input_ids": [rng.integers(16, size=n) for n in (3, 5, 4)]}
    )
    trainer = fl.make_trainer(llama, arguments(), processing_class=tokenizer)
    packed, padded = documents.pack("input_ids", 16), documents.apply("pad", field="input_ids")
    losses = [
        trainer.evaluate(each.apply("causal_labels"))["eval_loss"] for each in (packed, padded)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    with pytest.raises(fl.UsageError, match="Leave use_cache out"):
        fl.make_trainer(llama, arguments(use_cache=True)).evaluate(packed.apply("causal_labels"))


def test_a_loader_is_refused_in_place_of_its_pipeline(arguments):
    with pytest.raises(fl.UsageError, match="Give it the pipeline itself"):
        fl.make_trainer(model(), arguments(), train_dataset=DATA.loader(4)).train()


def test_a_resume_needs_the_same_order_and_total_batch(arguments, tmp_path):
    def train(args, data, checkpoint="checkpoint-2"):
        trainer = fl.make_trainer(model(), args, train_dataset=data)
        trainer.train(checkpoint and str(tmp_path / checkpoint))
        return trainer.model.weight

    data = fl.source("gaussian", size=12, shape=4).shuffle()
    whole = train(arguments(), data, None)
    again = {"save_strategy": "no", "restore_callback_states_from_checkpoint": True}
    halves = arguments(2, gradient_accumulation_steps=2, **again)
    torch.testing.assert_close(train(halves, data), whole)
    with pytest.raises(fl.CheckpointError, match="4 samples a step, and there are 8.*ignore_data"):
        train(arguments(gradient_accumulation_steps=2), data)
    with pytest.raises(fl.CheckpointError, match="another pipeline.*ignore_data_skip"):
        train(arguments(), data.shuffle(seed=2))
    assert not torch.equal(train(arguments(ignore_data_skip=True), data.shuffle(seed=2)), whole)
    transformers.Trainer(model(), arguments(), train_dataset=list(data)).train()
    with pytest.raises(fl.CheckpointError, match="not saved by make_trainer"):
        train(arguments(), data)


def test_what_would_be_ignored_is_refused(arguments):
    def batches(data, options=None, **more):
        given = {"train_dataset": data, "loader_options": options}
        return fl.make_trainer(model(), arguments(**more), **given).get_train_dataloader()

    with pytest.raises(fl.UsageError, match="tracks.*sequential"):
        batches(DATA.tracks(4))
    with pytest.raises(fl.UsageError, match="bucket"):
        batches(DATA, train_sampling_strategy="group_by_length")
    with pytest.raises(fl.UsageError, match="split_batches"):
        batches(DATA, accelerator_config={"split_batches": True})
    with pytest.raises(fl.UsageError, match="no streams"):
        batches(fl.stream(list(DATA)), max_steps=1)
    with pytest.raises(fl.UsageError, match="unknown loader option 'tail'"):
        batches(DATA, {"tail": "pad"})
    with pytest.raises(fl.UsageError, match="subclass of Trainer"):
        fl.make_trainer(model(), arguments(), trainer_class=dict)


def test_a_pipeline_without_an_order_is_shuffled_by_the_trainers_seed(arguments):
    def order(data, **more):
        trainer = fl.make_trainer(model(), arguments(**more), train_dataset=data)
        return torch.cat([batch["x"] for batch in trainer.get_train_dataloader()]).tolist()

    assert order(DATA, seed=5) == order(DATA, data_seed=5) == order(DATA.shuffle(5))
    assert order(DATA, seed=5) != order(DATA, seed=6) != DATA.column("x").tolist()


def test_a_subclass_may_pass_its_count_by_position(arguments):
    class Own(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model, self._prepare_inputs(inputs), False, num_items_in_batch)
            self.accelerator.backward(loss)
            return loss.detach()

    args = arguments(train_sampling_strategy="sequential")
    ours = fl.make_trainer(model(), args, train_dataset=DATA, trainer_class=Own).train()
    assert ours.training_loss == Own(model(), args, train_dataset=list(DATA)).train().training_loss


@pytest.mark.parametrize(
    "name", ["ForLanguageModeling", "ForSeq2Seq", "ForTokenClassification", "WithFlattening"]
)
def test_stock_collators_give_what_they_give_for_lists(name, arguments):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"-": 0}, "-"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="-")
    given = {"WithFlattening": (), "ForLanguageModeling": (tokenizer, False)}
    collator = getattr(transformers, f"DataCollator{name}")(*given.get(name, (tokenizer,)))
    fields = ["input_ids"] + ["labels"] * (name != "ForLanguageModeling")
    rows = [{name: [*range(1, n)] for name in fields} for n in (3, 5, 4)]
    data = fl.source("arrays", data={n: [np.uint16(row[n]) for row in rows] for n in fields})
    args = arguments(remove_unused_columns=False)
    trainer = fl.make_trainer(model(), args, data_collator=collator)
    for (batch,) in (trainer.get_eval_dataloader(data), data.loader(4, collate_fn=collator)):
        assert_same(dict(batch), dict(collator(rows)))


@pytest.mark.parametrize("name", ["_get_dataloader", "_prepare_inputs", "_get_num_items_in_batch"])
def test_the_loss_of_a_private_name_is_an_error(name, arguments, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, name)
    with pytest.raises(fl.UsageError, match=name):
        fl.make_trainer(model(), arguments(), train_dataset=DATA)
