"""The self-contained HTML report, with its template, style and scripts."""
