"""From paths, URLs and Hub sets to documents."""
