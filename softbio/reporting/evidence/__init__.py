"""Study results, formatted for the Evidence tab and docs/results.md."""
