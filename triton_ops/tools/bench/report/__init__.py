"""A benchmark run as a page: `content` says what is on it, `charts` draws, and `pages` writes HTML or Markdown."""
