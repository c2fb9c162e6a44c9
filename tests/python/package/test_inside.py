"""Loss terms, norms and limits by group, and spikes, on plain layouts and accumulators."""

import math
import pickle

import numpy as np
import pytest

import gradcoord
from gradcoord import Accumulator, Shard, SkipSpikes

RULE = SkipSpikes(window=8)


def test_layout_divides_each_term_once_and_clips_each_group(cluster):
    def body(job):
        layout = job.declare([Shard("a.w", [2], job.rank, 2), Shard(f"b.{job.rank}", [1])])
        own = [{"x": 1.0, "y": 4.0}, {"x": 3.0}][job.rank]
        assert layout.announce_weights(own) == {"x": 4, "y": 4}
        gradients = {"a.w": np.array([3.0 + job.rank]), f"b.{job.rank}": np.array([1.0])}
        sums = {"x": 6.0, "y": math.nan if job.rank else 2.0}
        options = {"max_norm": {"a.*": 2.5}, "epsilon": 0, "norms": "parameters"}
        result = layout.finish_step(gradients, sums, own, **options)
        with pytest.raises(gradcoord.ArgumentError, match="were not announced"):
            layout.finish_step(gradients, sums, own)
        with pytest.raises(gradcoord.ArgumentError, match="no one factor"):
            layout.clip(gradients, {"a.*": 1}, write=False)
        assert layout.measure(gradients, norms={"a": "a.?"}).norms == {"a": 2.5}
        return result, [each.item() for each in gradients.values()]

    (result, first), (other, second) = cluster(2, body)
    assert result == other and (first, second) == ([1.5, 1], [2, 1])
    assert (result.losses, result.loss) == ({"x": 3, "y": 0.5}, 3.5)
    assert result.norms == {"a.w": 5, "b.0": 1, "b.1": 1}
    assert result.coefficients == {"a.*": 0.5, "*": 1} and result.clipped


def test_ranks_may_list_their_groups_in_any_order(cluster):
    def body(job):
        layout = job.declare([Shard(name, [2], job.rank, 2) for name in "ab"])
        gradients = {"a": np.array([3.0 + job.rank]), "b": np.array([6.0 + 2 * job.rank])}
        order = ["ab", "ba"][job.rank]
        norms = {name: name for name in order} | {"both": list(order)}
        result = layout.clip(gradients, dict.fromkeys(order, 2.5), 0, norms=norms)
        assert result.norms == {"a": 5, "b": 10, "both": result.norm}
        return result.coefficients

    assert cluster(2, body) == [{"a": 0.5, "b": 0.25, "*": 1}] * 2


def test_name_is_its_own_pattern_whatever_it_holds():
    names = ["a[0].w", "b[.w", "c\\d", "\u00e9 f"]
    with gradcoord.connect() as job:
        layout = job.declare([Shard(name, [1]) for name in names])
        result = layout.clip({name: np.array([2.0]) for name in names}, dict.fromkeys(names, 1), 0)
    assert result.coefficients == dict.fromkeys(names, 0.5) | {"*": 1}


def test_result_that_is_made_from_the_basic_fields_is_that_of_a_plain_step():
    result = gradcoord.clip([np.array([3.0, 4.0])], None)
    made = gradcoord.StepResult(5, 4, 1, False, True, [], "", 0, 0, 0, 0, 0, 1, "")
    assert made.ok and made == result == pickle.loads(pickle.dumps(result))


def test_thousands_of_parameters_have_a_norm_and_a_limit_each(cluster):
    names = [f"layers.{i}.weight" for i in range(4096)]

    def body(job):
        layout = job.declare([Shard(name, [1]) for name in names[job.rank :: 2]])
        gradients = {names[i]: np.array([i + 2.0]) for i in range(job.rank, len(names), 2)}
        limits = {f"layers.{i}.*": (i + 2) / 4 for i in range(len(names))}
        with pytest.raises(gradcoord.ArgumentError, match="the limit is 4096"):
            layout.clip(gradients, limits | {"more": 1})
        result = layout.clip(gradients, limits, 0, norms="parameters")
        assert all(4 * array.item() == result.norms[name] for name, array in gradients.items())
        return result.norms

    assert cluster(2, body) == [{name: i + 2 for i, name in enumerate(names)}] * 2


def test_accumulator_takes_terms_groups_and_spikes(tmp_path):
    def made():
        limits = {"a": 1.0, "*": None}
        return Accumulator({"a": 1, "b": 1}, 2, "weight", limits, 0, norms={"b": "b"}, skip=RULE)

    def window(accumulator, scale):
        assert accumulator.announce_weights({"x": 4, "y": 1}) == {"x": 4, "y": 1}
        gradients = {"a": np.array([1.5 * scale]), "b": np.array([2.0 * scale])}
        assert accumulator.step(gradients, {"x": 1.0}, {"x": 1}) is None
        with pytest.raises(gradcoord.ArgumentError, match="cannot be saved"):
            accumulator.save(tmp_path / "window")
        return accumulator.step(gradients, {"x": 1.0, "y": 3.0}, {"x": 3, "y": 1})

    accumulator, restored = made(), made()
    for _ in range(4):
        result = window(accumulator, 1)
        assert (result.losses, result.norm, result.norms) == ({"x": 0.5, "y": 3}, 5, {"b": 4})
        assert result.ok and [each.item() for each in result.gradients.values()] == [1, 4]
    accumulator.save(tmp_path / "window")
    restored.restore(tmp_path / "window")
    spike = window(restored, 10)
    assert spike.skipped and not any(each.item() for each in spike.gradients.values())
    assert window(made(), 10).ok


@pytest.mark.parametrize(
    "state",
    [
        {"steps": 1, "norms": [math.nan], "skipped": [False]},
        {"steps": 1, "norms": [1.0], "skipped": []},
        {"steps": -1, "norms": [], "skipped": []},
        {"steps": 0},
    ],
)
def test_history_that_is_malformed_is_refused_and_changes_nothing(state):
    with gradcoord.connect() as job:
        layout = job.declare([Shard("w", [1])])
        layout.clip({"w": np.array([2.0])}, skip=RULE)
        with pytest.raises(gradcoord.ArgumentError):
            layout.load_state_dict(state)
        assert layout.state_dict() == {"steps": 1, "norms": [2.0], "skipped": [False]}
