"""The worked examples of the manual."""

import re

from support import jobs


def write_examples(folder, *pages):
    """Write each code block under the file name that its first line gives."""
    for page in pages:
        text = (jobs.ROOT / "docs" / page).read_text()
        for name, code in re.findall(r"```(?:python|yaml)\n# (\w+\.\w+)\n(.*?)```", text, re.DOTALL):
            (folder / name).write_text(code)
    return folder
