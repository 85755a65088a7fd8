"""A distilled model's export says how to call it, since stock pipelines keep no steps and no guidance."""

import inspect
import logging
from pathlib import Path

from ...engine.adapters.writing import student_settings
from ...modules.pretrained.hub import library_class
from ..opened import Opened

log = logging.getLogger(__name__)

README = """# A distilled model

It samples in {steps} steps at a guidance of {guidance:g}, with the scheduler in `scheduler/`.
A pipeline's defaults are those of its teacher, so give these in each call:

```python
pipeline(prompt, {arguments})
```

Each step adds fresh noise. Where a pipeline draws that without its `generator`, seed torch too.
"""


def write_usage(run: Opened, folder: Path) -> None:
    if not (settings := student_settings(run.cfg)):
        return
    named = {"num_inference_steps": settings["steps"], "guidance_scale": settings["guidance"]}
    if stock := run.model.stock_pipeline:  # one with a guider keeps its guidance there
        taken = inspect.signature(library_class("diffusers", stock.name).__call__).parameters
        named = {name: value for name, value in named.items() if name in taken}
    arguments = ", ".join(f"{name}={value}" for name, value in named.items())
    (folder / "README.md").write_text(README.format(arguments=arguments, **settings), encoding="utf-8")
    log.info("The model is distilled: call its pipeline with %s, as the export's README.md says", arguments)
