"""The example files that the docs show."""

import re
from pathlib import Path

# Absolute, because the tests that run an example change folder.
DOCS = Path("docs").resolve()


def example_file(page, opening):
    """The rest of the code block, after the first line that ends with `opening`."""
    return re.search(re.escape(opening) + r"\n(.*?)```", (DOCS / page).read_text(), re.S)[1]
