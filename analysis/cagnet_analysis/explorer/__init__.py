"""The Streamlit pages. They display what the parent package computes."""
