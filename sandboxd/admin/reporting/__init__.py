"""`sandboxd audit report`: sums up records, and writes them as one page."""
