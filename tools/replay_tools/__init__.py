"""The sweep and report commands, which run scripts as subprocesses and read their run directories."""
