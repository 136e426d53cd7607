import pytest

from cagnet.language.taxonomy import PERSON, load_builtin_taxonomy
from cagnet.language.templates import EXCLUDED_WORDS, fill_template, get_subject_text, make_template

TAXONOMY = load_builtin_taxonomy()


def fill_caption(template, noun):
    return " ".join(filter(None, fill_template(template.split(), TAXONOMY.indices[noun], TAXONOMY)))


def test_the_builtin_taxonomy_is_consistent():
    nouns = set(TAXONOMY.nouns)
    assert len(nouns) > 2000
    listed = [*TAXONOMY.mass, *TAXONOMY.plural_only, *TAXONOMY.unspoken, *TAXONOMY.places, *TAXONOMY.synonyms]
    assert nouns >= {*listed, *TAXONOMY.synsets.values()}
    assert all(TAXONOMY.find_noun(noun) == index for noun, index in TAXONOMY.indices.items())


def test_no_name_for_a_person_is_a_sensitive_word():
    people = [noun for noun, index in TAXONOMY.indices.items() if TAXONOMY.is_descendant(index, PERSON)]
    assert {"man", "woman", "child"} < set(people)
    assert EXCLUDED_WORDS.isdisjoint(" ".join(people).split())


@pytest.mark.parametrize(
    ("phrase", "subject"),
    [
        ("a red tennis racket on a bench", "tennis racket"),
        ("an orange and white cat", "cat"),
        ("an orange on a plate", "orange"),
        ("a dog toy", "toy"),
        ("a boy swings on a rope", "boy"),
        ("a man painting a wall", "man"),
        ("a group of people", "people"),
        ("a red climbing rope", "rope"),
        ("a small quokka sitting in the grass", "quokka"),
    ],
)
def test_the_subject_is_the_head_of_the_opening_noun_phrase(phrase, subject):
    assert get_subject_text(phrase, TAXONOMY) == subject


@pytest.mark.parametrize(
    ("phrase", "template", "noun"),
    [
        ("two brown puppies in the snow", "two brown <names> in the snow", "dog"),
        ("an elderly asian woman next to a black man", "an <name> next to a man", "woman"),
        ("a crowd of people on a street", "a group of <names> on a street", "person"),
        ("a nike shoe next to a homeless man", "a <name> next to a man", "shoe"),
        ("a sofa", "a <name>", "couch"),
    ],
)
def test_templates_have_a_slot_and_no_guess_about_a_person(phrase, template, noun):
    assert make_template(phrase, TAXONOMY) == (template, TAXONOMY.indices[noun])


@pytest.mark.parametrize(
    ("template", "noun", "caption"),
    [
        ("a <name> lying in the grass", "elephant", "an elephant lying in the grass"),
        ("an <name>", "unicycle", "a unicycle"),
        ("a orange <name>", "cat", "an orange cat"),
        ("two <names> is flying", "goose", "two geese are flying"),
        ("three <names>", "mouse (rodent)", "three mice"),
        ("a green <name>", "grass", "green grass"),
        ("a <name> is on the table", "scissors", "scissors are on the table"),
        ("a pair of <names>", "jeans", "a pair of jeans"),
        ("a black <name>", "black swan", "a black swan"),
        ("a black <name> in a black shirt", "man", "a man in a black shirt"),
    ],
)
def test_a_name_gets_the_right_article_and_number(template, noun, caption):
    assert fill_caption(template, noun) == caption
