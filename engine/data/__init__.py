"""From a data set to micro-batches: the sample order, the loader, and bad rows."""
