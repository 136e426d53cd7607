"""Build a vocabulary with its fine and coarse attributes (CAG-Net, section 3.2 and Figure 6)."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import islice

from cagnet.io.files import compute_digest, get_cache_directory, write_text
from cagnet.language.tagging import find_most_frequent_tags, load_wordnet
from cagnet.language.templates import PLURAL_SLOT, SINGULAR_SLOT, SLOTS
from cagnet.language.vocabulary import SPECIAL_WORDS, Vocabulary
from cagnet.settings import LanguageSettings

# From the start of a Penn tag to WordNet's part of speech, which has no prepositions.
PARTS_OF_SPEECH = {"NN": "n", "JJ": "a", "VB": "v", "IN": ""}
NOUN_TAXONOMY_DEPTH = 19
# Nearer the root lie "object" and "thing", which would absorb every noun.
MIN_CLUSTER_DEPTH = 4


def load_or_build_vocabulary(phrases: Mapping[str, int], settings: LanguageSettings) -> Vocabulary:
    """Cached on disk: tagging is slow, and all runs of a study need the same result."""
    key = compute_digest(settings.model_dump_json(exclude={"subjects"}), *map(repr, phrases.items()))
    path = get_cache_directory() / "vocabularies-2" / f"{key}.json"
    if not path.exists():
        write_text(path, build_vocabulary(phrases, settings).model_dump_json())
    return Vocabulary.model_validate_json(path.read_bytes())


def build_vocabulary(phrases: Mapping[str, int], settings: LanguageSettings) -> Vocabulary:
    """From normalised phrases and their counts."""
    counts: Counter[str] = Counter()
    for phrase, count in phrases.items():
        for word in phrase.split():
            counts[word] += count
    ranked = sorted(counts, key=lambda word: (-counts[word], word))[: settings.words]
    words = {word: counts[word] for word in ranked if counts[word] >= settings.min_count or word in SLOTS}

    # The tagger needs a real noun where a template has its slot.
    sentences = (phrase.replace(SINGULAR_SLOT, "dog").replace(PLURAL_SLOT, "dogs") for phrase in phrases)
    tags = find_most_frequent_tags(sentences) if settings.tagged else {}
    parts_of_speech = {
        word: PARTS_OF_SPEECH[tag] for word in words if (tag := tags.get(word, "")[:2]) in PARTS_OF_SPEECH
    }
    clusters = cluster_words(parts_of_speech, words, settings.similarity) if settings.tagged else {}
    return Vocabulary(
        words=(*SPECIAL_WORDS, *words),
        counts=(sum(phrases.values()), counts.total() - sum(words.values()), *words.values()),
        attributes={
            "frequent": {word: word for word in islice(words, settings.attributes) if word not in SLOTS},
            "fine": {word: word for word in islice(parts_of_speech, settings.attributes)},
            "coarse": _keep_largest_clusters(clusters, words, settings.attributes),
        },
    )


def cluster_words(
    parts_of_speech: Mapping[str, str], counts: Mapping[str, int], min_similarity: float
) -> dict[str, str]:
    """Map each word to its lemma, and each noun to the most general near hypernym that is in use."""
    from nltk.stem import WordNetLemmatizer

    lexicon, lemmatize = load_wordnet(), WordNetLemmatizer().lemmatize
    lemmas = {
        word: lemmatize(word, part_of_speech) if part_of_speech else word
        for word, part_of_speech in parts_of_speech.items()
    }
    nouns = sorted((word for word in parts_of_speech if parts_of_speech[word] == "n"), key=counts.__getitem__)
    senses = {word: synsets[0] for word in nouns if (synsets := lexicon.synsets(lemmas[word], "n"))}
    names = {sense: lemmas[word] for word, sense in senses.items()}  # the most frequent word names a sense

    for word, sense in senses.items():
        candidates = [
            (hypernym is not sense, -hypernym.max_depth(), names[hypernym])
            for hypernym, distance in sense.hypernym_distances()
            if hypernym in names
            and (distance == 0 or hypernym.max_depth() >= MIN_CLUSTER_DEPTH)
            and _compute_leacock_chodorow(distance) >= min_similarity
        ]
        lemmas[word] = max(candidates)[-1]
    return lemmas


def _compute_leacock_chodorow(distance: int) -> float:
    """The similarity of two nouns this many links apart, over its maximum."""
    return 1 - math.log(distance + 1) / math.log(2 * NOUN_TAXONOMY_DEPTH)


def _keep_largest_clusters(
    clusters: Mapping[str, str], counts: Mapping[str, int], limit: int
) -> dict[str, str]:
    sizes: Counter[str] = Counter()
    for word, name in clusters.items():
        sizes[name] += counts[word]
    kept = dict(sizes.most_common(limit))
    return {word: name for word, name in clusters.items() if name in kept}
