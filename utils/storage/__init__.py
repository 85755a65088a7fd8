"""Files in object storage, through fsspec."""
