"""Raw footage with known cuts and junk, and how well `cineloom prepare` sorts it."""
