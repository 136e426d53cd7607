"""The interfaces: the command line, the Gradio workbench, and its export as a Space."""
