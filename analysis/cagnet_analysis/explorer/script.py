"""The script that Streamlit runs for each view. Its argument comes from `server.serve`."""

import json
import sys
from pathlib import Path

from cagnet_analysis.explorer.frame import show_explorer

if __name__ == "__main__":
    sources = json.loads(sys.argv[1])
    show_explorer(list(map(Path, sources["directories"])), sources["data"] and Path(sources["data"]))
