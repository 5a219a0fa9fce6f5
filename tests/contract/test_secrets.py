"""Credentials are stored nowhere, and decide no order."""

import functools
import json
import shutil

import pytest

import feedline as fl
from tests.stored import pinned
from tests.stored.pinned import RESULTS
from tests.support import STORED, as_released, contents, epoch, numbered


class Anything(pinned.Remote):
    def __init__(self, **arguments):
        super().__init__()


def stage_with(**arguments):
    return fl.per_sample(dict)


CREDENTIALS = ["hf_token", "aws_secret_access_key", "aws_session_token", "OPENAI_API_KEY", "token"]
AS_RELEASED = ["access_token", "api_token", "auth_token", "api_key", "db_password", "my_secret"]
#: Rotating these changes nothing.
INCIDENTAL = {
    **{name: lambda s, name=name: fl.source(Anything, **{name: s}) for name in CREDENTIALS},
    "map": lambda s: numbered(9).map(functools.partial(pinned.fetched, token=s)),
    "redraw": lambda s: numbered(9).redraw(functools.partial(pinned.allowed, token=s)),
    "stage": lambda s: numbered(9).apply("remote", hf_token=s, headers={"X-Api-Key": s}),
    "mix": lambda s: fl.mix([fl.source(Anything, hf_token=s), fl.source(Anything)]),
}
#: These may be data, so they stay part of the identity.
DOUBTFUL = {
    "unknown name": lambda s: fl.source(Anything, acme_token=s),
    "in a dict": lambda s: fl.source(Anything, headers={"Authorization": f"Bearer '{s}'"}),
    "in a partial": lambda s: fl.source(Anything, get=functools.partial(dict, token=s)),
    "in a list of URLs": lambda s: fl.source(Anything, mirrors=[f"https://me:{s}@localhost/a"]),
    "in a connection's text": lambda s: fl.source(Anything, dsn=f"host=db password={s} port=1"),
}


@pytest.fixture(autouse=True)
def _stage(plugin):
    plugin(stages={"remote": stage_with})


@pytest.mark.parametrize("name", INCIDENTAL | DOUBTFUL)
def test_no_text_holds_a_secret(name, tmp_path):
    pipeline = (INCIDENTAL | DOUBTFUL)[name]("hunter22").shuffle()
    pipeline.write(tmp_path)
    loader = pipeline.loader(2)
    with pytest.raises(fl.CheckpointError) as refusal:
        loader.load_state_dict(numbered(3).loader(1).state_dict())
    texts = [pipeline, loader, loader.state_dict(), contents(tmp_path), refusal.value]
    assert "hunter22" not in "".join(map(str, texts))


@pytest.mark.parametrize("name", INCIDENTAL)
def test_a_new_secret_continues_states_and_sets(name, tmp_path):
    old, new = (INCIDENTAL[name](secret).shuffle() for secret in ("hunter22", "hunter23"))
    assert epoch(old) == epoch(new)
    new.loader(2).load_state_dict(old.loader(2).state_dict())
    old.write(tmp_path)
    before = contents(tmp_path)
    new.write(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_hidden_value_that_decides_the_order_is_still_compared(name):
    old, new = (DOUBTFUL[name](secret).shuffle() for secret in ("hunter22", "hunter23"))
    with pytest.raises(fl.CheckpointError, match="source differs"):
        new.loader(2).load_state_dict(old.loader(2).state_dict())


def test_errors_hold_no_secret():
    def typed(hf_token: int):
        return []

    failing = numbered(2).map(functools.partial(lambda sample, token: 1 / 0, token="hunter22"))
    for use in (lambda: failing[0], lambda: fl.stream(typed, hf_token="hunter22")):
        with pytest.raises(fl.FeedlineError) as caught:
            use()
        assert "hunter22" not in str(caught.value)


def test_a_streams_secret_decides_nothing():
    old, new = (pinned.secret_stream(secret) for secret in ("hunter22", "hunter23"))
    assert list(old) == list(new)
    assert "hunter22" not in json.dumps(old.loader(2, steps=1).state_dict())


def test_a_released_state_resumes_with_a_warning_and_is_saved_without_its_secret():
    loader = pinned.WITH_SECRETS["split in a mix"](pinned.SECRET).loader(4)
    fresh = loader.state_dict()
    with pytest.warns(UserWarning, match="earlier release.*split otherwise"):
        loader.load_state_dict(RESULTS["with secrets"]["split in a mix"]["state"])
    assert pinned.SECRET not in json.dumps(loader.state_dict())
    with pytest.raises(fl.CheckpointError, match="another pipeline"):  # It has another split.
        loader.load_state_dict(fresh)


@pytest.mark.parametrize("state", ["begun/partial", "finished/partial", "finished/source"])
def test_the_same_write_takes_the_secret_out_of_a_released_set(state, tmp_path):
    shutil.copytree(STORED / state, tmp_path / "set")
    pinned.BEGUN[state.partition("/")[2]](tmp_path).write(tmp_path / "set", 2)
    assert pinned.SECRET not in str(contents(tmp_path / "set"))
    assert fl.verify(tmp_path / "set") == []


@pytest.mark.parametrize("name", [*AS_RELEASED, "hf_token"])
def test_which_names_decided_an_order_in_the_first_release(name):
    today = fl.source(Anything, **{name: "hunter2"})
    identities = {each._built.lineage.identity for each in (today, as_released(today, "ae291b4"))}
    assert (len(identities) == 1) == (name in AS_RELEASED)


def unchanged(*values, **more):
    return values[-1]


FREE_TEXT = {
    "source": lambda text: fl.source(Anything, key=text),
    "nested": lambda text: fl.source(Anything, login=("me", text), headers={text: text.encode()}),
    "partial": lambda text: fl.source(Anything).map(functools.partial(unchanged, text)),
    "predicate": lambda text: fl.source(Anything).redraw(functools.partial(unchanged, text)),
    "sampler": lambda text: fl.source(Anything).reorder(functools.partial(lambda *_: [0], text)),
    "stage": lambda text: fl.source(Anything).apply("own", pwd=text),
    "mix": lambda text: fl.mix([fl.source(Anything, key=text)] * 2),
    "stream": lambda text: fl.stream(lambda key: [{"x": 1}], key=text),
    "filter": lambda text: fl.stream([{"x": 1}]).filter(functools.partial(unchanged, text)),
}


@pytest.mark.parametrize("name", FREE_TEXT)
def test_no_text_that_was_given_to_own_code_is_stored(name, plugin, tmp_path):
    plugin(stages={"own": lambda pwd: lambda batch, keys: batch})
    data = FREE_TEXT[name]("made-up-4711")
    state = data.loader(1, steps=1).state_dict()
    data.write(tmp_path)
    stored = [json.dumps(state).encode(), *(file.read_bytes() for file in tmp_path.iterdir())]
    assert not any(b"4711" in each and b"made-up" in each for each in stored)
    assert "\x01" not in repr(data)
    FREE_TEXT[name]("made-up-4711").loader(1, steps=1).load_state_dict(state)
    if name not in ("partial", "stage", "sampler"):  # For the others it may decide the order.
        with pytest.raises(fl.CheckpointError):
            FREE_TEXT[name]("another").loader(1, steps=1).load_state_dict(state)
