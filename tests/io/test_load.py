"""Cassandra files."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close

import fastpg as pg

MACHINE = """\
# A machine that wears out. Café.
discount: 0.5
values: cost
states: new worn broken
actions: run fix
observations: quiet loud
start: 0.5 0.5 0

T: run
0.5 0.5 0
0 0.75 0.25
0 0 1
T: fix : * reset
O: * : new 1 0
O: * : worn uniform
O: * : broken : loud 1
R: fix : * : * : * 2
R: run : broken : * : * 8
"""
PLAIN = (
    "discount: 0.5\nstates: 3\nactions: 2\n{start}\nT: * identity\nR: * : 1 : * 1\nR: * : 2 : * 2\n"
)


@pytest.fixture
def load(tmp_path):
    def loaded(content, **options):
        path = tmp_path / "model.pomdp"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return pg.load(path, **options)

    return loaded


def value(problem):
    return problem.objective(
        np.sin(np.arange(np.prod(problem.theta_shape))).reshape(problem.theta_shape)
    )


def machine():
    P = np.stack([[[0.5, 0.5, 0], [0, 0.75, 0.25], [0, 0, 1]], [[0.5, 0.5, 0]] * 3], 1)
    mdp = pg.MDP(
        P, [[0, -2], [0, -2], [-8, -2]], [0.5, 0.5, 0], observations=[[1, 0], [0.5, 0.5], [0, 1]]
    )
    return pg.Problem(mdp, pg.Discounted(0.5))


def test_names_are_kept(load):
    mdp = load(MACHINE).mdp
    assert (mdp.states, mdp.actions, mdp.observations) == (
        ("new", "worn", "broken"),
        ("run", "fix"),
        ("quiet", "loud"),
    )


@pytest.mark.parametrize(
    "content",
    [
        MACHINE,
        MACHINE.replace("\n", "\r\n"),
        MACHINE.replace("\n", "\r"),
        MACHINE.replace("\n", "\n\n \t\n").rstrip(),
        MACHINE.replace(" : ", ":").replace(": ", " :"),
        MACHINE.upper(),
        MACHINE.lower(),
        MACHINE.encode("utf-8-sig"),
        MACHINE.encode("latin-1"),
        MACHINE.replace("loud 1", "1 : 1e0").replace("cost", "costs"),
        MACHINE.replace("start: 0.5 0.5 0", "start: new worn"),
        MACHINE.replace("start: 0.5 0.5 0", "start exclude: broken"),
        MACHINE.replace(
            "T: run", "T: * : * : * 0.3\nR: * : * : * : * 9\nR: * : *\n0 0 0 0 0 0\nT: run"
        ),
        MACHINE.replace(": broken : * : * 8", ": broken : broken 8 8"),
    ],
)
def test_spellings_of_one_model(load, content):
    assert value(load(content)) == pytest.approx(value(machine()), rel=1e-14)


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("", 2),
        ("start: uniform", 2),
        ("start: 2", 4),
        ("start: 0 1 0", 2),
        ("start: .25 0 .75", 3),
        ("start include: 0 1", 1),
        ("start exclude: 0", 3),
    ],
)
def test_starts_of_an_mdp(load, start, expected):
    assert value(load(PLAIN.format(start=start))) == pytest.approx(expected)


def test_an_observation_that_depends_on_the_action_and_pays(load):
    text = """discount: 0.5 states: 1 actions: 2 observations: 2
        T: * identity  O: 0 0.75 0.25  O: 1 0 1  R: * : * : * : 1 4"""
    # The state is the last observation, and the first is that of a random action.
    P = np.broadcast_to([[0.75, 0.25], [0, 1]], (2, 2, 2))
    expected = pg.Problem(
        pg.MDP(P, np.broadcast_to([0, 4], P.shape), [0.375, 0.625]), pg.Discounted(0.5)
    )
    problem, theta = load(text), np.array([[0.3, 0], [0, 1]])
    assert problem.mdp.states == ((0, 0), (0, 1))
    assert_close(problem.value_and_grad(theta)[1], expected.value_and_grad(theta)[1])


def test_discount_one(load):
    text = "discount: 1 states: 2 actions: 1 start: 0 T: 0 0.5 0.5 0 1 R: 0 : 0 : * 3"
    assert value(load(text)) == pytest.approx(6)
    with pytest.raises(pg.ModelError, match=r"model\.pomdp.*every episode must end"):
        load(text + " R: 0 : 1 : * 1")
    assert value(load(text + " R: 0 : 1 : * 1", criterion=pg.AverageReward())) == pytest.approx(1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0 0.75 0.25", "0 0.75 0.75", "line 9: T: run : worn sums to 1.5"),
        ("0 0.75 0.25", "0 0.75", "line 13: expected 9 numbers for the entry at line 9"),
        ("0 0.75 0.25", "0 0,75 0,25", "line 11: expected 9 numbers.*'0,75'"),
        ("0 0.75 0.25", "0 1.25 -0.25", "line 9.*negative"),
        (": worn uniform", ": warn uniform", "line 15: 'warn' is not one of the states"),
        ("O: * : worn uniform", "", "O: run : worn is empty"),
        ("discount: 0.5", "discount: 2", "line 2: the discount is 2"),
        ("discount: 0.5", "", "no 'discount:'"),
        ("0.5 0.5 0\n\n", "0.5 0.7 0\n\n", "line 7: start must be"),
        ("actions:", "acts:", "line 5: 'acts:' is not a keyword"),
        ("new worn broken", "99999999999999", "line 4: the number of states"),
        ("* 8", "* 1e999", "line 18: expected a number"),
    ],
)
def test_an_error_gives_the_file_the_line_and_the_cause(load, old, new, message):
    with pytest.raises(pg.ModelError, match=r"model\.pomdp.*" + message):
        load(MACHINE.replace(old, new, 1))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MACHINE.encode("utf-16"), "not UTF-8"),
        ("", "'states:' must be declared"),
        ("discount: 0.9 states: 1000000 actions: 2 T: * uniform", "entries; the limit"),
    ],
)
def test_files_that_are_refused_whole(load, content, message):
    with pytest.raises(pg.ModelError, match=message):
        load(content)


def test_a_missing_file(tmp_path):
    with pytest.raises(pg.ModelError, match="Cannot read"):
        pg.load(tmp_path / "none.mdp")


WORDS = [
    *sorted(set(MACHINE.split())),
    "",
    "identity",
    "include",
    "-1",
    "1e308",
    "nan",
    "9" * 400,
    "3000000",
    "\0",
    "²",
]


@settings(max_examples=8 * settings().max_examples)
@given(
    st.sampled_from([MACHINE, PLAIN.format(start="start: 1")]),
    st.lists(
        st.tuples(st.integers(0, 200), st.sampled_from(WORDS), st.booleans()),
        min_size=1,
        max_size=4,
    ),
)
def test_a_mutated_file_gives_a_model_or_a_model_error(tmp_path_factory, text, edits):
    tokens = re.findall(r"\n|\S+", text)
    for place, word, replaces in edits:
        tokens[place % len(tokens) : place % len(tokens) + replaces] = [word]
    path = tmp_path_factory.getbasetemp() / "mutated.pomdp"
    path.write_text(" ".join(tokens), encoding="utf-8")
    try:
        problem = pg.load(path)
    except pg.ModelError as error:
        assert path.name in str(error)
    else:
        assert np.isfinite(value(problem))


def test_indices_past_32_bits(load):
    problem = load(
        "discount: 0.5 values: reward states: 50000 actions: 1 observations: 50000\n"
        "start include: 49999 T: * identity O: * identity R: * : * : 49999 : * 1"
    )
    assert problem.objective(np.zeros((50000, 1))) == 2
