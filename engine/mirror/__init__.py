"""`checkpoint.mirror`: a run's copy in object storage, through which machines need no common folder."""
