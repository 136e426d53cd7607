"""The fine attributes and their coarse clusters (CAG-Net, Figure 6)."""

from importlib.resources import files
from pathlib import Path

import pandas as pd

from cagnet.language.vocabulary import Vocabulary
from cagnet.storage.documents import parse_vocabulary
from cagnet_analysis.charts import Chart, assign_styles, create_bar_chart
from cagnet_analysis.runs import Run
from cagnet_analysis.tables import Table

VOCABULARY_FILE = "weights/vocabulary.json"
MAX_BAR_COUNT = 12


def has_vocabulary(run: Run) -> bool:
    return (run.directory / VOCABULARY_FILE).exists()


def read_vocabulary(run: Run | None) -> Vocabulary:
    """The vocabulary of `run` or, for None, of the shipped weights."""
    if run is None:
        return parse_vocabulary((files("cagnet_weights") / Path(VOCABULARY_FILE).name).read_bytes())
    with run.report_read_errors(VOCABULARY_FILE) as path:
        return parse_vocabulary(path.read_bytes())


def create_word_table(vocabulary: Vocabulary, prefix: str = "") -> Table:
    """The attribute words that start with `prefix`, by descending count."""
    fine, coarse = (vocabulary.attributes[level] for level in ("fine", "coarse"))
    rows = [
        (word, count, "yes" if word in fine else "no", coarse.get(word, ""))
        for word, count in zip(vocabulary.words, vocabulary.counts, strict=True)
        if (word in fine or word in coarse) and word.startswith(prefix)
    ]
    frame = pd.DataFrame(rows, columns=["Word", "Count", "Fine attribute", "Cluster"])
    return Table("Attribute words", frame, {"Count": "%.0f"})


def create_cluster_table(words: Table) -> Table:
    """The clusters, by descending word count."""
    groups = words.frame[words.frame["Cluster"] != ""].groupby("Cluster", as_index=False)
    frame = groups.agg(Words=("Word", "size"), Count=("Count", "sum"), Members=("Word", ", ".join))
    frame = frame.sort_values(["Words", "Count"], ascending=False, ignore_index=True)
    return Table("Attribute clusters", frame, {"Words": "%.0f", "Count": "%.0f"})


def create_cluster_chart(words: Table, cluster: str) -> Chart:
    members = words.frame[words.frame["Cluster"] == cluster].head(MAX_BAR_COUNT)
    series = {cluster: dict(zip(members["Word"], members["Count"], strict=True))}
    title = f'The most frequent words in "{cluster}"'
    return create_bar_chart(title, "occurrences in training", series, assign_styles([""]), decimals=0)
