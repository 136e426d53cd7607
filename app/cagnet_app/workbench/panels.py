"""Render the panels. Each has a template in `templates/` and a `data-panel` element of the same name."""

from cagnet import CagnetError, Explanation
from cagnet_app.workbench.rendering import render_template
from cagnet_app.workbench.search import SearchResult
from cagnet_app.workbench.state import Intervention, PageState
from cagnet_app.workbench.view import View

REGION_PANELS = ("stage", "region_list", "compare_overlays")
EXPLANATION_PANELS = (
    "selected_caption",
    "variant_captions",
    "graph",
    "names",
    "fusion",
    "what_if_result",
    "what_if_coefficients",
    "what_if_count",
    "what_if_neighbours",
)
# Without a region, these panels show a notice and the other explanation panels are empty.
NOTICE_PANELS = ("graph", "names", "fusion", "what_if_result")


def render_region_panels(view: View) -> dict[str, str]:
    """The panels that depend on `view` alone."""
    return {name: render_template(name, view=view, photo=view.photo.preview) for name in REGION_PANELS}


def render_state_panels(
    view: View, index: int | None, state: PageState, search_result: SearchResult | CagnetError | None
) -> dict[str, str]:
    """The panels that also depend on the selected region, the intervention, the query or the sort key."""
    indices = list(range(len(view.regions)))
    if state.sort_key == "disagreement":
        indices.sort(key=view.compute_disagreement, reverse=True)
    search_error = search_result if isinstance(search_result, CagnetError) else None
    return {
        "search_result": render_template("search_result", result=search_result, error=search_error),
        "compare_table": render_template(
            "compare_table", view=view, photo=view.photo.preview, indices=indices
        ),
    } | _render_explanation_panels(view, index, state.intervention)


def _render_explanation_panels(view: View, index: int | None, intervention: Intervention) -> dict[str, str]:
    if index is None:
        notice = render_template("no_region")
        return {name: notice if name in NOTICE_PANELS else "" for name in EXPLANATION_PANELS}
    explanation = view.explain_region(index)
    context = {
        "view": view,
        "index": index,
        "photo": view.photo.preview,
        "decoder": view.system.manifest_entry.decoder,
        "explanation": explanation,
        "hyponyms": _list_hyponyms(view, explanation),
        "intervention": intervention,
        "changed": view.explain_region(index, intervention),
        # Includes the dropped neighbours, so that they can be restored.
        "candidates": view.explain_region(index, Intervention(neighbours=intervention.neighbours)).neighbours,
    }
    return {name: render_template(name, **context) for name in EXPLANATION_PANELS}


def _list_hyponyms(view: View, explanation: Explanation) -> list[str]:
    """The likeliest names that are more specific than the chosen label."""
    taxonomy = view.system.taxonomy
    label_noun = taxonomy.find_noun(explanation.label)
    return [
        name
        for name in explanation.names
        if (noun := taxonomy.find_noun(name)) is not None and label_noun in taxonomy.lineages[noun][:-1]
    ]
