"""Which scene fills which row: from samples and catalogs to picks and frames."""
