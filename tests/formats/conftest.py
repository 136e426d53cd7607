import json
from pathlib import Path

import pytest
from PIL import Image

DOG = {"box": [20, 10, 120, 60], "score": 0.9, "label": "dog", "caption": "a brown dog"}
BALL = {"box": [150, 50, 200, 100], "score": 0.5, "label": "ball", "caption": "a red ball"}


@pytest.fixture
def write_regions(tmp_path, monkeypatch):
    """Write `regions.jsonl` and its 200×100 photos in a temporary working directory."""
    monkeypatch.chdir(tmp_path)

    def write(regions_by_file=None):
        default = {"photos/a/1.jpg": [DOG, BALL], "photos/b/1.jpg": [], "photos/猫 #1.png": [DOG]}
        with (path := Path("regions.jsonl")).open("w") as file:
            for name, regions in (regions_by_file or default).items():
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                if not Path(name).exists():
                    Image.new("RGB", (200, 100)).save(name)
                regions = [DOG | region for region in regions]
                print(json.dumps({"file": name, "width": 200, "height": 100, "regions": regions}), file=file)
        return path

    return write
