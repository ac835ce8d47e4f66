"""The process that gathers results and writes every file."""
