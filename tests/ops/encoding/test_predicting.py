"""From rows without a target to the features that training had, and what `fit` warns of."""

import numpy as np
import pytest

import feedline as fl
from tests.contract.checks import check_contract

TRAIN = {"age": [20, 40, 30], "paid": ["no", "yes", "no"], "town": ["Ely", "Rye", "Ely"]}


@pytest.mark.parametrize("fields", [("town", "age"), ("paid", "town", "age")])
def test_no_target_gives_the_features_of_training(fields):
    train = fl.from_arrays(TRAIN)
    encoder = fl.Encoder.fit(train, target="paid")
    x, _ = train.encode(encoder).as_supervised("paid").to_numpy()
    new = train.select(*fields).encode(encoder)
    batches = check_contract(lambda: new.batch(2).as_supervised(None))
    np.testing.assert_array_equal(np.concatenate(batches), x)
    np.testing.assert_array_equal(new.as_supervised(None, features=["age"]).to_numpy(), x[:, :1])


def test_an_absent_target_points_to_none():
    train = fl.from_arrays(TRAIN)
    new = train.select("age", "town").encode(fl.Encoder.fit(train, target="paid"))
    with pytest.raises(fl.PlanError, match=r"as_supervised\(None\)"):
        new.as_supervised("paid")


def test_a_ragged_feature_stays_ragged():
    tokens = fl.from_arrays({"tokens": fl.Ragged([1, 2, 3], [0, 2, 3])})
    assert tokens.as_supervised(None).batch(2).peek().to_list() == [[1, 2], [3]]


@pytest.mark.parametrize("name", ["id", "user_id", "PassengerId"])
def test_an_identifier_among_the_features_is_warned_of(name):
    table = fl.from_arrays({name: [1, 2, 3], "paid": [4, 5, 6]})
    with pytest.warns(fl.FeedlineWarning, match="named like an identifier") as caught:
        fl.Encoder.fit(table)
    assert len(caught) == 1


@pytest.mark.parametrize("target", [None, "paid"])
@pytest.mark.parametrize("before", [lambda ds: ds, lambda ds: ds.map(lambda row: row)])
def test_a_field_that_the_encoder_never_saw_stays_out_of_x(before, target):
    encoder = fl.Encoder.fit(fl.from_arrays(TRAIN), target="paid")
    new = before(fl.from_arrays({"ticket": [7, 8, 9], **TRAIN})).encode(encoder).batch(3)
    with pytest.raises(fl.PlanError, match="'ticket' into x, but the encoder was not fitted"):
        new.as_supervised(target).peek()
    for chosen in (
        new.as_supervised(None, features=["age", "ticket"]),
        new.select("age", "ticket").as_supervised(None),
    ):
        assert chosen.to_numpy()[:, 1].tolist() == [7, 8, 9]


def test_a_kept_field_must_come_too_unless_it_may_be_the_target():
    train = fl.from_arrays({**TRAIN, "rank": [1, 2, 3]})
    new = train.select("age", "town")
    with pytest.raises(fl.PlanError, match="no field 'rank', which the encoder kept"):
        new.encode(fl.Encoder.fit(train, target="paid", keep="rank")).as_supervised(None)
    encoder = fl.Encoder.fit(train, keep="rank", drop="paid")
    assert new.encode(encoder).as_supervised(None).to_numpy().shape == (3, 3)
