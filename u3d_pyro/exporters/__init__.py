"""The output files and directories of the commands."""
