"""Images, plots, HTML pages and terminal summaries."""
