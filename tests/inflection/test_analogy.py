import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cineloom import MODEL, TASK, Dataset, Unreadable
from cineloom.modules.datasets.inflection.dataset import swap_stem
from cineloom.modules.datasets.inflection.examples import Example, Form, vocabulary_of
from cineloom.modules.models.text.alphabet import Alphabet
from cineloom.modules.models.text.edits import HEAD, INNER, TAIL, Edit, edited, edits_between, edits_in_cell
from cineloom.modules.models.text.evidence import Inquiry
from cineloom.modules.models.text.precedents import Precedents, entry_of

CPU = torch.device("cpu")


def example(lemma, form, tags):
    return Example((Form(tuple(tags.split(";")), tuple(lemma)),), tuple(form))


NOUNS = [
    example(*line.split())
    for line in (
        "Kleid Kleider N;PL",
        "Kleid Kleidern N;PL;DAT",
        "Kleid Kleides N;GEN",
        "Lied Lieder N;PL",
        "Ball Bälle N;PL",
        "Eid Eide N;PL",
        "Hut Hutes N;GEN",
    )
]
ALPHABET = Alphabet(vocabulary_of(NOUNS))


def table(examples):
    return Precedents([entry_of(e) for e in examples], ALPHABET)


def applied(edits, lemma):
    head, inner, tail = edits
    return edited(lemma, head, inner, inner.place(lemma), tail, tail.place(lemma))


def task_on(examples, **options):
    torch.manual_seed(0)
    sizes = {"dim": 16, "hidden_dim": 16, "encoder_layers": 1, "decoder_layers": 1, "copy": True}
    model = MODEL.build({"type": "InflectionTransformer", **sizes}, vocabulary=vocabulary_of(examples))
    spec = {"type": "inflection", "analogy": 1, "max_length": 12} | options
    task = TASK.build(spec, model=model.eval(), device=CPU)
    task.check_data(Dataset.adapt(examples))
    return task


def predictions(task, examples):
    task.scorer.eval()
    lines = ["".join(e.characters) + "\t" + ";".join(e.tags) for e in examples]
    return list(task.predict(task.model, task.inputs("\n".join(lines))))


@given(*[st.text("ab c", min_size=1, max_size=9).map(tuple)] * 2)
@settings(max_examples=300)
def test_the_edits_between_any_two_words_give_the_second(lemma, form):
    assert applied(edits_between(lemma, form), lemma) == form


@pytest.mark.parametrize(
    "words",
    [
        "Ball:Bälle:Wasserfall:Wasserfälle",
        "absingen:sang ab:abklingen:klang ab",
        "abmachen:abgemacht:absagen:abgesagt",
        "machen:machten:sagen:sagten",
        "pensar:no pienses:empezar:no empiezes",
        "go:went:undergo:underwent",
    ],
)
def test_edits_carry_over_to_a_similar_word(words):
    lemma, form, other, wanted = map(tuple, words.split(":"))
    assert applied(edits_between(lemma, form), other) == wanted


def test_an_odd_form_is_read_as_a_changed_stem_with_the_usual_suffix():
    pairs = [(tuple(stem + "en"), tuple(stem)) for stem in ("sag", "mach", "leg")]
    _, inner, tail = edits_in_cell([*pairs, (tuple("ziehen"), tuple("zog"))])[-1]
    assert (inner, tail) == (Edit(INNER, tuple("ieh"), tuple("og")), Edit(TAIL, tuple("en")))


@given(
    st.lists(st.tuples(*[st.text("ab ", min_size=1, max_size=5).map(tuple)] * 2), min_size=20, max_size=40)
)
@settings(max_examples=50)
def test_the_edits_of_a_cell_give_its_forms(pairs):
    pairs += [(lemma, lemma + form[:1]) for lemma, form in pairs]
    for (lemma, form), edits in zip(pairs, edits_in_cell(pairs), strict=True):
        assert applied(edits, lemma) == form


def test_an_edit_has_no_place_in_a_word_without_its_characters():
    assert [Edit(slot, tuple("x")).place(tuple("abc")) for slot in (HEAD, INNER, TAIL)] == [None] * 3
    assert [Edit(INNER, ("a",), later=n).place(tuple("aba")) for n in range(3)] == [2, 0, None]


def test_rows_are_found_with_the_length_of_their_shared_ending():
    nouns = table(NOUNS)
    rows, shared = nouns.around(tuple("Abendkleid"), nouns.cells[(("N", "PL"),)])[0]
    assert dict(zip(rows.tolist(), shared.tolist(), strict=True)) == {0: 4, 3: 1, 4: 0, 5: 2}


def test_a_hidden_row_says_nothing_of_its_own_form():
    def evidence(form):
        nouns = table([*NOUNS, example("Leid", form, "N;PL")])
        return Inquiry(nouns, nouns.entries[-1], [len(NOUNS)]).evidence()

    one, other = evidence("Leider"), evidence("Leide")
    assert one.right[:-1].any() and other.right[:-1].any() and not (one.right & other.right).any()
    for name in ("options", "pairs", "joint", "possible"):
        assert np.array_equal(getattr(one, name), getattr(other, name)), name


def test_a_swapped_stem_is_looked_up_as_the_word_that_it_came_from():
    original = example("quatschen", "gequatscht", "V")
    swapped = swap_stem(original, tuple("XYZ"), np.random.default_rng(0))
    assert swapped != original and entry_of(swapped) == entry_of(original)


@pytest.fixture(scope="module")
def classes():
    """Nothing in a lemma shows its class. Only its other forms do, and those of its last part."""
    rng, training, siblings, compounds = random.Random(0), [], [], []
    for number in range(90):
        lemma, vowel = "".join(rng.choices("bdgklmnprst", k=6)), rng.choice("aiu")
        forms = [
            example(lemma, lemma + vowel + end, tags) for tags, end in (("A", ""), ("B", "n"), ("C", "s"))
        ]
        rng.shuffle(forms)
        training += forms[:2]
        siblings.append(forms[2])
        compound = example("ko" + lemma, "ko" + "".join(forms[0].target), forms[0].tags[0])
        (training if number % 2 else compounds).append(compound)
    task = task_on(training, analogy=100)
    optimizer = torch.optim.Adam(task.scorer.parameters(), 1e-2)
    random.seed(0)
    for _ in range(80):
        optimizer.zero_grad()
        task._analogy.loss(task.scorer, rng.sample(training, 16)).backward()
        optimizer.step()
    return task, siblings, compounds


def test_a_class_is_read_from_other_forms_and_from_the_last_part_of_a_compound(classes):
    task, *held_out = classes
    for examples in held_out:
        right = [p == "".join(e.target) for p, e in zip(predictions(task, examples), examples, strict=True)]
        assert np.mean(right) > 0.9  # chance is a third


def test_a_word_does_not_depend_on_the_rest_of_its_batch(classes):
    task, siblings, _ = classes
    assert predictions(task, siblings[:4]) == [predictions(task, [e])[0] for e in siblings[:4]]


def test_tags_that_no_example_has_together_are_left_to_the_model(classes):
    task, siblings, _ = classes
    word = example("".join(siblings[0].characters), "", "A;B")
    assert predictions(task, [word]) == ["".join(task.model.inflect([word], 1, 12)[0])]


def test_several_source_words_are_left_to_the_model():
    pair = Example((Form(("A",), tuple("go")), Form(("B",), tuple("goes")), Form(("C",), ())), tuple("went"))
    task = task_on([pair])
    terms = task.loss(task.model, [pair])
    assert terms["analogy"] == 0 < terms["characters"]


def test_a_single_example_has_a_finite_gradient():
    task = task_on(NOUNS[:1])
    task.loss(task.model, NOUNS[:1])["analogy"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in task.scorer.parameters())


def test_the_examples_come_from_the_state_unless_there_is_training_data():
    stored, resumed = task_on(NOUNS).state_dict(), task_on(NOUNS[:2])
    opened = TASK.build({"type": "inflection", "analogy": 1}, model=resumed.model, device=CPU)
    for task in (opened, resumed):
        task.load_state_dict(stored)
    assert opened.state_dict() == stored != resumed.state_dict() == task_on(NOUNS[:2]).state_dict()
    assert task_on(NOUNS, analogy=0).state_dict() is None


def test_an_unreadable_row_is_left_to_the_loader():
    class Patchy(Dataset):
        def __len__(self):
            return 3

        def load(self, row, bucket, rng):
            if row == 2:
                raise Unreadable("torn")
            return NOUNS[row]

    task = task_on(NOUNS)
    task.check_data(Patchy())
    assert task.state_dict() == task_on(NOUNS[:2]).state_dict()
