"""What this code needs of the transformers that runs it. Checked on import, before any name can be missed."""

from transformers.utils.versions import require_version

MIN_TRANSFORMERS = "5.4"

require_version(f"transformers>={MIN_TRANSFORMERS}", "This model's code needs it: `pip install -U transformers`.")
