"""The tutorial's notebook as a script, on small data."""

import shutil

from tests.support.files import mask_folders, read_json
from tests.support.models import save, tiny, tiny_processor
from tests.support.processes import ROOT


def tutorial_script(folder):
    data = shutil.make_archive(folder / "download", "zip", mask_folders(folder / "masks"))
    model = save(tiny(patch_size=16, image_size=32), folder / "model", tiny_processor(32))
    cells = [cell for cell in read_json(ROOT / "docs/tutorial.ipynb")["cells"] if cell["cell_type"] == "code"]
    settings = f"DATA, MODEL, MINUTES = {data!r}, {str(model)!r}, 0.05"
    return "\n".join([settings, *("".join(cell["source"]) for cell in cells[1:])])
