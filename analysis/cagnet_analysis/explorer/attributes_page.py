"""Browse the targets of the attribute losses."""

from collections.abc import Mapping

import streamlit as st

from cagnet_analysis import clusters
from cagnet_analysis.explorer.widgets import bind_to_url, show_item
from cagnet_analysis.runs import Run

SHIPPED_WEIGHTS = "(the shipped weights)"


def show_page(runs: Mapping[str, Run]) -> None:
    sources = [*(name for name, run in runs.items() if clusters.has_vocabulary(run)), SHIPPED_WEIGHTS]
    source = st.sidebar.selectbox("Vocabulary", sources, **bind_to_url("vocabulary", sources))
    vocabulary = clusters.read_vocabulary(runs.get(source))
    word_table = clusters.create_word_table(vocabulary)
    cluster_table = clusters.create_cluster_table(word_table)
    if cluster_table.frame.empty:
        st.info("This vocabulary was built without attributes.")
        return
    st.markdown(
        f"CAG-Net's refined stage predicts {len(vocabulary.attributes['fine']):,} fine attributes: the "
        "most frequent nouns, adjectives, verbs and prepositions. Its coarse stage predicts "
        f"{len(cluster_table.frame):,} clusters, in which a word joins its lemma, and a noun a close "
        "hypernym in WordNet (the paper's Figure 6)."
    )
    left, right = st.columns(2, gap="large")
    with left:
        cluster = st.selectbox("Cluster", cluster_table.frame["Cluster"], **bind_to_url("cluster"))
        show_item("cluster", clusters.create_cluster_chart(word_table, cluster))
    with right:
        prefix = st.text_input("Find a word", **bind_to_url("word")).strip().lower()
        show_item("words", clusters.create_word_table(vocabulary, prefix))
    st.subheader("Clusters", anchor=False)
    show_item("clusters", cluster_table)
