"""The one reader, for the command line and for paths given to `evaluate`."""

from fastclf.inputs.files.dataset import Dataset

__all__ = ["Dataset"]
