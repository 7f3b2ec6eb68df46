"""The table language, its valid tokens, the warm start's pruning, literals and answer matching."""

import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onefile_rl.tasks.wikitables import language, release
from onefile_rl.tasks.wikitables.answers import deduplicate_answers, is_correct, parse_target
from onefile_rl.tasks.wikitables.question import Question

MEDALS = [
    ["Nation", "Gold", "Group", "Date"],
    ["Peru", "5", "north", "3 May 2001"],
    ["Chad", "2", "south", "June 1, 2001"],
    ["Fiji", "8", "north", "2002-01-15"],
    ["New Zealand", "1", "north", "14.2.2000"],
    ["Total", "16", "", ""],
]
TOKEN_NAMES = [*language.FUNCTIONS, *"END all v0 v1 v2 v3 Nation Gold Group DateText Date".split()]
QUESTION = "chad fiji north 2001 and 5 may 2001"
PROGRAMS = {
    "filter_str_contain_any all fiji Nation hop v0 Gold END": "8",
    "filter_str_contain_not_any all north Group hop v0 Nation END": "Chad",
    "filter_eq all 2001 Date count v0": "2",
    "filter_not_eq all 2001 Date sum v0 Gold": "9",
    "filter_greater all 2001 Date hop v0 Nation END": "Fiji",
    "filter_ge all 2001 Date count v0": "3",
    "filter_less all 2001 Date hop v0 Nation END": "New Zealand",
    "filter_le all 5_may_2001 Date average v0 Gold": "3",
    "first all next v0 hop v1 Nation END": "Chad",
    "last all previous v0 hop v1 Nation END": "Fiji",
    "argmax all Gold same v0 Group hop v1 Nation END": "Peru|New Zealand",
    "argmin all Date hop v0 Gold END": "1",
    "mode all Group END": "north",
    "maximum all Date END": "January 15, 2002",
    "minimum all Gold END": "1",
    "first all filter_str_contain_any all fiji Nation diff v0 v1 Gold": "3",
    "first all hop v0 Gold filter_less all v1 Gold count v2": "2",
}


def build_table(rows):
    Path("table.tsv").write_text("\n".join(map("\t".join, rows)))
    return release.read_table(Path(), "table.csv")


@pytest.fixture
def medals():
    return build_table(MEDALS)


@pytest.mark.parametrize(("program", "answer"), PROGRAMS.items())
def test_program_gives_hand_computed_answer(medals, program, answer):
    question = Question(QUESTION, medals, answer.split("|"))
    names = TOKEN_NAMES + ["_".join(question.words[x.span]) for x in question.literals]
    state = question.start()
    for name in program.split():
        assert names.index(name) in state.valid, name
        state = state.then(names.index(name))
    assert state.valid == []
    assert question.reward(state) == 1
    assert Question(QUESTION, medals, ["77"]).reward(state) == 0


def test_example_programs_cover_all_23_functions():
    assert len(set(" ".join(PROGRAMS).split()) & set(language.FUNCTIONS)) == 23


@given(
    st.lists(
        st.lists(st.sampled_from(["", "a", "b", "1", "2-3", "May 2001"]), min_size=2, max_size=2),
        max_size=5,
    )
)
def test_valid_tokens_execute_and_are_independent_of_the_answer(rows):
    table = build_table([["x", "y"], ["b", "1"], *rows])
    question = Question("b or 1 in may 2001", table, ["b"])
    other_question = Question("b or 1 in may 2001", table, ["1"])
    rng = random.Random(0)
    for _ in range(20):
        state = question.start()
        other_state = other_question.start()
        while state.valid:
            assert (state.valid, state.seen) == (other_state.valid, other_state.seen)
            token = rng.choice(state.valid)
            state = state.then(token)
            other_state = other_state.then(token)
        assert state.pending in [(), (language.END,)]  # no expression is left unfinished
        assert not state.ended or isinstance(question.show(state)["answer"], list)


def iterate_rewarded_states(question, state, is_valid=True):
    """Yield each rewarded state that pruning keeps, and whether all its tokens were valid."""
    if question.reward(state):
        yield state, is_valid
    for token in question.promising(state):
        next_state = state.then(token)
        yield from iterate_rewarded_states(question, next_state, is_valid and token in state.valid)


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("which nation won the most gold?", "Fiji", "(argmax all_rows [Gold].number) (hop v0"),
        ("how many are in the north?", "3", '(filter_str_contain_any all_rows "north" [Group]'),
        ("who came after chad?", "Fiji", "(next v0)"),
    ],
)
def test_pruning_keeps_the_intended_program_and_only_valid_ones(medals, text, answer, expected):
    question = Question(text, medals, [answer])
    results = list(iterate_rewarded_states(question, question.start()))
    assert all(is_valid for _, is_valid in results)
    assert any(expected in question.show(state)["program"] for state, _ in results)


def test_release_columns_are_typed_and_exclude_the_totals_row(medals):
    assert [column.type for column in medals.columns] == ["text", "number", "text", "text", "date"]
    assert medals.columns[1].cells == [5, 2, 8, 1]


def test_literal_extraction(medals):
    question = Question("Did New Zealand or Chad win two in May 2001?", medals, [])
    literals = {" ".join(question.words[x.span]): x for x in question.literals}
    assert literals["new zealand or chad"].texts == ("new zealand", "chad")
    assert literals["two"].numbers == (2,)
    assert literals["may 2001"].dates == ((2001, 5, 0),)


@pytest.mark.parametrize(
    ("targets", "predictions", "expected"),
    [
        (["Jos\u00e9"], ["jose"], True),
        (["Paris"], ['"Paris" (France)[3]'], True),
        (["1,245"], [1245.0], True),
        (["10 years"], [10.0], True),
        (["2nd"], [2.0], True),
        (["May 3, 2001"], [(2001, 5, 3)], True),
        (["a", "b"], ["b", "a", "b"], True),
        (["May 3"], [(2001, 5, 3)], False),
        (["a"], ["a", "b"], False),
        (["a", "b"], ["a"], False),
        (["10"], ["10 years"], False),
        (["1"], [1.001], False),
    ],
)
def test_answer_matching(targets, predictions, expected):
    assert is_correct(deduplicate_answers(map(parse_target, targets)), predictions) == expected
