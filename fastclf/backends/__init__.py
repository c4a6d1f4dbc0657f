"""Where rows are sorted and kept: in memory, on disk or on Dask."""
