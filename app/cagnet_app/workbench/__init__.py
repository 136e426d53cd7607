"""The Gradio workbench. The browser sends a `state.PageState`, and `session` renders every panel from it."""
