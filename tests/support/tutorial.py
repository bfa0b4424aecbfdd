"""The tutorial's notebook as a script, on small data."""

import numpy as np

from tests.support.files import noise, read_json, write_image
from tests.support.models import save, tiny, tiny_processor
from tests.support.processes import ROOT

# This takes the place of the user's work in LabelMe.
LABELLING = """
import json
for path in list(Path("labelled").iterdir()):
    shapes = [{"label": "lamp", "shape_type": "polygon", "points": [[0, 0], [31, 0], [31, 63], [0, 63]]}]
    path.with_suffix(".json").write_text(json.dumps({"shapes": shapes, "imagePath": path.name}))
"""


def tutorial_script(folder):
    for index in range(12):
        pixels = np.array(noise(index, (64, 64))) // 4
        pixels[:, :32] += 190
        write_image(folder / "photos" / f"{index}.jpg", pixels)
    model = save(tiny(patch_size=16, image_size=32), folder / "model", tiny_processor(32))
    cells = [cell for cell in read_json(ROOT / "docs/tutorial.ipynb")["cells"] if cell["cell_type"] == "code"]
    _, choosing, *rest = ("".join(cell["source"]) for cell in cells)
    settings = f"PHOTOS, MODEL, MINUTES = {str(folder / 'photos')!r}, {str(model)!r}, 0.1"
    return "\n".join([settings, choosing, LABELLING, *rest])
