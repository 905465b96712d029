"""The commands that combine storage with the library: a run, its checks, experiments and file outputs."""
